"""Figures and names as the screen writes them. What is not known is `?`, never 0."""

from datetime import datetime

from rich.text import Text

from tui.colours import BAD, DIM, GOOD, WARN

UNKNOWN = "?"
# There is nothing to measure, as a hit rate without a request.
NOTHING = "-"
LOADING = "Loading…"

_NANO = 10**9
_SIGNS = {GOOD: "●", WARN: "▲", BAD: "✗", DIM: "○"}


def plain(text: str) -> str:
    """Names that users typed stay text: a control character never reaches the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def styled(text: str, style: str = "") -> Text:
    return Text.assemble((plain(text), style))


def signed(word: str, colour: str) -> Text:
    """A state, with the sign that tells its kind without colour."""
    return styled(f"{_SIGNS[colour]} {word}", colour)


def known(value: object, form: str = "{}", otherwise: str = UNKNOWN) -> str:
    return otherwise if value is None else form.format(value)


def count(value: float | None) -> str:
    """In five characters or fewer."""
    if value is None:
        return UNKNOWN
    for unit, size in (("G", 1e9), ("M", 1e6)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{unit}"
    if value >= 9999.5:
        return f"{value / 1e3:.3g}k"
    return f"{value:.1f}" if 0 < value < 1 else f"{value:,.0f}"


def share(value: float | None, otherwise: str = UNKNOWN) -> str:
    return known(value, "{:.0%}", otherwise)


def money(nano: int) -> str:
    """To the cent, and small amounts more finely: something is never shown as 0."""
    if 0 < abs(nano) < _NANO // 10:
        return f"{nano / _NANO:.4f}" if abs(nano) >= _NANO // 10_000 else "<0.0001"
    return f"{nano / _NANO:,.2f}"


def latency(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def span(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def age(then: datetime, now: datetime) -> str:
    return span((now - then).total_seconds())


def moment(at: datetime, now: datetime) -> str:
    return f"{at:%H:%M:%S}" if at.date() == now.date() else f"{at:%b %d}".ljust(8)
