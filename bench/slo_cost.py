"""What service levels cost the controller, in CPU time: `python -m bench.slo_cost`.

Eight pools of three tiers each, with 28 days of history and 1,000 tenants.
"""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from appliance.clock import DAY, HOUR, MINUTE, SECOND
from appliance.host.home import Home
from appliance.observe.slo.follower import add_history, follow
from appliance.observe.slo.history import history
from appliance.observe.slo.objectives import TIERS
from appliance.observe.slo.tally import Record
from appliance.observe.telemetry.exposition import render
from appliance.store.database import Store
from appliance.store.migrations import migrate
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.slo_rig import SloRig

POOLS, TENANTS, REQUESTS_A_ROUND = 8, 1000, 2000


def cpu_ms(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return (time.thread_time() - began) * 1000


def time_write_locks(store: Store) -> list[float]:
    """Gets the CPU time from each write transaction's BEGIN to its COMMIT."""
    held: list[float] = []
    began: list[float] = []

    def trace(statement: str) -> None:
        if statement == "BEGIN IMMEDIATE":
            began.append(time.thread_time())
        elif statement == "COMMIT" and began:
            held.append((time.thread_time() - began.pop()) * 1000)

    store.connection.set_trace_callback(trace)
    return held


def fill(rig: SloRig) -> list[tuple[int, str]]:
    copied = "model_id, device, min_replicas, max_replicas, profile, created_at"
    for number in range(1, POOLS):
        copy = f"INSERT INTO pools (name, {copied}) SELECT ?, {copied} FROM pools LIMIT 1"
        rig.store.execute(copy, [f"pool-{number}"])
    with rig.store.write():
        for number in range(len(rig.tenants), TENANTS):
            rig.tenants.append(add_tenant(rig.store, rig.act, NewTenant(name=f"t{number}")).id)
    every = [
        (pool, tier) for (pool,) in rig.store.execute("SELECT id FROM pools") for tier in TIERS
    ]
    # Every row that a query reads exists: all hours, the last hour's minutes and slices, and the
    # minutes at the far edge of each window.
    times = [
        *range(rig.now - 28 * DAY, rig.now, HOUR),
        *range(rig.now - 30 * MINUTE, rig.now, 5 * SECOND),
    ]
    for edge in (HOUR, 2 * HOUR, 6 * HOUR, DAY, 3 * DAY):
        times += range(rig.now - edge, rig.now - edge + HOUR, MINUTE)
    records = (
        Record(
            at, pool, tier, completion_tokens=99, first_token_us=at % 9**6, duration_us=3 * SECOND
        )
        for at in times
        for pool, tier in every
    )
    add_history(rig.store, records, rig.now)
    return every


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        home.prepare()
        migrate(home.store)
        with Store(home.store) as store:
            rig, draw = SloRig(home, store), random.Random(1)
            rig.tick(32 * 60)
            every = fill(rig)

            def arrive() -> None:
                with store.write():
                    for _ in range(REQUESTS_A_ROUND):
                        (pool, tier), tenant = draw.choice(every), draw.randrange(TENANTS)
                        first = draw.randrange(50_000, 900_000)
                        rig.serve(1, tenant, pool_id=pool, tier=tier, first_token_us=first)

            def tally() -> None:
                follow(store, rig.is_alive, rig.now)

            costs: dict[str, list[float]] = {
                f"tallying {REQUESTS_A_ROUND:,} requests": [],
                "an idle tally round": [],
            }
            locks = time_write_locks(store)
            for _ in range(3):
                arrive()
                locks.pop()
                for samples in costs.values():
                    samples.append(cpu_ms(tally))
            others: dict[str, Callable[[], object]] = {
                "an alert round": lambda: rig.keeper.turn(store, rig.now),
                "GET /slo": rig.report,
                "an hour's history of every pool": lambda: history(
                    store, None, None, HOUR, MINUTE, rig.now
                ),
                "a scrape, without engines": lambda: render(home, rig.settings, rig.now),
            }
            costs |= {name: [cpu_ms(work) for _ in range(3)] for name, work in others.items()}
    for name, samples in costs.items():
        print(f"{sorted(samples)[1]:7.1f} ms  {name}")
    print(f"{max(locks):7.1f} ms  the longest write transaction")


if __name__ == "__main__":
    main()
