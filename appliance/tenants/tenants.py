"""Tenants and their terms."""

import unicodedata
from datetime import datetime
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, structs

from appliance.billing.money import format_amount
from appliance.errors import Conflict, Invalid, NotFound
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_allowance, check_limits, check_text, refuse_secret
from appliance.tenants.dated_rows import dated_row, dated_rows

Tier = Literal["shared", "reserved", "dedicated"]
CacheSplit = Literal["none", "user", "request"]
State = Literal["active", "suspended", "closed"]

_LIGHTEST, _HEAVIEST = 0.001, 1000


class Terms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What an operator decides. A limit of None is the tier's default; a budget of None is none."""

    tier: Tier = "shared"
    weight: float = 1.0
    rpm: int | None = None
    tpm: int | None = None
    burst: int | None = None
    streams: int | None = None
    max_context: int | None = None
    max_n: int | None = None
    budget_nano: int | None = None
    credit_line_nano: int = 0
    always_usage: bool = False
    share_cache: bool = False
    padded: bool = False
    early_429: bool = False
    lenient: bool = False
    embed_token_ids: bool = False
    split_cache: CacheSplit = "none"
    remember_responses: bool = True
    contact: str | None = None
    external_id: str | None = None


class NewTenant(Terms, frozen=True, kw_only=True):
    name: str


class TermsChange(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is left out stays as it is, and None unsets."""

    tier: Tier | UnsetType = UNSET
    weight: float | UnsetType = UNSET
    rpm: int | UnsetType | None = UNSET
    tpm: int | UnsetType | None = UNSET
    burst: int | UnsetType | None = UNSET
    streams: int | UnsetType | None = UNSET
    max_context: int | UnsetType | None = UNSET
    max_n: int | UnsetType | None = UNSET
    budget_nano: int | UnsetType | None = UNSET
    credit_line_nano: int | UnsetType = UNSET
    always_usage: bool | UnsetType = UNSET
    share_cache: bool | UnsetType = UNSET
    padded: bool | UnsetType = UNSET
    early_429: bool | UnsetType = UNSET
    lenient: bool | UnsetType = UNSET
    embed_token_ids: bool | UnsetType = UNSET
    remember_responses: bool | UnsetType = UNSET
    split_cache: CacheSplit | UnsetType = UNSET
    contact: str | UnsetType | None = UNSET
    external_id: str | UnsetType | None = UNSET


class Tenant(Terms, frozen=True, kw_only=True, forbid_unknown_fields=False):
    id: int
    name: str
    state: State
    created_at: datetime
    streams_cut_at: datetime | None
    currency: str
    balance_nano: int
    held_nano: int
    arrears_nano: int

    @property
    def subject(self) -> str:
        """How the audit log names it."""
        return f"tenant {self.name}"


_SELECT = """
    SELECT tenants.*, balance_nano, held_nano, arrears_nano, (SELECT currency FROM box) AS currency
    FROM tenants JOIN accounts ON accounts.tenant_id = tenants.id
"""


def given_fields(change: Struct) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(change).items() if value is not UNSET}


def list_tenants(store: Store) -> list[Tenant]:
    return dated_rows(store, Tenant, f"{_SELECT} ORDER BY name")


def find_tenant(store: Store, name: str) -> Tenant | None:
    return dated_row(store, Tenant, f"{_SELECT} WHERE name = ?", [_composed(name)])


def get_tenant(store: Store, name: str) -> Tenant:
    tenant = find_tenant(store, name)
    if tenant is None:
        refuse_secret("tenant's name", name)
        raise NotFound(f"There is no tenant '{name}'. See `tokenbooth tenant list`.")
    return tenant


def refuse_closed(tenant: Tenant) -> None:
    if tenant.state == "closed":
        raise Conflict(
            f"Tenant '{tenant.name}' is closed. "
            "Reopen it first with `tokenbooth tenant resume --reopen`."
        )


def check_name(name: str) -> None:
    check_text("tenant's name", name, 100)
    if "/" in name or not name.strip("."):
        raise Invalid("A tenant's name is part of a URL: it cannot hold '/' or be only dots.")


def add_tenant(store: Store, act: Act, new: NewTenant) -> Tenant:
    check_name(new.name)
    check_terms(new)
    with store.write():
        if taken := find_tenant(store, new.name):
            raise Conflict(
                f"Tenant '{taken.name}' exists already. "
                "Change it with `tokenbooth tenant set`, or choose another name."
            )
        _refuse_taken_external_id(store, new.external_id, None)
        store.insert("tenants", name=_composed(new.name), created_at=act.at, **_terms(new))
        tenant = get_tenant(store, new.name)
        audit.record(store, act, "tenant.add", tenant.subject, None, _terms(tenant))
        return tenant


def change_tenant(store: Store, act: Act, name: str, change: TermsChange) -> Tenant:
    """Leaving the reserved tier gives up the tenant's reservations."""
    with store.write():
        before = get_tenant(store, name)
        after = structs.replace(before, **given_fields(change))
        check_terms(after)
        _refuse_taken_external_id(store, after.external_id, before.id)
        if after.balance_nano < -after.credit_line_nano:
            raise Conflict(
                f"Tenant '{before.name}' has used {format_amount(-after.balance_nano)} of its "
                "credit line, so the line cannot be lower than that. Top it up first; "
                "to stop it spending now, suspend it."
            )
        if before.tier == "reserved" and after.tier != "reserved":
            release_reservations(store, act, before)
        update_tenant(store, act, "tenant.set", before, **given_fields(change))
        return after


def update_tenant(store: Store, act: Act, action: str, before: Tenant, **columns: object) -> None:
    """Writes and audits those of the columns that differ."""
    differing = {name: value for name, value in columns.items() if getattr(before, name) != value}
    store.update("tenants", before.id, **differing)
    after = get_tenant(store, before.name)
    old, new = ({name: getattr(side, name) for name in differing} for side in (before, after))
    audit.record(store, act, action, before.subject, old, new)


def reserved_slots(store: Store, tenant_id: int) -> dict[str, int]:
    """By the pool's name."""
    sql = """SELECT name, slots FROM reservations JOIN pools ON pools.id = pool_id
             WHERE reservations.tenant_id = ? ORDER BY name"""
    return dict(store.execute(sql, [tenant_id]))


def release_reservations(store: Store, act: Act, tenant: Tenant) -> None:
    before = {"reservations": reserved_slots(store, tenant.id)}
    store.execute("DELETE FROM reservations WHERE tenant_id = ?", [tenant.id])
    audit.record(store, act, "tenant.reserve", tenant.subject, before, {"reservations": {}})


def _terms(terms: Terms) -> dict[str, object]:
    return {name: getattr(terms, name) for name in Terms.__struct_fields__}


def check_terms(terms: Terms) -> None:
    if not _LIGHTEST <= terms.weight <= _HEAVIEST:
        raise Invalid(f"The weight must be from {_LIGHTEST} to {_HEAVIEST}.")
    check_limits(terms)
    check_allowance("budget", terms.budget_nano)
    check_allowance("credit line", terms.credit_line_nano)
    check_text("contact", terms.contact)
    check_text("external id", terms.external_id)


def _refuse_taken_external_id(store: Store, external_id: str | None, own_id: int | None) -> None:
    sql = "SELECT name FROM tenants WHERE external_id = ? AND id IS NOT ?"
    if owner := store.value(sql, [external_id, own_id]):
        raise Conflict(f"Tenant '{owner}' has the external id '{external_id}'. Give another.")


def _composed(name: str) -> str:
    # An accent can be typed in two ways that look the same.
    return unicodedata.normalize("NFC", name)
