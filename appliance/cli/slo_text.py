"""Service levels, for a person to read."""

import math

from appliance.cli.common import cell, fields, table
from appliance.cli.durations import duration_text
from appliance.observe.slo.views import (
    History,
    Indicators,
    ObjectiveList,
    Objectives,
    ObjectiveTerms,
    Percentiles,
    SloReport,
)

_BURNS = ("5m", "1h", "6h", "3d")
_INDICATORS = [
    *(">REQUESTS", ">SERVED", ">GOODPUT", ">SHED", ">FIRST P50", ">FIRST P99", ">TOKEN P99"),
    *(">QUEUE P99", ">CACHED", ">OUT/S"),
]


def report_text(report: SloReport) -> str:
    parts = [_budgets(report) if report.slos else "No tenant has sent a request yet."]
    if report.speed_up != 1:
        parts.insert(0, f"A drill: every alert window is {report.speed_up:g} times shorter.")
    lately = f"The last {duration_text(report.recent_seconds)}"
    if report.recent:
        rows = [(each.pool, each.tier, *_indicators(each.indicators)) for each in report.recent]
        parts.append(f"{lately}\n{table(['POOL', 'TIER', *_INDICATORS], rows)}")
    if report.engines:
        engines = [
            (e.pool, e.waiting, _percent(e.kv_use, 0), _number(e.preemptions_per_minute))
            for e in report.engines
        ]
        parts.append(table(["ENGINES OF", ">WAITING", ">KV USE", ">PREEMPTED/MIN"], engines))
    if report.aborts:
        aborts = [(a.tenant, a.aborted, _percent(a.abort_rate, 1)) for a in report.aborts]
        parts.append(table(["TENANT", ">ABORTED", ">RATE"], aborts))
    facts = [
        ("settlement lag", duration_text(report.settlement_lag_seconds)),
        ("isolation", report.isolation),
        ("gateway down", f"{duration_text(report.gateway_down_seconds)} in the period"),
        ("metrics", report.metrics_url or "not served"),
    ]
    return "\n\n".join([*parts, fields(facts)])


def _budgets(report: SloReport) -> str:
    headings = ["POOL", "TIER", "SLI", "OBJECTIVE", ">ATTAINED", ">BUDGET LEFT"]
    headings += [f">BURN {_BURNS[0]}", *(f">{window}" for window in _BURNS[1:]), "STATE"]
    rows = [
        (
            *(slo.pool, slo.tier, slo.sli.replace("_", " "), slo.objective),
            *(_percent(slo.attainment, 2), _percent(slo.budget_left, 0)),
            *(_number(burn.rate) for burn in slo.burns if burn.window in _BURNS),
            slo.state,
        )
        for slo in report.slos
    ]
    return f"The last {report.period_days} days\n{table(headings, rows)}"


def history_text(histories: list[History]) -> str:
    parts = []
    for history in histories:
        rows = [(f"{p.at:%Y-%m-%d %H:%M}", *_indicators(p.indicators)) for p in history.points]
        title = f"Pool {cell(history.pool)}, {history.tier or 'all tiers'}"
        parts.append(f"{title}\n{table(['FROM (UTC)', *_INDICATORS], rows)}")
    return "\n\n".join(parts) or "There are no pools."


def objectives_text(listed: ObjectiveList) -> str:
    def terms(of: Objectives | ObjectiveTerms) -> list[str | None]:
        times = of.first_token_seconds, of.prefill_seconds_per_1k, of.per_token_seconds
        targets = of.latency_target, of.availability_target
        return [
            *(None if seconds is None else duration_text(seconds) for seconds in times),
            *(None if target is None else f"{target * 100:g}%" for target in targets),
        ]

    rows = [["(default)", "", *terms(listed.defaults)]]
    rows += [[each.pool or "all", each.tier or "all", *terms(each)] for each in listed.overrides]
    headings = [">FIRST TOKEN", ">PREFILL/1K", ">PER TOKEN", ">LATENCY", ">AVAILABILITY"]
    return table(["POOL", "TIER", *headings], rows)


def _indicators(of: Indicators) -> list[object]:
    def time(percentiles: Percentiles | None, which: str = "p99") -> str | None:
        return None if percentiles is None else duration_text(getattr(percentiles, which))

    return [
        f"{of.requests:,}",
        *(_percent(share, 1) for share in (of.availability, of.goodput, of.shed_rate)),
        *(time(of.first_token, "p50"), time(of.first_token), time(of.per_token)),
        time(of.queue_wait),
        _percent(of.prefix_hit_rate, 0),
        f"{of.output_tokens_per_second:,.0f}",
    ]


def _percent(share: float | None, places: int) -> str | None:
    """Never rounded up to a perfect score."""
    if share is None:
        return None
    if share > 0.5:
        share = math.floor(round(share * 10 ** (places + 2), 6)) / 10 ** (places + 2)
    return f"{share:,.{places}%}"


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.1f}"
