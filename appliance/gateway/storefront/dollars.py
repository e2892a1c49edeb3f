"""Marketplaces speak only dollars, whatever the box's currency is."""

from bisect import bisect_right
from decimal import Decimal

from appliance import clock
from appliance.host.settings import Settings
from appliance.protocol.errors import api_error


class Dollars:
    """Rates are dated, so that a new one never changes what an earlier request cost."""

    def __init__(self, settings: Settings) -> None:
        self._currency = settings.billing.currency
        rates = {"": Decimal(1)} if self._currency == "USD" else settings.storefront.usd_rates
        self._days = sorted(rates)
        self._rates = [rates[day] for day in self._days]

    def rate(self, at: clock.Micros) -> Decimal | None:
        place = bisect_right(self._days, clock.to_datetime(at).date().isoformat())
        return self._rates[place - 1] if place else None

    def required_rate(self, at: clock.Micros) -> Decimal:
        if (rate := self.rate(at)) is None:
            message = (
                f"This provider bills in {self._currency}, and has no rate for US dollars. "
                "It must set usd_rates under [storefront]."
            )
            raise api_error("unsupported_feature", message)
        return rate


def plain(number: Decimal) -> str:
    """With no exponent and no idle zeros."""
    return format(number.normalize(), "f")
