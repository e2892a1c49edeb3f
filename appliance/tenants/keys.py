"""Tenants' API keys. A key is seen once; the store has only its SHA-256."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, convert, structs

from appliance.clock import from_datetime, to_datetime
from appliance.errors import Conflict, Invalid, NotFound, did_you_mean
from appliance.store.database import Params, Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import (
    LIMIT_NAMES,
    check_allowance,
    check_limits,
    check_text,
    refuse_secret,
)
from appliance.tenants.dated_rows import dated_rows
from appliance.tenants.tenants import Tenant, get_tenant, given_fields, refuse_closed

Scope = Literal["inference", "manage"]
KeyState = Literal["active", "revoked", "expired"]

_LATEST_EXPIRY = datetime(9999, 1, 1, tzinfo=UTC)
_MOST_MODELS = 100
_MODEL_NAMES = """
    SELECT name FROM models UNION SELECT alias FROM aliases
    UNION SELECT a.name FROM adapters a JOIN tenants t ON t.id = tenant_id
    WHERE t.name = ? AND removed_at IS NULL"""


class KeyTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The tenant's own limits and budget always apply as well."""

    name: str | None = None
    scopes: tuple[Scope, ...] = ("inference",)
    # The only models, aliases and adapters that exist for it. None: all of its tenant's.
    models: tuple[str, ...] | None = None
    expires_at: datetime | None = None
    rpm: int | None = None
    tpm: int | None = None
    burst: int | None = None
    streams: int | None = None
    max_context: int | None = None
    max_n: int | None = None
    spend_limit_nano: int | None = None
    # Whether the spend limit is for each UTC month, or for the key's life.
    spend_limit_monthly: bool = False


class KeyChange(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is left out stays as it is, and None unsets."""

    name: str | UnsetType | None = UNSET
    scopes: tuple[Scope, ...] | UnsetType = UNSET
    models: tuple[str, ...] | UnsetType | None = UNSET
    expires_at: datetime | UnsetType | None = UNSET
    rpm: int | UnsetType | None = UNSET
    tpm: int | UnsetType | None = UNSET
    burst: int | UnsetType | None = UNSET
    streams: int | UnsetType | None = UNSET
    max_context: int | UnsetType | None = UNSET
    max_n: int | UnsetType | None = UNSET
    spend_limit_nano: int | UnsetType | None = UNSET
    spend_limit_monthly: bool | UnsetType = UNSET


class Key(KeyTerms, frozen=True, kw_only=True, forbid_unknown_fields=False):
    id: str
    tenant: str
    trust_group: str
    created_at: datetime
    revoked_at: datetime | None
    # The key that made it; None when an operator did.
    made_by: str | None

    def state_at(self, now: datetime) -> KeyState:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= now else "active"


class IssuedKey(Key, frozen=True, kw_only=True):
    key: str


class Replacement(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # The new key joins the old one's trust group. Not for a key that may have been stolen.
    keep_cache: bool = False
    # Until when the old key works too. None: it is revoked at once.
    overlap_until: datetime | None = None


class LeakedKey(Struct, frozen=True, forbid_unknown_fields=True):
    key: str


def list_keys(store: Store, tenant: str | None = None) -> list[Key]:
    """Oldest first, with those that are revoked or expired."""
    if tenant is None:
        return select_keys(store, "TRUE", [])
    return select_keys(store, "tenant_id = ?", [get_tenant(store, tenant).id])


def get_key(store: Store, key_id: str) -> Key:
    refuse_secret("key's id", key_id)
    found = select_keys(store, "keys.id = ?", [key_id])
    if not found:
        raise NotFound(f"There is no key '{key_id}'. See `tokenbooth key list`.")
    return found[0]


def add_key(
    store: Store,
    act: Act,
    tenant_name: str,
    terms: KeyTerms,
    made_by: str | None = None,
    *,
    replacing: Key | None = None,
    keep_cache: bool = False,
) -> IssuedKey:
    """Each key gets a trust group of its own, so no other key hits its cached prefixes."""
    _check_terms(terms)
    _check_expiry(terms.expires_at, act)
    secret = f"sk-tb-{secrets.token_hex(32)}"
    key_id, trust_group = f"key-{secrets.token_hex(8)}", f"tg-{secrets.token_hex(16)}"
    with store.write():
        tenant = get_tenant(store, tenant_name)
        refuse_closed(tenant)
        # A tenant is not told which names exist, since some may be hidden from it.
        if made_by is None and replacing is None:
            _check_models_exist(store, tenant.name, terms.models or ())
        if replacing and keep_cache:
            trust_group = replacing.trust_group
        else:
            store.insert("trust_groups", id=trust_group, tenant_id=tenant.id)
        store.insert(
            "keys",
            id=key_id,
            tenant_id=tenant.id,
            trust_group=trust_group,
            sha256=_digest(secret),
            created_at=act.at,
            made_by=made_by,
            **_columns(terms),
        )
        key = _audited(store, act, "key.add", key_id, None)
        return IssuedKey(**structs.asdict(key), key=secret)


def replace_key(store: Store, act: Act, key_id: str, order: Replacement) -> IssuedKey:
    """A new key on the old one's terms. The keys that the old one made end with it."""
    with store.write():
        old = get_key(store, key_id)
        if old.state_at(to_datetime(act.at)) != "active":
            raise Conflict(f"Key {key_id} has ended. Make a new one with `tokenbooth key add`.")
        new = add_key(
            store, act, old.tenant, old, old.made_by, replacing=old, keep_cache=order.keep_cache
        )
        if order.overlap_until is None:
            revoke_key(store, act, key_id)
        else:
            end = min(order.overlap_until, old.expires_at or _LATEST_EXPIRY, key=from_datetime)
            change_key(store, act, key_id, KeyChange(expires_at=end))
        return new


def change_key(store: Store, act: Act, key_id: str, change: KeyChange) -> Key:
    given = given_fields(change)
    if given.get("spend_limit_nano", UNSET) is None:
        given.setdefault("spend_limit_monthly", False)
    _check_expiry(given.get("expires_at"), act)
    with store.write():
        before = get_key(store, key_id)
        if before.revoked_at:
            raise Conflict(f"Key {key_id} is revoked. Make a new one with `tokenbooth key add`.")
        after = structs.replace(before, **given)
        _check_terms(after)
        _check_models_exist(
            store, before.tenant, {*(after.models or ())} - {*(before.models or ())}
        )
        store.update("keys", key_id, **_columns(after))
        _narrow_made_keys(store, act, get_key(store, key_id))
        return _audited(store, act, "key.set", key_id, before)


def revoke_key(store: Store, act: Act, key_id: str) -> Key:
    """The keys that it made go with it. Revoking it again changes nothing."""
    with store.write():
        before = get_key(store, key_id)
        if before.revoked_at is None:
            store.update("keys", key_id, revoked_at=act.at)
            for made in _live_made_keys(store, act, key_id):
                revoke_key(store, act, made.id)
        return _audited(store, act, "key.revoke", key_id, before)


def revoke_all_keys(store: Store, act: Act, tenant: Tenant) -> None:
    sql = "UPDATE keys SET revoked_at = ? WHERE tenant_id = ? AND revoked_at IS NULL RETURNING id"
    with store.write():
        revoked = sorted(key_id for (key_id,) in store.execute(sql, [act.at, tenant.id]))
        audit.record(store, act, "key.revoke", tenant.subject, {"keys": revoked}, {"keys": []})


def revoke_leaked_key(store: Store, act: Act, leaked: LeakedKey) -> Key:
    """For a key that was found somewhere, without its id."""
    with store.write():
        key_id = store.value("SELECT id FROM keys WHERE sha256 = ?", [_digest(leaked.key)])
        if key_id is None:
            raise NotFound("That is not a key of this box. Check that all of it was given.")
        return revoke_key(store, act, key_id)


def _live_made_keys(store: Store, act: Act, maker_id: str) -> list[Key]:
    live = "made_by = ? AND revoked_at IS NULL AND coalesce(expires_at > ?, TRUE)"
    return select_keys(store, live, [maker_id, act.at])


def _narrow_made_keys(store: Store, act: Act, maker: Key) -> None:
    """No key is left with more than its maker."""
    for made in _live_made_keys(store, act, maker.id):
        least = {
            name: min(bounds)
            for name in (*LIMIT_NAMES, "expires_at", "spend_limit_nano")
            if (bounds := [b for b in (getattr(made, name), getattr(maker, name)) if b is not None])
        }
        limited = [key for key in (made, maker) if key.spend_limit_nano is not None]
        monthly = bool(limited) and all(key.spend_limit_monthly for key in limited)
        models = made.models if made.models is not None else maker.models
        if models is not None and maker.models is not None:
            models = tuple(name for name in models if name in maker.models)
        narrowed = structs.replace(made, **least, spend_limit_monthly=monthly, models=models)
        if narrowed != made:
            store.update("keys", made.id, **_columns(narrowed))
            _audited(store, act, "key.set", made.id, made)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _audited(store: Store, act: Act, action: str, key_id: str, before: Key | None) -> Key:
    after = get_key(store, key_id)
    audit.record(store, act, action, f"tenant {after.tenant}", before, after)
    return after


def _check_terms(terms: KeyTerms) -> None:
    check_text("key's name", terms.name, 100)
    check_limits(terms)
    check_allowance("spend limit", terms.spend_limit_nano)
    if len(terms.models or ()) > _MOST_MODELS:
        raise Invalid(f"A key can name at most {_MOST_MODELS} models.")
    for name in terms.models or ():
        check_text("model's name", name, 200)
    if not terms.scopes:
        raise Invalid("A key needs a scope: inference, manage, or both.")
    if terms.spend_limit_monthly and terms.spend_limit_nano is None:
        raise Invalid("Only a spend limit can be monthly. Give the limit too.")


def _check_models_exist(store: Store, tenant: str, names: Iterable[str]) -> None:
    known = [name for (name,) in store.execute(_MODEL_NAMES, [tenant])]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or " See `tokenbooth model list`."
            raise NotFound(f"There is no model, alias or adapter '{name}'.{hint}")


def _check_expiry(expires_at: datetime | None, act: Act) -> None:
    if expires_at and not act.at < from_datetime(expires_at) < from_datetime(_LATEST_EXPIRY):
        raise Invalid("A key's expiry must be in the future, and before the year 9999.")


def _columns(terms: KeyTerms) -> dict[str, Any]:
    return {name: getattr(terms, name) for name in KeyTerms.__struct_fields__} | {
        "scopes": " ".join(sorted(set(terms.scopes))),
        "models": None if terms.models is None else json.dumps(sorted(set(terms.models))),
        "expires_at": terms.expires_at and from_datetime(terms.expires_at),
    }


def select_keys(store: Store, where: str, params: Params) -> list[Key]:
    sql = f"""SELECT keys.*, tenants.name AS tenant FROM keys JOIN tenants ON tenants.id = tenant_id
              WHERE {where} ORDER BY keys.rowid"""
    rows = dated_rows(store, dict[str, Any], sql, params)
    for row in rows:
        row |= {"scopes": row["scopes"].split(), "models": json.loads(row["models"] or "null")}
    return convert(rows, list[Key], strict=False)
