"""The drill's verdicts on the box's processes and files, and on the drill itself. All are pure."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median_low

from appliance.isolation.traces import Trace
from bench.drill.books import FaultNote, Sample
from bench.drill.verdicts import Verdict

MIB = 2**20
PROCESS_KINDS = ("up", "controller", "gateway", "desk", "worker", "wrapper", "engine")
_SLACK, _LEAST_SLACK_MIB = 0.04, 2
# Those of workers and engines follow the open requests, and the controller's follow the engines.
_DESCRIPTOR_SLACK = {"worker": 16, "engine": 8, "controller": 6}
# SQLite checkpoints at 4 MiB, and the store truncates a log that has passed 64 MiB.
_WAL_SLACK, _LARGEST_WAL = 4 * MIB, 64 * MIB

Span = tuple[float, float]


def no_marker_on_disk(
    traces: Sequence[Trace], unreadable: Sequence[str], bytes_read: int
) -> Verdict:
    findings = [f"{trace.what} is in {trace.where}" for trace in traces]
    findings += [f"{path} could not be searched" for path in unreadable]
    if not bytes_read:
        findings.append("nothing was searched")
    figures = f"{bytes_read / MIB:,.0f} MiB searched for prompts, answers and keys"
    return Verdict("No marker text on disk", figures, findings)


def no_stray_process(
    running: Mapping[int, str], workers: int, engine_pids: Collection[int], left: Mapping[int, str]
) -> Verdict:
    """Both maps give kinds by pid: at the end of the load, and after one Ctrl-C."""
    engines, found = len(engine_pids), Counter(running.values())
    due = Counter(PROCESS_KINDS[:4]) + Counter(worker=workers, wrapper=engines, engine=engines)
    findings = [
        f"{found[kind]} of '{kind}' ran, and {due[kind]} should"
        for kind in due | found
        if found[kind] != due[kind]
    ]
    findings += [
        f"engine {pid} is in no row of the store"
        for pid, kind in running.items()
        if kind == "engine" and pid not in engine_pids
    ]
    findings += [f"{kind} {pid} outlived the box" for pid, kind in left.items()]
    figures = f"{len(running)} processes at the end, and {len(left)} after the stop"
    return Verdict("No stray process", figures, findings)


def memory_is_flat(samples: Sequence[Sample], span: Span) -> Verdict:
    """By the median: a burst raises it for a moment."""
    levels = _levels(samples, span, lambda sample: round(sample.memory_bytes / MIB, 1), median_low)
    return _flatness(
        "Memory is flat", "MiB", levels, lambda _, before: max(_LEAST_SLACK_MIB, _SLACK * before)
    )


def descriptors_are_flat(samples: Sequence[Sample], span: Span) -> Verdict:
    """By the fewest: they come and go with requests, and a leak raises the floor."""
    levels = _levels(samples, span, lambda sample: sample.descriptors, min)
    return _flatness(
        "Descriptors are flat", "open", levels, lambda kind, _: _DESCRIPTOR_SLACK.get(kind, 2)
    )


def _levels(
    samples: Sequence[Sample],
    span: Span,
    measure: Callable[[Sample], float],
    level: Callable[[list[float]], float],
) -> dict[str, list[tuple[float, float]]]:
    """By kind, the level in the middle third and in the last, of each process that lived through
    all of the span. The first third is its warm-up."""
    within = [sample for sample in samples if span[0] <= sample.at <= span[1]]
    moments = {sample.at for sample in within}
    lives, third = defaultdict(list), len(moments) // 3
    for sample in within:
        lives[sample.kind, sample.pid].append(sample)
    levels = defaultdict(list)
    for (kind, _), life in lives.items():
        if len(life) > 2 * third > 0 and (life[0].at, life[-1].at) == (min(moments), max(moments)):
            values = list(map(measure, life))
            levels[kind].append((level(values[third:-third]), level(values[-third:])))
    return levels


def _flatness(
    claim: str,
    unit: str,
    levels: Mapping[str, Sequence[tuple[float, float]]],
    slack: Callable[[str, float], float],
) -> Verdict:
    figures, findings = [], []
    for kind in PROCESS_KINDS:
        if kind not in levels:
            findings.append(f"no {kind} lived through the last stretch")
            continue
        before, after = max(levels[kind], key=lambda pair: pair[1] - pair[0])
        figures.append(f"{kind} {before} to {after}")
        if after - before > slack(kind, before):
            findings.append(f"grew: {figures[-1]}")
    return Verdict(claim, f"{unit}, the worst of each kind: {', '.join(figures)}", findings)


def wal_is_flat(sizes: Sequence[tuple[float, int]]) -> Verdict:
    """The file outlives every process, so the whole run counts."""
    claim, half = "The write-ahead log is flat", len(sizes) // 2
    if not half:
        return Verdict(claim, "", ["it was never measured"])
    first, second = (max(size for _, size in part) for part in (sizes[:half], sizes[half:]))
    figures = f"at most {first / MIB:.1f} MiB in the first half, {second / MIB:.1f} in the second"
    has_grown = second > min(first + _WAL_SLACK, _LARGEST_WAL) or first > _LARGEST_WAL
    return Verdict(claim, figures, [f"grew: {figures}"] * has_grown)


def box_recovers(short_pools: Sequence[str], unserved_models: Sequence[str]) -> Verdict:
    findings = [f"the pool {name} is below its minimum" for name in short_pools]
    findings += [f"{name} does not answer" for name in unserved_models]
    return Verdict("The box recovers", "each pool's minimum, and an answer of each model", findings)


def enough_faults(notes: Sequence[FaultNote], kinds: Collection[str], least: int) -> Verdict:
    applied = Counter(note.kind for note in notes if note.applied)
    findings = [f"{kind} was never applied" for kind in kinds if not applied[kind]]
    if applied.total() < least:
        findings.append(f"only {applied.total()} were applied")
    each = ", ".join(f"{count} {kind}" for kind, count in sorted(applied.items()))
    figures = f"{applied.total()} applied ({each}); {len(notes) - applied.total()} could not be"
    return Verdict(f"At least {least} faults, of every kind", figures, findings)


def enough_requests(
    served: int, least: int, answered: Mapping[str, int], routes: Collection[str]
) -> Verdict:
    """`routes` are those of the OpenAPI document."""
    findings = [
        f"{route} never succeeded"
        for route in routes
        if not answered.get(re.sub(r"{\w+}", "{}", route))
    ]
    if served < least:
        findings.append(f"only {served:,} were served")
    figures = (
        f"{served:,} live inference requests answered whole, "
        f"and {sum(answered.values()) - served:,} other calls; {len(routes)} routes"
    )
    return Verdict(f"At least {least:,} requests served, and every route", figures, findings)
