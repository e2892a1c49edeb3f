"""Weighs the evidence. Pure.

A fault or a bad version outranks more load, and more load outranks the queue, slow decoding and
KV pressure, which are mostly its symptoms.
"""

from collections.abc import Callable
from typing import NamedTuple

from appliance.clock import SECOND, Micros, to_datetime
from appliance.observe.explain.evidence import Arm, Asked, Evidence, Load, Mishap, RolloutFacts
from appliance.observe.explain.views import Cause, Finding, Step

# Less than this is listed with its step, and not named as a cause.
_SUSPECT = 0.3
_FEWEST = 5
# Load has changed when it has grown by this factor, and a phase when it has slowed by it.
_RISE = 1.5
# In a few seconds, it takes this much to be more than chance.
_SPIKE = 2.5
# One tenant is to blame for a rise when it brought this much of it.
_MOST_OF_IT = 0.7
# Its own rise must be this much of all the earlier load.
_LARGE_PART = 0.3
# The others rose with it, unless it grew this many times as much as they did.
_OUTPACES = 4
# Fewer requests than this do not show how the tenants usually share a pool.
_SHOWS_SHARES = 30
_TENANTS_SHOWN = 3


class _Answer(NamedTuple):
    lines: list[str]
    findings: list[Finding]
    is_known: bool = True


def weigh(evidence: Evidence) -> tuple[list[Finding], list[Step]]:
    causes, steps = [], []
    for title, question in _QUESTIONS.items():
        lines, findings, is_known = question(evidence)
        suspects = [finding for finding in findings if finding.weight >= _SUSPECT]
        causes += suspects
        if suspects:
            steps.append(Step(title=title, verdict="suspect", lines=lines))
        else:
            steps.append(Step(title=title, verdict="clear" if is_known else "unknown", lines=lines))
    return sorted(causes, key=lambda finding: -finding.weight), steps


def time_text(at: Micros) -> str:
    return f"{to_datetime(at):%H:%M:%S}"


def seconds_text(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _found(cause: Cause, weight: float, text: str, advice: str) -> Finding:
    return Finding(cause=cause, weight=weight, text=text, advice=advice)


def _changes(evidence: Evidence) -> _Answer:
    findings = [_rollout(facts) for facts in evidence.rollouts]
    lines = [finding.text for finding in findings]
    for change in evidence.changes:
        lines.append(f"{time_text(change.at)} {change.text}")
        # What was changed once the trouble had begun is likelier a remedy.
        if change.bears_on_pool and change.at <= evidence.since + 5 * SECOND:
            advice = "See `tokenbooth audit`, and undo it if it was not meant."
            findings.append(_found("change", 0.65, f"Just before, {change.text}", advice))
    return _Answer(lines or ["No rollout, and no change by an operator."], findings)


def _rollout(facts: RolloutFacts) -> Finding:
    new, old = facts.challenger, facts.champion
    state = facts.state.replace("_", " ")
    text = (
        f"The rollout of {facts.model} {facts.version}, begun at {time_text(facts.started_at)}, "
        f"is {state}: {_arm_text(new)} on the new version, against {_arm_text(old)} on the old."
    )
    advice = {
        "running": f"Send traffic back with `tokenbooth rollout abort {facts.model}`.",
        "promoted": f"See `tokenbooth rollout show {facts.model}`, and go back to the old version.",
    }.get(facts.state, f"Traffic is back on the old version. {facts.note}")
    is_worse = new.bad >= _FEWEST and new.bad_share > 2 * old.bad_share + 0.02
    if is_worse and facts.is_challengers_pool:
        return _found("rollout", 0.9, text, advice)
    if facts.has_lent:
        return _found("rollout", 0.6, f"{text} This pool has lent it GPUs.", advice)
    return _found("rollout", 0.2, text, advice)


def _arm_text(arm: Arm) -> str:
    return f"{arm.bad:,} of {arm.requests:,} requests bad" if arm.requests else "no requests"


def _faults(evidence: Evidence) -> _Answer:
    mishaps = evidence.mishaps
    lines = [f"{time_text(m.at) if m.at else 'now'} {m.text}" for m in mishaps]
    # The first of each kind, since the later ones tend to follow from it.
    firsts = {m.kind: m for m in reversed(mishaps) if m.bears_on_pool}
    findings = [_mishap(evidence, mishap) for mishap in firsts.values()]
    tally = evidence.during.tally
    if down := tally.down_us // SECOND:
        text = f"The gateway was not serving for {down} s."
        lines.append(text)
        weight = 0.97 if tally.lost + tally.planned >= tally.failed + tally.shed else 0.5
        findings.append(_found("gateway", weight, text, "See `tokenbooth status` and its log."))
    if tally.failed:
        text = f"{tally.failed:,} of {tally.requests:,} requests failed."
        lines.append(text)
        weight = 0.55 if tally.failed >= max(_FEWEST, 0.01 * tally.requests) else 0.1
        if "engine" not in firsts and "gateway" not in firsts:
            advice = f"Read `tokenbooth pool logs {evidence.pool}`."
            findings.append(_found("engine", weight, text, advice))
    if not evidence.sees_gpus:
        lines.append("There is no fresh reading of this pool's GPUs.")
    return _Answer(lines or ["No fault and no throttling."], findings, evidence.sees_gpus)


def _mishap(evidence: Evidence, mishap: Mishap) -> Finding:
    if mishap.kind == "gpu_fault":
        return _found("gpu", 0.95, mishap.text, "See `tokenbooth gpu list`, and repair it.")
    if mishap.kind == "gpu_throttled":
        slowed = _has_slowed(evidence, "per_token") or _has_slowed(evidence, "prefill")
        advice = "Move its engine with `tokenbooth gpu drain`, and see to its cooling and power."
        return _found("gpu", 0.85 if slowed else 0.35, mishap.text, advice)
    if mishap.kind == "engine":
        return _found("engine", 0.82, mishap.text, f"Read `tokenbooth pool logs {evidence.pool}`.")
    return _found("gateway", 0.7, mishap.text, "See `tokenbooth events` and the gateway's log.")


def _has_slowed(evidence: Evidence, phase: str) -> bool:
    """By enough to matter: to a good part of what the objective allows."""
    now, then = getattr(evidence.during.phases, phase), getattr(evidence.before.phases, phase)
    limit = evidence.per_token_limit if phase == "per_token" else evidence.first_token_limit
    if now is None:
        return False
    return bool(now > limit or (then is not None and now > max(_RISE * then, limit / 4)))


def _phases(evidence: Evidence) -> _Answer:
    during, before, pool = evidence.during, evidence.before, evidence.pool
    grow = f"Add engines with `tokenbooth pool set {pool} --max N`, or a GPU."
    phases: dict[str, tuple[Cause, str, str]] = {
        "queue": ("queue", "Waiting for a slot", grow),
        "prefill": ("prefill", "Prefill", "Look for longer prompts, or a colder prefix cache."),
        "per_token": ("decode", "Each output token", "Give each engine fewer requests at once."),
    }
    lines, findings = [], []
    for phase, (cause, name, advice) in phases.items():
        now, then = getattr(during.phases, phase), getattr(before.phases, phase)
        earlier = "" if then is None else f", against {seconds_text(then)} before"
        text = f"{name} took {seconds_text(now)} on average{earlier}."
        if now is not None:
            lines.append(text)
        if _has_slowed(evidence, phase):
            limit = evidence.per_token_limit if phase == "per_token" else evidence.first_token_limit
            weight = round(0.3 + 0.2 * now / (now + limit), 3)
            findings.append(_found(cause, weight, text, advice))
    if shed := during.tally.shed:
        lines.append(f"{shed:,} of {during.tally.requests:,} requests were shed for want of room.")
        findings = [finding for finding in findings if finding.cause != "queue"]
        findings.append(_found("queue", 0.5, lines[-1], grow))
    if waiting := evidence.asked.waiting:
        lines.append(f"{waiting:,} still {'waits' if waiting == 1 else 'wait'} for a slot.")
    hits = [s.tally.indicators(1).prefix_hit_rate for s in (during, before)]
    if hits[0] is not None and hits[1] is not None:
        lines.append(f"The prefix cache held {hits[0]:.0%} of prompts, and {hits[1]:.0%} before.")
    return _Answer(lines or ["No request reached an engine."], findings, bool(lines))


def _kv(evidence: Evidence) -> _Answer:
    tally, seconds = evidence.during.tally, max(evidence.during.seconds, 1)
    full = min(1, tally.kv_full_us / SECOND / seconds)
    text = (
        f"A KV cache was over 90% full for {full:.0%} of the time, "
        f"and {tally.preemptions:,} requests were preempted."
    )
    advice = f"Give each engine fewer requests or a shorter context: `pool set {evidence.pool}`."
    weight = 0.58 if tally.preemptions * 60 / seconds >= 1 else 0.4 if full >= 0.5 else 0
    if evidence.kv_use is None and not weight:
        return _Answer(["No engine of this pool is reporting."], [], is_known=False)
    now = [] if evidence.kv_use is None else [f"The fullest is at {evidence.kv_use:.0%} now."]
    return _Answer([text, *now], [_found("kv", weight, text, advice)])


def _load(evidence: Evidence) -> _Answer:
    whole, first = _rise(evidence, evidence.asked), evidence.asked_at_first
    is_spike = first.requests >= _SHOWS_SHARES and first.rate >= _SPIKE * evidence.asked_before.rate
    if whole.findings or not is_spike:
        return whole
    # A backlog can long outlast the spike that made it, which then hardly shows in the mean.
    lines, findings, _ = _rise(evidence, first)
    return _Answer(["In its first seconds:", *lines], findings) if findings else whole


def _rise(evidence: Evidence, asked: Asked) -> _Answer:
    during, before = asked.tenants, evidence.asked_before.tenants
    if not during:
        return _Answer(["No tenant sent a request."], [])
    if not evidence.asked_before.seconds:
        busiest = sorted(during, key=lambda name: -during[name].requests)[:_TENANTS_SHOWN]
        lines = [f"{name}: {during[name].requests:.1f} requests a second." for name in busiest]
        return _Answer(["There are no records from before to compare with.", *lines], [], False)
    # By requests or by tokens, whichever grew more.
    totals = [[sum(load[unit] for load in s.values()) for s in (during, before)] for unit in (0, 1)]
    unit = max((0, 1), key=lambda each: totals[each][0] / max(totals[each][1], 1e-9))
    (now, then), what = totals[unit], f"{Load._fields[unit]} a second"
    own = {name: (load[unit], before.get(name, Load())[unit]) for name, load in during.items()}
    rises = {name: new - old for name, (new, old) in own.items() if new > old}
    risers = sorted(rises, key=lambda name: -rises[name])
    lines = [f"All tenants went from {then:,.1f} to {now:,.1f} {what}."]
    lines += [
        f"{name} went from {own[name][1]:,.1f} to {own[name][0]:,.1f} {what}."
        for name in risers[:_TENANTS_SHOWN]
    ]
    tally = evidence.during.tally
    is_new = not then and any(facts.is_challengers_pool for facts in evidence.rollouts)
    if not risers or is_new or asked.requests < _FEWEST:
        return _Answer(lines, [])
    # More load explains waiting and shedding. It does not explain errors.
    overloaded = max(tally.shed, evidence.asked.shed) + evidence.asked.waiting
    overloaded += tally.slow_first_tokens + tally.slow_decodes + tally.preemptions
    weight = 0.8 if overloaded and overloaded >= tally.failed else 0.25
    top, (new, old) = risers[0], own[risers[0]]
    part = rises[top] / sum(rises.values())
    others_rose = (
        evidence.asked_before.requests >= _SHOWS_SHARES
        and then > old > 0
        and now - new >= max(_RISE, new / old / _OUTPACES) * (then - old)
        and part < 0.9
    )
    # A full pool serves no more than before, so one tenant's rise may show only as its share.
    has_surged = new >= _RISE * old and new - old >= _LARGE_PART * then
    if part >= _MOST_OF_IT and has_surged and not others_rose:
        text = f"Tenant {lines[1][:-1]}, which is {part:.0%} of the rise."
        advice = f"Cap it with `tokenbooth tenant set {top} --rpm N --streams N`, or add capacity."
        return _Answer(lines, [_found("tenant", weight, text, advice)])
    if now < _RISE * then:
        return _Answer(lines, [])
    text = f"{lines[0]} The rise is spread over {len(risers)} tenants."
    advice = f"Let it grow: `tokenbooth pool show {evidence.pool}` says what holds it back."
    return _Answer(lines, [_found("demand", weight, text, advice)])


_QUESTIONS: dict[str, Callable[[Evidence], _Answer]] = {
    "A recent rollout or change": _changes,
    "GPU throttling or faults": _faults,
    "Queue, prefill or decode": _phases,
    "KV pressure": _kv,
    "Whose load changed": _load,
}
