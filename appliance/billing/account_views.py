"""What a tenant may read of its own books. `key_id` narrows a view to one key's requests."""

from datetime import date, timedelta
from typing import Literal

from msgspec import Struct

from appliance.analytics.archive import settled_table
from appliance.billing.request_records import bare_request_id
from appliance.clock import Micros, to_datetime
from appliance.errors import Invalid, NotFound
from appliance.store.database import Store
from appliance.tenants.keys import Key, get_key

Dimension = Literal["day", "model", "key"]

MOST_USAGE_ROWS = 5_000
MOST_USAGE_DAYS = 366


class KeyStanding(Struct, frozen=True, kw_only=True):
    key: Key
    # Nothing paid has ever been credited, and there is no credit line.
    free_tier: bool
    ever_nano: int
    day_nano: int
    week_nano: int
    month_nano: int


class Funds(Struct, frozen=True, kw_only=True):
    currency: str
    credits_nano: int
    balance_nano: int
    arrears_nano: int
    held_nano: int
    credit_line_nano: int


class Generation(Struct, frozen=True, kw_only=True):
    id: str
    key_id: str
    model: str
    endpoint: str
    streamed: bool
    admitted_at: Micros
    input_nano: int
    cached_nano: int
    output_nano: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nano: int
    refunded_nano: int
    estimated: bool
    outcome: str
    finish_reason: str | None
    first_token_us: int | None
    duration_us: int | None


_KEY_SPEND = "SELECT coalesce(sum(spent_nano), 0) FROM spend WHERE tenant_id = ? AND key_id = ?"
_KEY_DAYS = """SELECT coalesce(sum(cost_nano), 0) FROM totals
               WHERE tenant_id = ? AND key_id = ? AND day BETWEEN ? AND ?"""
_FREE_TIER = """
    SELECT NOT credit_line_nano
        AND NOT EXISTS (SELECT 1 FROM credits WHERE tenant_id = ?1 AND funding = 'paid')
    FROM tenants WHERE id = ?1"""
_FUNDS = """
    SELECT accounts.*, credit_line_nano, currency,
        (SELECT coalesce(sum(amount_nano), 0) FROM credits WHERE tenant_id = ?1) AS credits_nano
    FROM accounts JOIN tenants ON tenants.id = tenant_id, box WHERE tenant_id = ?1"""
_GENERATION = """
    SELECT *, (SELECT coalesce(sum(amount_nano), 0) FROM credits WHERE charge = r.id)
        AS refunded_nano
    FROM {table} r WHERE id = ? AND tenant_id = ? AND key_id = coalesce(?, key_id)"""
_COLUMNS: dict[Dimension, str] = {"day": "day", "model": "model", "key": "key_id"}
_SUMS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "cost_nano")


def key_standing(store: Store, tenant_id: int, key_id: str, now: Micros) -> KeyStanding:
    today, key = to_datetime(now).date(), [tenant_id, key_id]
    monday = today - timedelta(days=today.weekday())
    return KeyStanding(
        key=get_key(store, key_id),
        free_tier=bool(store.value(_FREE_TIER, [tenant_id])),
        ever_nano=store.value(_KEY_SPEND, key),
        day_nano=store.value(_KEY_DAYS, [*key, str(today), str(today)]),
        week_nano=store.value(_KEY_DAYS, [*key, str(monday), str(today)]),
        month_nano=store.value(f"{_KEY_SPEND} AND month = ?", [*key, str(today)[:7]]),
    )


def funds(store: Store, tenant_id: int) -> Funds:
    return store.rows(Funds, _FUNDS, [tenant_id])[0]


def generation(store: Store, tenant_id: int, key_id: str | None, given_id: str) -> Generation:
    request_id = bare_request_id(given_id)
    sql = _GENERATION.format(table=settled_table(store, request_id, quickly=True))
    if found := store.row(Generation, sql, [request_id, tenant_id, key_id]):
        return found
    raise NotFound("This key has no finished request with that id. Give an answer's id.")


def usage(
    store: Store, tenant_id: int, key_id: str | None, start: date, end: date, by: list[Dimension]
) -> list[dict[str, int | str]]:
    """From `start` through `end`, by the days on which requests were booked."""
    if not 0 <= (end - start).days < MOST_USAGE_DAYS:
        raise Invalid(
            f"Give a start that is not after the end, and {MOST_USAGE_DAYS} days at most."
        )
    groups = ", ".join(column for dimension, column in _COLUMNS.items() if dimension in by)
    sql = f"""
        SELECT {groups}, {", ".join(f"sum({name}) AS {name}" for name in _SUMS)} FROM totals
        WHERE tenant_id = ? AND day BETWEEN ? AND ? AND key_id = coalesce(?, key_id)
        GROUP BY {groups} ORDER BY {groups} LIMIT {MOST_USAGE_ROWS + 1}"""
    rows = store.rows(dict[str, int | str], sql, [tenant_id, str(start), str(end), key_id])
    if len(rows) > MOST_USAGE_ROWS:
        raise Invalid(f"That is over {MOST_USAGE_ROWS:,} rows. Ask for fewer days or groups.")
    return rows
