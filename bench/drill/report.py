"""The drill's report, as Markdown."""

from collections.abc import Sequence

from bench.drill.books import FaultNote
from bench.drill.course import Outcome

_MOST_FINDINGS = 8


def summary(heading: str, outcome: Outcome, faults: Sequence[FaultNote]) -> str:
    lines = [heading, "", "| Check | Result | Seen |", "|---|---|---|"]
    lines += [
        f"| {claim} | {f'FAILED ({len(findings):,})' if findings else 'holds'} | {figures} |"
        for claim, figures, findings in outcome.verdicts
    ]
    for claim, _, findings in outcome.verdicts:
        lines += _section(f"Failed: {claim}", findings[:_MOST_FINDINGS])
    missed = [_fault_line(note) for note in faults if not note.applied]
    errors = [f"{count} times: {line}" for line, count in outcome.logged_errors.most_common()]
    lines += _section("Faults that could not be applied", missed)
    lines += _section("Errors that are still in the box's logs", errors)
    return "\n".join(lines) + "\n"


def fault_list(faults: Sequence[FaultNote]) -> str:
    return "\n".join(_section("Every fault", [_fault_line(note) for note in sorted(faults)])) + "\n"


def _section(title: str, items: Sequence[str]) -> list[str]:
    return ["", f"## {title}", "", *(f"- {item}" for item in items)] if items else []


def _fault_line(note: FaultNote) -> str:
    return f"{note.at:.1f} s, {note.kind}{'' if note.applied else ' (not applied)'}: {note.detail}"
