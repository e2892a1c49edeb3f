"""The GPUs as an operator sees them, from what the watch last stored."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from msgspec import Struct, structs

from appliance.clock import DAY, SECOND, Micros, to_datetime
from appliance.fleet.gpu_book import KnownGpu, load_known
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_faults import lasting_faults, occupation, strains
from appliance.fleet.gpu_health import Sample
from appliance.fleet.gpu_standing import Record, Standing, load_records
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.xids import xid_fault
from appliance.store.database import Store

Health = Literal["ok", "warning", "fault", "unknown"]

# A card that was taken out leaves the list. Its cordon is kept, should it come back.
_MISSING_IS_LISTED_FOR = 7 * DAY


class CauseView(Struct, frozen=True):
    text: str
    at: datetime
    # None: the box itself.
    operator: str | None


class SourceView(Struct, frozen=True):
    source: str
    at: datetime
    age_seconds: float
    stale: bool
    # The fields of the reading that come from it.
    gives: tuple[str, ...] = ()


class XidView(Struct, frozen=True):
    xid: int
    meaning: str
    at: datetime


class GpuView(Struct, frozen=True, kw_only=True):
    uuid: str
    # None while the driver does not list it.
    index: int | None
    name: str
    simulated: bool
    memory_bytes: int | None
    compute_capability: str | None
    domain: int
    mig: bool
    standing: Standing | Literal["missing"]
    causes: list[CauseView]
    engine: int | None
    pool: str | None
    health: Health
    # What the fresh readings show to be wrong.
    troubles: list[str]
    # From the fresh sources only.
    reading: Reading
    sources: list[SourceView]
    # The latest kinds, newest first.
    xids: list[XidView] = []

    @property
    def label(self) -> str:
        return self.uuid if self.index is None else f"GPU {self.index}"

    @property
    def state(self) -> str:
        """Its standing, in the word that an operator is shown."""
        if self.standing == "evacuate":
            return "drained" if self.engine is None else "draining"
        return self.standing


class GpuList(Struct, frozen=True, kw_only=True):
    # `nvml` or `simulated`. None until a controller has looked.
    source: str | None
    # Why the driver cannot be read.
    trouble: str | None
    # Set while the controller has let go of the driver.
    released_until: datetime | None
    gpus: list[GpuView]


def list_gpus(store: Store, settings: GpuSettings, now: Micros) -> GpuList:
    with store.read():
        [(source, trouble, released, until)] = store.execute(
            "SELECT name, trouble, released, release_until FROM gpu_source"
        )
        records = load_records(store)
        known = load_known(store, simulated=source == "simulated")
        rows = store.execute(
            """SELECT gpu.value, engines.id, pools.name
            FROM engines JOIN pools ON pools.id = pool_id, json_each(engines.gpus) AS gpu
            WHERE engines.state IN ('starting', 'warming', 'ready', 'draining')"""
        )
        engines = {uuid: (engine, pool) for uuid, engine, pool in rows}
    return GpuList(
        source=source,
        trouble=trouble,
        released_until=to_datetime(until) if released else None,
        gpus=[
            _view(each, records[each.gpu.uuid], engines.get(each.gpu.uuid), settings, now)
            for each in known
            if each.missing_at is None or now - each.missing_at < _MISSING_IS_LISTED_FOR
        ],
    )


def _view(
    known: KnownGpu,
    record: Record,
    engine: tuple[int, str] | None,
    settings: GpuSettings,
    now: Micros,
) -> GpuView:
    gpu, missing = known.gpu, known.missing_at is not None
    samples = known.telemetry.samples()
    reading = Reading() if missing else known.telemetry.reading(now)
    faults = [fault.what for fault in lasting_faults(reading)]
    warnings = [fault.what for fault in strains(reading)]
    has_engine = engine is not None or any(s.had_engine and s.is_fresh(now) for s in samples)
    if held := occupation(reading, settings.idle_bytes, has_engine):
        warnings.append(held.what)
    if gpu.mig:
        warnings.append("MIG is on, so it takes no engine")
    health: Health = "ok"
    # An Xid leaves no mark on the readings, so a cordon that the box made counts too.
    if faults or any(cause.operator is None for cause in record.causes):
        health = "fault"
    elif reading == Reading():
        health = "unknown"
    elif warnings:
        health = "warning"
    return GpuView(
        uuid=gpu.uuid,
        index=None if missing else gpu.index,
        name=gpu.name,
        simulated=gpu.simulated,
        memory_bytes=gpu.memory_bytes or None,
        compute_capability=".".join(map(str, gpu.compute_capability or ())) or None,
        domain=gpu.domain,
        mig=gpu.mig,
        standing="missing" if missing else record.standing_of(gpu),
        causes=[CauseView(c.text, to_datetime(c.at), c.operator) for c in record.causes],
        engine=engine[0] if engine else None,
        pool=engine[1] if engine else None,
        health=health,
        troubles=faults + warnings,
        reading=reading,
        sources=list(_sources(samples, now)),
        xids=[
            XidView(xid, xid_fault(xid).what, to_datetime(at))
            for xid, at in reversed(known.telemetry.last_xids)
        ],
    )


def _sources(samples: list[Sample], now: Micros) -> Iterator[SourceView]:
    """Each value comes from the first fresh source that has it."""
    taken = {"lost"}
    for sample in samples:
        fresh, values = sample.is_fresh(now), structs.asdict(sample.reading)
        gives = tuple(n for n, v in values.items() if fresh and v is not None and n not in taken)
        taken.update(gives)
        age = round((now - sample.at) / SECOND, 1)
        yield SourceView(sample.source, to_datetime(sample.at), age, not fresh, gives)
