"""The lines around every screen: the verdict, the tabs, the banner and the keys."""

from collections.abc import Sequence

from rich.style import Style
from rich.text import Text

from appliance.client.shapes import Pulse
from tui import words
from tui.colours import ACCENT, BAD, DIM, WARN
from tui.commands import PANES
from tui.concerns import Concern, verdict
from tui.drawing import apart, fit

_MODES = {"simulated": "SIMULATED", "cpu trial": "CPU TRIAL"}


def pulse_line(
    pulse: Pulse | None, concerns: Sequence[Concern], width: int, *, stale: bool
) -> Text:
    if pulse is None:
        return Text(" ") + _badge("NOT CONNECTED" if stale else "CONNECTING", DIM)
    badge = _badge("STALE", DIM) if stale else _badge(*verdict(concerns))
    figures = [
        (words.count(pulse.tokens_a_second), "tok/s"),
        (f"{words.money(pulse.revenue_today_nano)} {pulse.currency}", "today"),
        (f"{pulse.running:,}", "running"),
        (f"{pulse.queued:,}", "queued"),
    ]
    line = Text(" ") + badge
    for figure, meaning in figures:
        line += Text.assemble("   ", (words.plain(figure), DIM if stale else "bold"))
        line.append(f" {meaning}", DIM)
    clock = words.styled(f"{pulse.at:%H:%M:%S} UTC ", DIM)
    return apart(line, clock, width) if line.cell_len + clock.cell_len < width else line


def tab_line(current: str, pulse: Pulse | None, width: int, note: str | None) -> Text:
    tabs = Text(" ")
    for number, (name, title) in enumerate(PANES.items(), 1):
        look = f"bold reverse {ACCENT}" if name == current else DIM
        tabs.append(f" {number} {title} ", Style.parse(look) + _clicking(str(number)))
    if pulse is None:
        return tabs
    who = pulse.operator if pulse.operator == pulse.role else f"{pulse.operator} ({pulse.role})"
    label = " · ".join(filter(None, (_MODES.get(pulse.mode or ""), note)))
    mode = words.styled(f"{label} ", f"bold {WARN}") if label else Text()
    room = width - tabs.cell_len - mode.cell_len
    if len(who) + 3 > room:
        who = pulse.role if len(pulse.role) + 3 <= room else ""
    return tabs + fit(words.styled(f"{who}  ", DIM), room, right=True) + mode


def concern_line(concerns: Sequence[Concern], width: int) -> Text:
    first = concerns[0]
    keys = [("w", "why")]
    if first.pane:
        keys.append((str(list(PANES).index(first.pane) + 1), PANES[first.pane]))
    more = words.styled(f"+{len(concerns) - 1} more  " if concerns[1:] else "", DIM)
    what = Text(" ") + words.signed(f"{first.subject}: {first.text}", first.colour)
    return apart(what, more + _keys(keys) + " ", width)


def outage_line(outage: str, pulse: Pulse | None, width: int) -> Text:
    since = f"Stale since {pulse.at:%H:%M:%S}. " if pulse else ""
    what = Text(" ") + words.signed(since + outage, BAD)
    return apart(what, words.styled("retrying ", DIM), width)


def key_line(keys: Sequence[tuple[str, str]], last: Sequence[tuple[str, str]], width: int) -> Text:
    """`last` are always shown, and of `keys` as many as fit."""
    right, fitting = _keys(last) + " ", list(keys)
    while fitting and _keys(fitting).cell_len + right.cell_len + 3 > width:
        fitting.pop()
    return apart(Text(" ") + _keys(fitting), right, width)


def _keys(keys: Sequence[tuple[str, str]]) -> Text:
    parts = [Text.assemble((key, f"bold {ACCENT}"), f" {label}") for key, label in keys]
    for part, (key, _) in zip(parts, keys, strict=True):
        part.stylize(_clicking(key))
    return Text("  ").join(parts)


def _badge(word: str, colour: str) -> Text:
    return words.styled(f" {words.signed(word, colour).plain} ", f"bold reverse {colour}")


def _clicking(key: str) -> Style:
    return Style.from_meta({"key": key})
