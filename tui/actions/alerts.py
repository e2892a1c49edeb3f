"""Explaining and silencing."""

import re
from collections.abc import Callable

from rich.text import Text

from appliance.client import alerts, explain
from appliance.client.connection import Connection
from appliance.client.shapes import Explanation, Invalid, SilenceTerms
from tui import words
from tui.colours import ACCENT, BAD, DIM, GOOD
from tui.commands import ANYONE, Answers, Command, Field, Form, Layout, Page, upon
from tui.concerns import Concern
from tui.drawing import wrapped

_VERDICTS = {"suspect": BAD, "clear": GOOD, "unknown": DIM}
_SPAN = re.compile(r"([0-9]{1,6}) ?([smhd])")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def concern_commands(selected: Callable[[], Concern | None]) -> list[Command]:
    return [
        Command("e", "explain", "Explain the alert", upon(selected, why), ANYONE),
        Command("s", "silence", "Silence the alert", upon(selected, silence)),
    ]


def why(concern: Concern) -> Page:
    if concern.alert:
        return explanation(concern.alert.id)

    def load(box: Connection) -> Layout:
        found = explain.explain(box, concern.pool) if concern.pool else None
        what = words.signed(f"{concern.subject}: {concern.text}", concern.colour)
        return lambda width: [
            *wrapped(what, width),
            Text(),
            *(_lines(found, width) if found else []),
        ]

    return Page("Explain", load)


def explanation(what: int | str) -> Page:
    return Page("Explain", lambda box: _layout(explain.explain(box, what)))


def ask_what_to_explain() -> Form:
    def submit(box: Connection, answers: Answers) -> Page:
        layout = _layout(explain.explain(box, answers["what"] or None))
        return Page("Explain", lambda _: layout)

    field = Field("what", "What", hint="an alert's id or name, a request's id, or a pool")
    return Form(
        "Explain", "The id of a request that was lately refused works too.", submit, [field]
    )


def silence(concern: Concern) -> Form | None:
    if (alert := concern.alert) is None:
        return None

    def submit(box: Connection, answers: Answers) -> str:
        if not (span := _SPAN.fullmatch(answers["span"])):
            raise Invalid("Write how long as a number and a unit, such as 30m, 2h or 1d.")
        terms = SilenceTerms(
            alert=str(alert.id),
            seconds=int(span[1]) * _UNITS[span[2]],
            reason=answers["reason"] or None,
        )
        return f"Silenced until {alerts.silence(box, terms).ends_at:%b %d %H:%M} UTC."

    return Form(
        f"Silence {alert.name} of {concern.subject}",
        "Nobody is told of it meanwhile. It stays on this screen for as long as it fires.",
        submit,
        [Field("span", "For", "1h"), Field("reason", "Reason", hint="optional")],
    )


def _layout(found: Explanation) -> Layout:
    return lambda width: _lines(found, width)


def _lines(found: Explanation, width: int) -> list[Text]:
    def paragraph(text: str, style: str = "", lead: Text | str = "") -> list[Text]:
        return wrapped(words.styled(text, style), width, lead)

    lines = paragraph(found.title, "bold")
    for fact in found.facts:
        lines += paragraph(fact, DIM)
    lines += [
        Text(),
        words.styled(
            "Likeliest first" if found.causes else "Nothing stands out.", f"bold {ACCENT}"
        ),
    ]
    for number, cause in enumerate(found.causes, 1):
        lines += paragraph(cause.text, "bold", f"{number}. ") + paragraph(cause.advice, "", "   ")
    stretch = f"Evidence, {found.since:%H:%M:%S} to {found.until:%H:%M:%S} UTC"
    lines += [Text(), words.styled(stretch, f"bold {ACCENT}")]
    for step in found.steps:
        lines.append(
            words.signed(f"{step.verdict:<8}", _VERDICTS[step.verdict]) + words.styled(step.title)
        )
        for line in step.lines:
            lines += paragraph(line, DIM, " " * 10)
    return [
        *lines,
        Text(),
        *paragraph(f"Runbook: tokenbooth explain --runbook {found.runbook}", DIM),
    ]
