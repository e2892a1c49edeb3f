"""What tokens cost, and which price is in force."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from appliance.clock import Micros
from appliance.store.database import Store

MILLION = 10**6


class Rates(Struct, frozen=True):
    """Nano-units a million tokens."""

    input_nano: int
    cached_nano: int
    output_nano: int

    def cost(self, prompt: int, cached: int, output: int) -> int:
        """Rounded once, half up. `prompt` includes `cached`."""
        exact = (
            (prompt - cached) * self.input_nano
            + cached * self.cached_nano
            + output * self.output_nano
        )
        return (exact + MILLION // 2) // MILLION


class Price(Rates, frozen=True, kw_only=True):
    id: int
    model: str
    tier: str | None
    tenant_id: int | None
    effective_at: Micros


class PriceList:
    def __init__(self, approved: Iterable[Price]) -> None:
        self._newest_first: dict[tuple[str, str | None, int | None], list[Price]] = defaultdict(
            list
        )
        for price in sorted(approved, key=lambda p: (p.effective_at, p.id), reverse=True):
            self._newest_first[price.model, price.tier, price.tenant_id].append(price)

    def in_force(
        self, model: str, tier: str | None, tenant_id: int | None, at: Micros
    ) -> Price | None:
        """The tenant's own price, else its tier's, else the list price."""
        for audience in ((model, None, tenant_id or -1), (model, tier, None), (model, None, None)):
            for price in self._newest_first.get(audience, ()):
                if price.effective_at <= at:
                    return price
        return None


def approved_prices(store: Store) -> list[Price]:
    """A model's first list price, unless it was set for later, has no beginning. Otherwise a clock
    that is set back would leave the model without a price, and refuse every request."""
    return store.rows(
        Price,
        """SELECT id, model, tier, tenant_id, input_nano, cached_nano, output_nano,
               iif(tier IS NULL AND tenant_id IS NULL AND effective_at <= created_at
                   AND row_number() OVER in_turn = 1, 0, effective_at) AS effective_at
           FROM prices WHERE state = 'approved'
           WINDOW in_turn AS (PARTITION BY model, tier, tenant_id ORDER BY effective_at, id)""",
    )
