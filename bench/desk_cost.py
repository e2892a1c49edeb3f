"""What the desk spends to admit and settle a request, as tenants, the queue and history grow.

    python -m bench.desk_cost [--history 10000000] [--folder /var/tmp]

Each pair is measured in turns in one run, with real commits. A million records take 250 MB.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import median

from appliance.admission.tuning import QueueSettings
from appliance.benchmark.figures import Figure, report
from appliance.billing.charges import Ending
from appliance.gateway import messages
from appliance.gateway.collector import calm_collector
from appliance.host.settings import Settings
from appliance.protocol.meter import Counts
from bench.desk_rig import MODEL, Rig

_BATCH, _TURNS, _DAYS = 50, 9, 365
_PATIENT = Settings(queue=QueueSettings(max_waiting=100_000, wait_seconds=3600))
_HISTORY = """
    WITH RECURSIVE n(i) AS (SELECT :first UNION ALL SELECT i + 1 FROM n WHERE i < :last)
    INSERT INTO requests (
        id, tenant_id, key_id, tier, model, pool_id, engine_id, endpoint, streamed, admitted_at,
        settled_at, day, price_id, input_nano, cached_nano, output_nano, prompt_tokens,
        cached_tokens, completion_tokens, cost_nano, estimated, outcome, status
    ) SELECT
        printf('%08x-%04x-7000-8000-%012x', i >> 16, i & 65535, i), keys.tenant_id, keys.id,
        'shared', :model, 1, 1, '/v1/chat/completions', 1, i, i,
        date('2026-01-01', (i * :days / :size) || ' days'), 1, 1400000000, 260000000, 4400000000,
        100, 0, 100, 580000, 0, 'completed', 200
    FROM n CROSS JOIN keys ON keys.tenant_id = 1 + i % :tenants"""
_SUMS = [
    """INSERT INTO totals SELECT tenant_id, day, key_id, model, price_id, count(*),
           sum(prompt_tokens), 0, sum(completion_tokens), sum(cost_nano)
       FROM requests GROUP BY tenant_id, day""",
    """INSERT INTO spend SELECT tenant_id, iif(whole, '', key_id), substr(day, 1, 7) AS month,
           sum(cost_nano), 0
       FROM totals, (SELECT 0 AS whole UNION SELECT 1) GROUP BY tenant_id, whole, month""",
]


class Case:
    """Every tenant has a budget, and they send in turn, so that no two in a batch share a row."""

    def __init__(
        self, folder: Path, tenants: int = 100, history: int = 0, waiting: int = 0
    ) -> None:
        self._rig = rig = Rig(Path(tempfile.mkdtemp(dir=folder)), _PATIENT, slots=_BATCH)
        with rig.store.write():
            rig.store.execute("UPDATE pools SET can_grow = 1")
            keys = [rig.tenant(f"t{n}", "100000", budget_nano=10**14) for n in range(tenants)]
        for first in range(0, history, 500_000):
            span = {"first": first, "last": min(first + 500_000, history) - 1, "size": history}
            rig.store.execute(_HISTORY, {**span, "model": MODEL, "days": _DAYS, "tenants": tenants})
        for sql in _SUMS:
            rig.store.execute(sql)
        rig.store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._keys = cycle(keys)
        self._running: list[str] = []
        self._admit(waiting)
        self.cpu_us(_BATCH, max(tenants, 500))

    @property
    def folder(self) -> Path:
        return self._rig.path.parent

    def cpu_us(self, batch: int, requests: int) -> float:
        ending, counts, spent = Ending("completed", 200), Counts(100, 0, 100), 0.0
        for _ in range(0, requests, batch):
            self._rig.pass_time(0.001 * batch)
            spent += self._admit(batch)
            ended, self._running = self._running, []
            assert len(ended) == batch
            spent += self._step([messages.Finish(each, ending, counts) for each in ended])
        return 1e6 * spent / requests

    def _admit(self, count: int) -> float:
        return self._step([self._rig.admission(next(self._keys)) for _ in range(count)])

    def _step(self, batch: list[messages.ToDesk]) -> float:
        inbox, began = [(1, message) for message in batch], time.process_time()
        answers = self._rig.step(inbox).to_worker[1]
        spent = time.process_time() - began
        assert not any(isinstance(answer, messages.Refused) for answer in answers)
        self._running += [each.id for each in answers if isinstance(each, messages.Dispatched)]
        return spent


def measure(folder: Path, history: int) -> Iterator[Figure]:
    plain = Case(folder)
    calm_collector()
    rate = 1e6 / median(plain.cpu_us(_BATCH, 1000) for _ in range(_TURNS))
    name = "the desk alone, requests a CPU-second"
    yield Figure(f"{name}, {_BATCH} a commit", f"{rate:,.0f}", "5,000 or more", rate >= 5000)
    rate = 1e6 / median(plain.cpu_us(1, 200) for _ in range(_TURNS))
    yield Figure(f"{name}, 1 a commit", f"{rate:,.0f}")
    for what, size in (("tenants", 10_000), ("waiting", 5_000), ("history", history)):
        pair = [Case(folder, **{what: each}) for each in (size // 10, size)]
        calm_collector()
        turns = [[case.cpu_us(_BATCH, 2000) for case in pair] for _ in range(_TURNS)]
        ratio = median(large / small for small, large in turns)
        small, large = (median(costs) for costs in zip(*turns, strict=True))
        name = f"the desk's CPU µs a request, {what} {size // 10:,} and {size:,}"
        yield Figure(name, f"{small:.0f}, {large:.0f}, ratio {ratio:.2f}", "≤ 1.2", ratio <= 1.2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--history", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        return report("The desk", measure(Path(folder), arguments.history), as_json=False)


if __name__ == "__main__":
    sys.exit(main())
