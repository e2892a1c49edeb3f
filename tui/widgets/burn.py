"""How burn rates and error budgets are written."""

from rich.text import Text

from appliance.client.shapes import Slo
from tui import words
from tui.colours import BAD, DIM, GOOD, WARN
from tui.drawing import bar

SLIS = {"availability": "availability", "first_token": "first token", "per_token": "per token"}
_STATES = {"page": BAD, "ticket": WARN, "ok": GOOD, "unknown": DIM}
# The slowest burn that pages.
_PAGING_RATE = 6


def state(slo: Slo) -> Text:
    return words.signed(slo.state, _STATES[slo.state])


def urgency(slo: Slo) -> tuple[int, float]:
    return list(_STATES).index(slo.state), -(rate(slo, "1h") or 0)


def rate(slo: Slo, window: str) -> float | None:
    return next((burn.rate for burn in slo.burns if burn.window == window), None)


def rate_colour(value: float) -> str:
    return GOOD if value < 1 else WARN if value < _PAGING_RATE else BAD


def rate_words(value: float) -> str:
    return f"{value:.1f}×" if value < 9.95 else f"{value:.0f}×"


def rate_text(value: float | None) -> Text:
    if value is None:
        return words.styled(words.NOTHING, DIM)
    return words.styled(rate_words(value), rate_colour(value) if value >= 1 else "")


def budget_colour(left: float) -> str:
    return GOOD if left > 0.25 else WARN if left > 0 else BAD


def budget_text(slo: Slo) -> Text:
    if (left := slo.budget_left) is None:
        return words.styled(words.UNKNOWN, DIM)
    return words.styled("spent" if left < 0 else words.share(left), budget_colour(left))


def budget_bar(slo: Slo, width: int) -> Text:
    left = slo.budget_left
    return Text() if left is None else bar(max(0, left), width, budget_colour(left))
