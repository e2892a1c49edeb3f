"""`box.tenants` and `box.models`. Amounts are in currency units."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from appliance.analytics.periods import Moment, to_utc
from appliance.billing.credit import Adjustment, Refund, TopUp
from appliance.billing.credit_entries import CreditEntry, Funding, Receipt
from appliance.billing.price_book import PriceVersion
from appliance.billing.price_changes import Approval, NewPrice
from appliance.billing.statements import Statement
from appliance.client import books, credit, keys, models, prices, tenants
from appliance.client.connection import Connection
from appliance.library.arguments import Amount, order
from appliance.library.display import Collection, Listing
from appliance.registry import orders
from appliance.registry.offers import Alias, Audience
from appliance.registry.views import ModelView, VersionView
from appliance.tenants.keys import IssuedKey, Key, KeyTerms
from appliance.tenants.overview import TenantOverview
from appliance.tenants.reservations import Reservation
from appliance.tenants.standing import Resume, Stop
from appliance.tenants.tenants import NewTenant, Tenant, TermsChange, Tier


class Tenants(Collection[Tenant]):
    def __init__(self, connection: Connection) -> None:
        self._box = connection

    def list(self) -> Listing[Tenant]:
        shown = ("name", "state", "tier", "balance_nano", "arrears_nano", "currency", "created_at")
        return Listing(tenants.list_tenants(self._box), shown)

    def __getitem__(self, name: str) -> TenantOverview:
        return tenants.show_tenant(self._box, name)

    def __contains__(self, name: str) -> bool:
        return any(tenant.name.lower() == name.lower() for tenant in self)

    def add(self, name: str, *, tier: Tier = "shared", **terms: Any) -> TenantOverview:
        """`terms` are those of `tokenbooth tenant add`: `rpm=600`, `budget="100"`."""
        return tenants.add_tenant(self._box, order(NewTenant, name=name, tier=tier, **terms))

    def set(self, name: str, **terms: Any) -> TenantOverview:
        """A term that is left out stays, and None unsets one."""
        return tenants.change_tenant(self._box, name, order(TermsChange, **terms))

    def suspend(self, name: str, *, cut_streams: bool = False) -> TenantOverview:
        return tenants.suspend_tenant(self._box, name, Stop(cut_streams=cut_streams))

    def resume(self, name: str, *, reopen: bool = False) -> TenantOverview:
        return tenants.resume_tenant(self._box, name, Resume(reopen=reopen))

    def close(self, name: str, *, cut_streams: bool = False) -> TenantOverview:
        return tenants.close_tenant(self._box, name, Stop(cut_streams=cut_streams))

    def reserve(self, name: str, pool: str, slots: int) -> TenantOverview:
        return tenants.reserve(self._box, name, order(Reservation, pool=pool, slots=slots))

    def top_up(
        self,
        name: str,
        amount: Amount,
        *,
        funding: Funding = "paid",
        reference: str | None = None,
        reason: str | None = None,
    ) -> Receipt:
        """With a `reference`, a cell that is run twice books once."""
        entry = order(TopUp, amount=amount, funding=funding, reference=reference, reason=reason)
        return credit.top_up(self._box, name, entry)

    def adjust(self, name: str, amount: Amount, reason: str, **entry: Any) -> Receipt:
        adjustment = order(Adjustment, amount=amount, reason=reason, **entry)
        return credit.adjust(self._box, name, adjustment)

    def refund(self, request_id: str, amount: Amount | None = None, **entry: Any) -> Receipt:
        """Without `amount`, all that is left of the charge."""
        refund = order(Refund, request_id=request_id, amount=amount, **entry)
        return credit.refund(self._box, refund)

    def credits(self, name: str, limit: int = 100) -> Listing[CreditEntry]:
        shown = ("at", "kind", "amount_nano", "funding", "reference", "reason", "operator")
        return Listing(credit.list_entries(self._box, name, limit), shown)

    def statement(self, name: str, month: str | None = None) -> Statement:
        return books.show_statement(self._box, name, month)

    def keys(self, name: str | None = None) -> Listing[Key]:
        shown = ("id", "tenant", "name", "scopes", "created_at", "expires_at", "revoked_at")
        return Listing(keys.list_keys(self._box, name), shown)

    def add_key(self, tenant: str, **terms: Any) -> IssuedKey:
        """The secret is the result's `key`, which a notebook does not show unasked."""
        return keys.add_key(self._box, tenant, order(KeyTerms, **terms))

    def revoke_key(self, key_id: str) -> Key:
        return keys.revoke_key(self._box, key_id)


class Models(Collection[ModelView]):
    def __init__(self, connection: Connection) -> None:
        self._box = connection

    def list(self) -> Listing[ModelView]:
        shown = ("name", "champion", "disabled", "aliases", "priced")
        return Listing(models.list_models(self._box), shown)

    def __getitem__(self, name: str) -> ModelView:
        return models.show_model(self._box, name)

    def __contains__(self, name: str) -> bool:
        return any(model.name == name for model in self)

    def disable(self, name: str) -> ModelView:
        return models.admit(self._box, orders.Admission(model=name, disabled=True))

    def enable(self, name: str) -> ModelView:
        return models.admit(self._box, orders.Admission(model=name, disabled=False))

    def limit(
        self, name: str, *, tiers: Sequence[Tier] = (), tenants: Sequence[str] = ()
    ) -> ModelView:
        """With neither, everybody may use it."""
        audience = order(Audience, tiers=tiers, tenants=tenants)
        return models.limit(self._box, orders.Limit(model=name, to=audience))

    def alias(self, alias: str, name: str) -> ModelView:
        return models.alias(self._box, Alias(alias=alias, model=name))

    def unalias(self, alias: str) -> ModelView:
        return models.unalias(self._box, orders.AliasRemoval(alias))

    def deprecate(self, name: str, sunset: Moment | None) -> VersionView:
        """A `sunset` of None takes it back."""
        return models.deprecate(self._box, orders.Deprecation(model=name, sunset_at=_at(sunset)))

    def retire(self, name: str, *, force: bool = False) -> VersionView:
        return models.retire(self._box, orders.Retirement(model=name, force=force))

    def prices(self, name: str | None = None, *, history: bool = False) -> Listing[PriceVersion]:
        rates = ("input_nano", "cached_nano", "output_nano")
        shown = ("id", "model", "tier", "tenant", *rates, "effective_at", "state")
        return Listing(prices.list_prices(self._box, name, history=history), shown)

    def set_price(self, name: str, *, since: Moment | None = None, **terms: Any) -> PriceVersion:
        """`input`, `cached` and `output` are for a million tokens; `tier` or `tenant` narrows it.

        A large change comes back pending, for another operator's `approve_price`.
        """
        price = order(NewPrice, model=name, effective_at=_at(since), **terms)
        return prices.set_price(self._box, price)

    def approve_price(self, price_id: int, **approval: Any) -> PriceVersion:
        return prices.approve_price(self._box, price_id, order(Approval, **approval))


def _at(moment: Moment | None) -> datetime | None:
    return None if moment is None else to_utc(moment).replace(tzinfo=UTC)
