"""The rates of a batch's lines, which are those of a price less a whole percentage.

Totals are kept by price id, so a discounted price needs an id of its own. It is made of the two
numbers, `-(1000 * price + percent)`. The desk therefore needs no new row to charge it, and a closed
month stays the same when the discount changes.
"""

from msgspec import structs

from appliance.billing.price import Price

_PERCENTS = 1000
_RATES = ("input_nano", "cached_nano", "output_nano")


def discounted(price: Price, percent: int) -> Price:
    """Rounded down, in the tenant's favour."""
    rates = {name: getattr(price, name) * (100 - percent) // 100 for name in _RATES}
    return structs.replace(price, id=-(_PERCENTS * price.id + percent), **rates)


def split_price_id(charged_id: int) -> tuple[int, int | None]:
    """The row of `prices`, and the discount. That is None for a live request."""
    return (charged_id, None) if charged_id >= 0 else divmod(-charged_id, _PERCENTS)


def price_id_sql(column: str) -> str:
    return f"iif({column} < 0, -{column} / {_PERCENTS}, {column})"


def percent_sql(column: str) -> str:
    return f"iif({column} < 0, -{column} % {_PERCENTS}, NULL)"


def rate_sql(rate: str, column: str) -> str:
    """What `rate` comes to under the price id in `column`. In two parts, to stay in 64 bits."""
    kept = f"(100 - coalesce({percent_sql(column)}, 0))"
    return f"({rate} / 100 * {kept} + {rate} % 100 * {kept} / 100)"
