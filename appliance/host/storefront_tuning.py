"""The `[storefront]` section of the settings: the tenants' page, browsers and marketplaces."""

import re
from datetime import date
from decimal import Decimal
from typing import Annotated

from msgspec import Meta, Struct

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9_.-]+)(:[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"https://.*:443|http://.*:80")
_LEAST_RATE, _MOST_RATE = Decimal("1e-9"), Decimal("1e9")


class StorefrontSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # The page at `/`, and with it the list of models that needs no key.
    page: bool = True
    name: Annotated[str, Meta(min_length=1, max_length=60)] = "Tokenbooth"
    # Where to get a key or credit: a sentence, an address or a URL.
    contact: Annotated[str, Meta(max_length=300)] | None = None
    # The sites whose scripts may call the API. "*" is any.
    cors_origins: tuple[str, ...] = ()
    # Dollars for one unit of the box's currency, by the UTC day from which each rate holds.
    usd_rates: dict[str, Decimal] = {}
    # Told to OpenRouter.
    country_code: Annotated[str, Meta(pattern="^[A-Z]{2}$")] | None = None
    zero_data_retention: bool = False

    def __post_init__(self) -> None:
        for origin in self.cors_origins:
            if origin != "*" and (not _ORIGIN.fullmatch(origin) or _DEFAULT_PORT.fullmatch(origin)):
                raise ValueError(
                    f'cors_origins holds {origin!r}, and takes "*" or origins as a browser sends '
                    'them, like "https://app.example.com": in lower case, with no path, closing '
                    "slash or default port"
                )
        for day, rate in self.usd_rates.items():
            if not _is_day(day):
                raise ValueError(f"usd_rates holds {day!r}, and takes days, like 2031-01-31 = 1.08")
            if not (rate.is_finite() and _LEAST_RATE <= rate <= _MOST_RATE):
                raise ValueError(f"usd_rates needs a rate above 0 for {day}, like 1.08")


def _is_day(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
