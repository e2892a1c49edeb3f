"""The models that a caller can use, each with its price. Every catalog is drawn from these."""

from decimal import Decimal

from msgspec import Raw, Struct

from appliance import clock
from appliance.billing.money import NANO
from appliance.billing.price import Price
from appliance.gateway.access import Holder
from appliance.gateway.account_shapes import Body, amounts
from appliance.gateway.catalog import Catalog
from appliance.gateway.resolving import Target, names_for, resolve
from appliance.gateway.storefront.dollars import Dollars, plain
from appliance.host.settings import Settings

_NO_TENANT = 0


class Listing(Struct, frozen=True, kw_only=True):
    name: str
    target: Target
    disabled: bool
    price: Price | None
    # Within the caller's own limit.
    context_length: int
    owner: str = "tokenbooth"

    @property
    def embeds(self) -> bool:
        return self.target.version.manifest.task == "embedding"

    @property
    def max_output_tokens(self) -> int:
        cap = self.target.version.manifest.max_output_tokens
        return 0 if self.embeds else min(cap or self.context_length, self.context_length)

    @property
    def created(self) -> int:
        return (self.target.adapter or self.target.version).created_at // clock.SECOND


def listings_for(catalog: Catalog, holder: Holder) -> list[Listing]:
    return [listing_of(catalog, holder, name) for name in names_for(catalog.offer, holder)]


def listing_of(catalog: Catalog, holder: Holder, name: str) -> Listing:
    offer, tenant = catalog.offer, holder.tenant
    resolved = resolve(offer, holder, name)
    target = min(resolved.targets, key=lambda each: each.arm == "challenger")
    limits = (catalog.tenant_limits[tenant.id].max_context, holder.key.max_context)
    return Listing(
        name=name,
        target=target,
        disabled=resolved.model.disabled,
        price=offer.prices.in_force(target.version.name, tenant.tier, tenant.id, clock.now()),
        context_length=min(filter(None, (target.context_length, *limits))),
        owner=tenant.name if target.adapter else "tokenbooth",
    )


def public_listings(catalog: Catalog) -> list[Listing]:
    """Only what is for everyone, at its list price."""
    offer, found = catalog.offer, []
    for name, model in sorted(offer.models.items()):
        shared = offer.pools_of(name, _NO_TENANT, "shared")
        pools = [pool for pool in shared if pool.model_id == model.model_id]
        if pools and model.tiers is None and model.tenant_ids is None:
            target = Target(offer.versions[model.model_id], pools, "champion")
            found.append(
                Listing(
                    name=name,
                    target=target,
                    disabled=model.disabled,
                    price=offer.prices.in_force(name, None, None, clock.now()),
                    context_length=target.context_length,
                )
            )
    return found


def card(listing: Listing, settings: Settings) -> Body:
    """OpenAI's entry, what Hugging Face reads beside it, and our own fields."""
    version, price = listing.target.version, listing.price
    manifest = version.manifest
    body: Body = {
        "id": listing.name,
        "object": "model",
        "created": listing.created,
        "owned_by": listing.owner,
        # The model behind an alias or an adapter.
        "parent": version.name if version.name != listing.name else None,
        "version": version.version,
        "task": manifest.task,
        "context_length": listing.context_length,
        "max_output_tokens": listing.max_output_tokens,
        "capabilities": [*manifest.capabilities, *["images"] * bool(manifest.profile.images)],
        "disabled": listing.disabled,
        "sunset": None if version.sunset_at is None else clock.to_datetime(version.sunset_at),
        "simulated": manifest.engine == "simulator",
        "price": None,
    }
    if price is None:
        return body
    rates = amounts(input=price.input_nano, cached=price.cached_nano, output=price.output_nano)
    body["price"] = {"currency": settings.billing.currency, **rates}
    # Hugging Face takes `pricing` for dollars, so it is left out where they are unknown.
    if rate := Dollars(settings).rate(clock.now()):
        sides = {"input": price.input_nano, "output": price.output_nano}
        body["pricing"] = {side: Raw(plain(Decimal(n) * rate / NANO)) for side, n in sides.items()}
    return body
