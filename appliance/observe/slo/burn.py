"""Burn rates, the error budget, and the multi-window rules. Pure."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from appliance.clock import DAY, HOUR, MINUTE, SECOND, Micros
from appliance.observe.alert_tuning import AlertSettings
from appliance.observe.alerts.views import Urgency
from appliance.observe.slo.tally import Events
from appliance.observe.slo.views import Burn

WINDOWS: dict[str, Micros] = {
    "5m": 5 * MINUTE,
    "30m": 30 * MINUTE,
    "1h": HOUR,
    "2h": 2 * HOUR,
    "6h": 6 * HOUR,
    "1d": DAY,
    "3d": 3 * DAY,
}
_SHORTEST = 5 * SECOND


class Rule(NamedTuple):
    """The long window shows that it matters, and the short one that it is still going on."""

    urgency: Urgency
    rate: float
    long: str
    short: str


RULES = (
    Rule("page", 14.4, "1h", "5m"),
    Rule("page", 6, "6h", "30m"),
    Rule("ticket", 3, "1d", "2h"),
    Rule("ticket", 1, "3d", "6h"),
)


def scaled(span: Micros, speed_up: float, least: Micros = _SHORTEST) -> Micros:
    return max(round(span / speed_up), min(span, least))


def burn_rate(events: Events, target: float) -> float | None:
    # Rounded, so that a burn exactly at a rule's rate is not over it by a float's last bit.
    return round(events.bad / events.total / (1 - target), 9) if events.total else None


def budget_left(events: Events, target: float) -> float | None:
    spent = burn_rate(events, target)
    return None if spent is None else round(1 - spent, 9)


def broken_rules(burns: Iterable[Burn], guard: AlertSettings) -> list[Rule]:
    """The most urgent first."""
    by_window = {burn.window: burn for burn in burns}
    return [rule for rule in RULES if _is_broken(rule, by_window, guard)]


def _is_broken(rule: Rule, burns: Mapping[str, Burn], guard: AlertSettings) -> bool:
    long, short = burns[rule.long], burns[rule.short]
    if long.total < guard.fewest_requests or long.bad < guard.fewest_bad:
        return False
    return (long.rate or 0) > rule.rate and (short.rate or 0) > rule.rate
