"""Plays a model's recorded requests through the production scaler, queue and router."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import structs

from appliance.analytics.periods import Moment
from appliance.analytics.summaries import Selection
from appliance.errors import Invalid, NotFound
from appliance.fleet.planner import Planner
from appliance.fleet.scaling_tuning import ScalingSettings
from appliance.library.arguments import order
from appliance.simulator.virtual.engine import EngineModel
from appliance.simulator.virtual.traffic import Request
from appliance.simulator.what_if import Scenario, WhatIf, Workload
from appliance.simulator.what_if_report import Report

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

Sql = Callable[[str], "DuckDBPyRelation"]


def replay(
    sql: Sql,
    model: str,
    *,
    since: Moment = "7d",
    until: Moment | None = None,
    min_replicas: int = 1,
    max_replicas: int = 8,
    slots: int | None = None,
    cold_start_seconds: float = 150,
    slo_seconds: float = 1,
    plan_seconds: float = 30,
    **scaling: Any,
) -> Report:
    """`scaling` takes the settings of `[scaling]`, such as `slot_share=0.65`.

    Engines are modelled on the same records: their usual slots, and their speeds. The box
    plans every second; `plan_seconds` is longer, since each plan takes a millisecond to replay.
    """
    if not 0 <= min_replicas <= max_replicas or not 1 <= max_replicas <= 64:
        raise Invalid("Give a max_replicas from 1 to 64, and a min_replicas from 0 to that.")
    if min(1 if slots is None else slots, cold_start_seconds, slo_seconds, plan_seconds) <= 0:
        raise Invalid("The slots, and each number of seconds, must be above 0.")
    planner = Planner(order(ScalingSettings, **scaling))
    records = f"""{Selection(model=model, since=since, until=until).rows()}
                  AND batch_id IS NULL AND prompt_tokens > 0"""
    rows = sql(
        f"""SELECT epoch(admitted_at), greatest(1, prompt_tokens - cached_tokens),
                greatest(1, completion_tokens), tenant_id, tier FROM {records} ORDER BY 1"""
    ).fetchall()
    if not rows:
        raise NotFound(f"{model!r} has no requests in that time. Check its name, or widen `since`.")
    first, engine = rows[0][0], _engine_like(sql, records)
    scenario = Scenario(
        gpus=max_replicas,
        cold_start_seconds=cold_start_seconds,
        slo_seconds=slo_seconds,
        engine=structs.replace(engine, slots=slots or engine.slots),
        plan_seconds=plan_seconds,
    )
    workload = Workload(
        name=model,
        requests=(
            Request(at - first, prompt, output, tenant_id=tenant_id, tier=tier)
            for at, prompt, output, tenant_id, tier in rows
        ),
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        first_replicas=max(1, min_replicas),
    )
    return WhatIf(scenario, [workload], planner).run()


def _engine_like(sql: Sql, records: str) -> EngineModel:
    [(slots, kv_tokens, prefill, step)] = sql(
        f"""SELECT mode(slots), mode(kv_tokens),
                1e6 * sum(prompt_tokens - cached_tokens) FILTER (first_token_us > queue_us)
                    / sum(first_token_us - queue_us) FILTER (first_token_us > queue_us),
                median((duration_us - first_token_us) / 1e6 / nullif(completion_tokens - 1, 0))
            FROM (FROM {records} AND outcome = 'completed')
            LEFT JOIN engine_runs USING (engine_id)"""
    ).fetchall()
    assumed = EngineModel()
    return EngineModel(
        slots=slots or assumed.slots,
        kv_tokens=kv_tokens or assumed.kv_tokens,
        prefill_tokens_per_second=prefill or assumed.prefill_tokens_per_second,
        # The recorded pace already holds the slowing by other sequences.
        step_seconds=step or assumed.step_seconds,
        step_seconds_a_sequence=0,
    )
