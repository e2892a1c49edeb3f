"""Reads pools and GPUs each round, and writes a row for each when the minute is over."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import msgspec

from appliance.admission.load import PoolLoad
from appliance.clock import MINUTE, SECOND, Micros
from appliance.fleet.gpu_facts import Gpu
from appliance.fleet.gpu_health import Telemetry
from appliance.store.database import Store

# Desks and engines report about once a second.
_FRESH = 10 * SECOND
_POOLS = """
    SELECT p.id, count(e.id), iif(count(l.engine_id) = count(e.id), total(l.waiting), NULL)
    FROM pools p LEFT JOIN engines e ON e.pool_id = p.id AND e.state = 'ready'
    LEFT JOIN engine_load l ON l.engine_id = e.id AND l.seen_at > ?
    WHERE p.enabled GROUP BY p.id"""
_LOADS = """
    SELECT desk, pool_id, load FROM desk_pools JOIN desks ON desks.id = desk
    WHERE seen_at > ? ORDER BY started_at"""
_GPUS = """
    SELECT uuid, gpu, standing, telemetry, (
        SELECT max(e.id) FROM engines e, json_each(e.gpus) held
        WHERE e.state IN ('starting', 'warming', 'ready', 'draining') AND held.value = g.uuid
    ) FROM gpus g WHERE missing_at IS NULL"""

Readings = list[dict[str, Any]]


class Sampler:
    def __init__(self) -> None:
        self._minute_at = 0
        self._pools: dict[int, Readings] = defaultdict(list)
        self._gpus: dict[str, Readings] = defaultdict(list)
        # A desk's counts run from its start, which this may not have seen.
        self._counted: dict[tuple[str, int], PoolLoad] = {}

    def sample(self, store: Store, now: Micros) -> None:
        if (minute_at := now - now % MINUTE) != self._minute_at:
            self.flush(store)
            self._minute_at = minute_at
        with store.read():
            self._read_pools(store, now)
            self._read_gpus(store, now)

    def flush(self, store: Store) -> None:
        """Writes the minute so far. Of two controllers in one minute, the first one's row stays."""
        rows = [("pool_samples", _pool_row(*pool)) for pool in self._pools.items()]
        rows += [("gpu_samples", _gpu_row(readings)) for readings in self._gpus.values()]
        if not rows:
            return
        with store.write():
            for table, row in rows:
                store.execute(
                    f"""INSERT OR IGNORE INTO {table} (minute_at, {", ".join(row)})
                        VALUES (?{", ?" * len(row)})""",
                    [self._minute_at, *row.values()],
                )
        self._pools.clear()
        self._gpus.clear()

    def _read_pools(self, store: Store, now: Micros) -> None:
        loads = {
            (desk, pool): msgspec.json.decode(load, type=PoolLoad)
            for desk, pool, load in store.execute(_LOADS, [now - _FRESH]).fetchall()
        }
        for pool, ready, engine_waiting in store.execute(_POOLS, [now - _FRESH]).fetchall():
            reading = {"ready_engines": ready, "engine_waiting": engine_waiting}
            # In an upgrade there are two desks, and the newer one counts both's requests.
            if key := next((key for key in reversed(loads) if key[1] == pool), None):
                load, before = loads[key], self._counted.get(key)
                reading |= msgspec.structs.asdict(load)
                reading["arrivals"] = load.arrivals - before.arrivals if before else None
                reading["shed"] = load.shed - before.shed if before else None
            self._pools[pool].append(reading)
        self._counted = loads or self._counted

    def _read_gpus(self, store: Store, now: Micros) -> None:
        for uuid, facts, standing, telemetry, engine_id in store.execute(_GPUS).fetchall():
            gpu = msgspec.json.decode(facts, type=Gpu)
            reading = msgspec.json.decode(telemetry, type=Telemetry).reading(now)
            self._gpus[uuid].append(
                msgspec.structs.asdict(reading)
                | {"gpu": gpu, "standing": standing, "engine_id": engine_id}
            )


def _pool_row(pool_id: int, readings: Readings) -> dict[str, object]:
    means = ("ready_engines", "slots", "running", "waiting", "engine_waiting", "kv_use")
    counts = {name: _known(readings, name) for name in ("arrivals", "shed")}
    return {
        "pool_id": pool_id,
        **{name: _mean(readings, name) for name in means},
        **{name: sum(known) if known else None for name, known in counts.items()},
        "peak_running": max(_known(readings, "running"), default=None),
        "peak_waiting": max(_known(readings, "waiting"), default=None),
    }


def _gpu_row(readings: Readings) -> dict[str, object]:
    last, used = readings[-1], _mean(readings, "used_bytes")
    gpu: Gpu = last["gpu"]
    return {
        "uuid": gpu.uuid,
        "gpu_index": gpu.index,
        "gpu_class": gpu.name,
        "simulated": gpu.simulated,
        "standing": last["standing"],
        "engine_id": last["engine_id"],
        "memory_bytes": gpu.memory_bytes,
        "busy_percent": _mean(readings, "busy_percent"),
        "used_bytes": None if used is None else round(used),
        "watts": _mean(readings, "watts"),
        "celsius": max(_known(readings, "celsius"), default=None),
        "throttled": max(map(bool, _known(readings, "throttles")), default=None),
    }


def _known(readings: Readings, name: str) -> list[Any]:
    return [reading[name] for reading in readings if reading.get(name) is not None]


def _mean(readings: Readings, name: str) -> float | None:
    return round(fmean(known), 3) if (known := _known(readings, name)) else None
