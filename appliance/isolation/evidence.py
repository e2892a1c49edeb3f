"""Gathers a report from a live box."""

import hashlib
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import appliance
from appliance import clock
from appliance.client import books, fleet, slo
from appliance.client import isolation as api
from appliance.client.connection import Connection
from appliance.errors import Conflict, TokenboothError, Unavailable
from appliance.fleet.overview import EngineView
from appliance.fleet.pool_rows import Pool, enabled_pools
from appliance.isolation import report, timing
from appliance.isolation.health import EngineHealth
from appliance.isolation.live_search import check_no_content, knock_with_a_wrong_key
from appliance.isolation.runs import WAITING, Measured, Order, Run
from appliance.registry.gate.runs import report_by_id
from appliance.store.database import Store

_POLL_SECONDS = 0.5
_PICK_UP_SECONDS = 60.0
_PASSED_GATE = "SELECT max(id) FROM gate_runs WHERE model_id = ? AND state = 'passed'"


def gather(box: Connection, order: Order, tell: Callable[[str], None]) -> report.Report:
    health, status = api.show_health(box), fleet.status(box)
    if status.gateway.pid is None or not health.engines:
        raise Conflict(
            "No engine is serving, so there is nothing to prove. See `tokenbooth status`."
        )
    with Store(box.home.store) as store, store.read():
        pools = {pool.name: pool for pool in enabled_pools(store)}
        served = {pools[each.pool].model_id: pools[each.pool] for each in health.engines}
        models = [describe_model(store, pool) for pool in served.values()]
    run = api.start_measurement(box, order)
    knocks = knock_with_a_wrong_key(status.url, run)
    run = _wait(box, run, tell)
    views, measured = {e.id: e for e in status.engines}, {m.engine_id: m for m in run.results or ()}
    engines = [
        _engine(each, views[each.engine_id], pools[each.pool], measured.get(each.engine_id))
        for each in health.engines
    ]
    tell("Searching for the markers")
    no_content = check_no_content(box.home, run, fleet.status(box), knocks)
    tell("Verifying the ledger")
    ledger, slos = _ledger(box), slo.report(box)
    return report.Report(
        made_at=clock.to_datetime(clock.now()).replace(microsecond=0),
        simulated=any(pool.device == "simulated" for pool in served.values()),
        outcome=report.worst([*(e.outcome for e in engines), no_content.outcome, ledger.outcome]),
        software=_software(),
        models=models,
        engines=engines,
        canary_seconds=health.canary_seconds,
        no_content=no_content,
        ledger=ledger,
        slo_period_days=slos.period_days,
        slos=[
            report.Attainment(
                model=_label(pools[each.pool]),
                tier=each.tier,
                indicator=each.sli,
                objective=each.objective,
                target=each.target,
                requests=each.total,
                attainment=each.attainment,
            )
            for each in slos.slos
            if each.pool in pools
        ],
    )


def _wait(box: Connection, run: Run, tell: Callable[[str], None]) -> Run:
    began = time.monotonic()
    try:
        while not run.ended:
            tell(run.progress)
            unheard = run.progress == WAITING and time.monotonic() - began > _PICK_UP_SECONDS
            if unheard or fleet.status(box).gateway.pid is None:
                raise Unavailable("No gateway is making the measurement. See `tokenbooth status`.")
            time.sleep(_POLL_SECONDS)
            run = api.show_measurement(box, run.id)
    except BaseException:
        with suppress(TokenboothError):
            api.cancel_measurement(box, run.id)
        raise
    if run.results is None:
        raise Conflict("The measurement was cancelled. Run it again.")
    return run


def _engine(
    health: EngineHealth, view: EngineView, pool: Pool, measured: Measured | None
) -> report.Engine:
    outcome: timing.Outcome
    if health.result == "leak":
        outcome, summary = "failed", health.detail or ""
    elif measured:
        outcome, summary = timing.judge(measured, health.proof)
    elif not health.watched and health.proof == "no_cache":
        outcome, summary = "passed", "It makes embeddings, and its prefix cache is off."
    else:
        outcome, summary = "inconclusive", "It was not measured."
    gpus = f"{len(view.gpus)} x {pool.gpu_class}"
    return report.Engine(
        id=view.id,
        model=_label(pool),
        hardware={"cpu": "CPU", "simulated": "simulated GPU"}.get(pool.device, gpus),
        dedicated=pool.tenant_id is not None,
        slots=view.slots,
        kv_tokens=view.kv_tokens if health.watched else None,
        proof=health.proof,
        canary=health.result,
        canary_at=health.checked_at,
        outcome=outcome,
        summary=summary,
        timing=_timing(measured) if measured else None,
    )


def _timing(measured: Measured) -> report.Timing:
    fresh = measured.fresh.first_token_ms
    return report.Timing(
        prompt_tokens=measured.prompt_tokens,
        fresh=measured.fresh,
        same=measured.same,
        cross=measured.cross,
        same_auc=timing.auc(measured.same.first_token_ms, fresh),
        cross_auc=timing.auc(measured.cross.first_token_ms, fresh),
    )


def describe_model(store: Store, pool: Pool) -> report.Model:
    manifest, source = pool.manifest, pool.manifest.source
    simulated = manifest.engine == "simulator"
    return report.Model(
        name=pool.model,
        version=pool.version,
        engine="simulator" if simulated else f"vLLM {manifest.engine_version}",
        source=source.repo and f"{source.repo}@{source.revision}",
        files=manifest.files,
        capacity=_capacity(store, pool),
    )


def _capacity(store: Store, pool: Pool) -> report.Capacity | None:
    if pool.measured_slots is None or not (run := store.value(_PASSED_GATE, [pool.model_id])):
        return None
    gate = report_by_id(store, run)
    assert gate.capacity
    workload = gate.capacity.workload
    return report.Capacity(
        concurrency=gate.capacity.measured,
        first_token_ms=workload.first_token_ms,
        token_ms=workload.token_ms,
        prompt_tokens=workload.prompt_tokens,
        output_tokens=workload.output_tokens,
        measured_at=gate.ended_at or gate.started_at,
    )


def _ledger(box: Connection) -> report.Ledger:
    """A mismatch's own words name a tenant, so they are left to `ledger verify`."""
    if not books.verify_ledger(box).balanced:
        return report.Ledger(outcome="failed", summary="The books do not balance.")
    return report.Ledger(outcome="passed", summary="Every account agrees with its entries.")


def _software() -> report.Software:
    root, digest = Path(appliance.__file__).parent, hashlib.sha256()
    for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py")):
        digest.update(
            f"{hashlib.sha256((root / name).read_bytes()).hexdigest()}  {name}\n".encode()
        )
    return report.Software(
        tokenbooth=appliance.__version__,
        source_sha256=digest.hexdigest(),
        python=platform.python_version(),
    )


def _label(pool: Pool) -> str:
    """Not the pool's name, which may be its tenant's."""
    return f"{pool.model}@{pool.version}"
