"""Writes what the controller would have recorded of a generated month: engines, samples, events."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from random import Random

from appliance.clock import MINUTE, Micros
from appliance.demo import story
from appliance.demo.story import SLOTS
from appliance.demo.traffic import Month, Run
from appliance.fleet.gpu_facts import Gpu
from appliance.observe import events
from appliance.observe.events import Event
from appliance.store.database import Store

GENERATED = "generated_history"
# A box samples every minute. That many rows would take longer than all the rest.
SAMPLED_EVERY = 15 * MINUTE
_KV_TOKENS = SLOTS * 32_768

Row = dict[str, object]


def write_fleet(store: Store, month: Month, gpus: list[Gpu], seed: int) -> None:
    loads = _Loads(month)
    _insert(store, "engines", [_engine(run, gpus) for run in month.runs])
    _insert(store, "pool_samples", list(_pool_samples(month, loads)))
    _insert(store, "gpu_samples", list(_gpu_samples(month, loads, gpus, Random(seed))))
    for event in sorted(_events(month), key=lambda event: event.at):
        events.record(store, event)


def _insert(store: Store, table: str, rows: list[Row]) -> None:
    sql = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES (:{', :'.join(rows[0])})"
    store.connection.executemany(sql, rows)


def _sampled(since: Micros, until: Micros) -> range:
    """The sampled minutes that overlap a time."""
    return range(-(-(since - MINUTE + 1) // SAMPLED_EVERY) * SAMPLED_EVERY, until, SAMPLED_EVERY)


class _Loads:
    """By sampled minute and engine."""

    def __init__(self, month: Month) -> None:
        self.minutes = _sampled(month.start, month.now - MINUTE)
        self.running: defaultdict[tuple[Micros, int], float] = defaultdict(float)
        self.waiting: defaultdict[tuple[Micros, int], float] = defaultdict(float)
        self.arrivals = Counter[tuple[Micros, int]]()
        self.engines: defaultdict[Micros, list[Run]] = defaultdict(list)
        for run in month.runs:
            for minute in _sampled(run.ready_at + MINUTE, run.draining_at or run.ended_at):
                self.engines[minute].append(run)
        for request in month.requests:
            came, engine = request["admitted_at"], request["engine_id"]
            began, ended = came + request["queue_us"], came + request["duration_us"]
            for minute in _sampled(came, ended):
                end = minute + MINUTE
                self.waiting[minute, engine] += max(0, min(began, end) - max(came, minute)) / MINUTE
                self.running[minute, engine] += (
                    max(0, min(ended, end) - max(began, minute)) / MINUTE
                )
                self.arrivals[minute, engine] += came >= minute


def _engine(run: Run, gpus: list[Gpu]) -> Row:
    return {
        "id": run.id,
        "pool_id": run.deployment.pool_id,
        "state": "stopped",
        "gpus": json.dumps([gpus[run.gpu].uuid]),
        "detail": "Generated history",
        "slots": SLOTS,
        "kv_tokens": _KV_TOKENS,
        "created_at": run.started_at,
        "ready_at": run.ready_at,
        "draining_at": run.draining_at,
        "ended_at": run.ended_at,
    }


def _pool_samples(month: Month, loads: _Loads) -> Iterator[Row]:
    shed = Counter[tuple[Micros, int]]()
    for (minute, _, pool_id, code), count in month.refusals.items():
        shed[minute, pool_id] += count * (code == "pool_saturated")
    for minute in loads.minutes:
        pools = defaultdict(list)
        for run in loads.engines[minute]:
            pools[run.deployment.pool_id].append((minute, run.id))
        for pool_id, keys in pools.items():
            running = sum(loads.running[key] for key in keys)
            waiting = sum(loads.waiting[key] for key in keys)
            yield {
                "minute_at": minute,
                "pool_id": pool_id,
                "ready_engines": len(keys),
                "slots": len(keys) * SLOTS,
                "running": round(running, 3),
                "waiting": round(waiting, 3),
                "engine_waiting": 0,
                "kv_use": round(0.45 * running / (len(keys) * SLOTS), 3),
                "peak_running": -int(-running // 1),
                "peak_waiting": int(waiting + 0.99),
                "arrivals": sum(loads.arrivals[key] for key in keys) + shed[minute, pool_id],
                "shed": shed[minute, pool_id],
            }


def _gpu_samples(month: Month, loads: _Loads, gpus: list[Gpu], random: Random) -> Iterator[Row]:
    fault = month.fault
    for minute in loads.minutes:
        held = {run.gpu: run.id for run in loads.engines[minute]}
        for gpu in gpus:
            engine = held.get(gpu.index)
            busy = min(1.0, loads.running[minute, engine] / SLOTS * 1.3) if engine else 0.0
            is_hot = gpu.index == 0 and minute in fault
            yield {
                "minute_at": minute,
                "uuid": gpu.uuid,
                "gpu_index": gpu.index,
                "gpu_class": gpu.name,
                "simulated": True,
                "standing": "usable",
                "engine_id": engine,
                "memory_bytes": gpu.memory_bytes,
                "busy_percent": round(100 * busy, 1),
                "used_bytes": gpu.memory_bytes * 9 // 10 if engine else 0,
                "watts": round((115 if engine else 70) + 520 * busy + 8 * random.random()),
                "celsius": round(90 if is_hot else 33 + 38 * busy + 3 * random.random()),
                "throttled": is_hot,
            }


def _events(month: Month) -> Iterator[Event]:
    for run in month.runs:
        subject, where = f"engine {run.id}", f"{run.deployment.model} on GPU {run.gpu}"
        yield Event(run.ready_at, "info", "engine_ready", subject, f"{where} is ready (generated).")
        yield Event(run.ended_at, "info", "engine_stopped", subject, f"{where} ended (generated).")
    hot = "It is at 90 °C, and its clocks are held down (generated)."
    yield Event(month.fault.start, "warning", "gpu_throttled", "gpu 0", hot)
    label = (
        f"The {story.DAYS} days before this are generated, at a scale of 1 to {story.SCALE}. "
        "The tenants are invented, and the GPUs simulated."
    )
    yield Event(month.now, "info", GENERATED, "box", label)
