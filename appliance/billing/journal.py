"""Writes holds and settlements. Each function runs inside its caller's transaction, and doing
one twice changes nothing. This is the hot path, so it uses the connection directly."""

import sqlite3
from operator import attrgetter

from msgspec.structs import astuple

from appliance.billing.charges import GATEWAY_DIED, THE_BOX, Charge, Ending, OpenRequest, charge_for
from appliance.billing.money import take
from appliance.clock import Micros
from appliance.store.database import Store

_FIELDS = OpenRequest.__struct_fields__
_OPEN = f"""
    INSERT OR IGNORE INTO open_requests ({", ".join(_FIELDS)})
    SELECT {", ".join(f"?{place}" for place, _ in enumerate(_FIELDS, 1))}
    WHERE NOT EXISTS (SELECT 1 FROM requests WHERE id = ?1)"""
_CHECKPOINT = """
    UPDATE open_requests
    SET engine_id = ?, queue_us = ?, prompt_tokens = ?, cached_tokens = ?, completion_tokens = ?
    WHERE id = ?"""
_SPEND = """
    INSERT INTO spend (tenant_id, key_id, month, spent_nano, held_nano)
    VALUES (?1, ?2, ?3, ?4, ?5), (?1, '', ?3, ?4, ?5)
    ON CONFLICT DO UPDATE SET spent_nano = spent_nano + ?4, held_nano = held_nano + ?5"""
_STANDING = """
    SELECT balance_nano, credit_line_nano, (SELECT open_from FROM box)
    FROM accounts JOIN tenants ON id = tenant_id WHERE tenant_id = ?"""
_MOVE_MONEY = """
    UPDATE accounts
    SET balance_nano = balance_nano - ?, arrears_nano = arrears_nano + ?, held_nano = held_nano + ?
    WHERE tenant_id = ?"""
_CARRIED = (
    *("id", "tenant_id", "key_id", "tier", "endpoint", "streamed", "admitted_at", "queue_us"),
    *("model", "model_id", "arm", "rollout_id", "adapter_id", "pool_id", "engine_id"),
    *("price_id", "input_nano", "cached_nano", "output_nano", "batch_id", "traceparent"),
)
_carried = attrgetter(*_CARRIED)
_COLUMNS = (*_CARRIED, *Charge.__struct_fields__, *Ending.__struct_fields__, "settled_at", "day")
_RECORD = f"INSERT INTO requests ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
_TOTALS = """
    INSERT INTO totals (
        tenant_id, day, key_id, model, price_id,
        requests, prompt_tokens, cached_tokens, completion_tokens, cost_nano
    ) VALUES (?1, ?2, ?3, ?4, ?5, 1, ?6, ?7, ?8, ?9)
    ON CONFLICT DO UPDATE SET
        requests = requests + 1, prompt_tokens = prompt_tokens + ?6,
        cached_tokens = cached_tokens + ?7, completion_tokens = completion_tokens + ?8,
        cost_nano = cost_nano + ?9"""
_OWE = """
    INSERT INTO arrears (tenant_id, charge, at, amount_nano, owed_nano)
    VALUES (?1, ?2, ?3, ?4, ?4)"""


def write_hold(db: sqlite3.Connection, request: OpenRequest) -> None:
    if db.execute(_OPEN, astuple(request)).rowcount and request.tenant_id != THE_BOX:
        db.execute(_MOVE_MONEY, (0, 0, request.hold_nano, request.tenant_id))
        db.execute(_SPEND, (request.tenant_id, request.key_id, request.month, 0, request.hold_nano))


def write_checkpoint(db: sqlite3.Connection, request: OpenRequest) -> None:
    counts = (request.prompt_tokens, request.cached_tokens, request.completion_tokens)
    db.execute(_CHECKPOINT, (request.engine_id, request.queue_us, *counts, request.id))


def write_settlement(
    db: sqlite3.Connection, request: OpenRequest, ending: Ending, charge: Charge, at: Micros
) -> None:
    if not db.execute("DELETE FROM open_requests WHERE id = ?", (request.id,)).rowcount:
        return
    day = request.day if request.tenant_id == THE_BOX else _charge(db, request, charge, at)
    db.execute(_RECORD, (*_carried(request), *astuple(charge), *astuple(ending), at, day))


def _charge(db: sqlite3.Connection, r: OpenRequest, charge: Charge, at: Micros) -> str:
    """Returns the day on which it is booked."""
    cost = charge.cost_nano
    [(balance, credit_line, open_from)] = db.execute(_STANDING, (r.tenant_id,)).fetchall()
    covered, owed = take(balance, credit_line, cost)
    day = max(r.day, open_from)
    db.execute(_MOVE_MONEY, (covered, owed, -r.hold_nano, r.tenant_id))
    db.execute(_SPEND, (r.tenant_id, r.key_id, r.month, cost, -r.hold_nano))
    if owed:
        db.execute(_OWE, (r.tenant_id, r.id, at, owed))
    counts = (charge.prompt_tokens, charge.cached_tokens, charge.completion_tokens)
    db.execute(_TOTALS, (r.tenant_id, day, r.key_id, r.model, r.price_id, *counts, cost))
    return day


def sweep(store: Store, dead_desk: str, at: Micros) -> int:
    """Settles a dead desk's requests at their last checkpoints, and says how many there were."""
    requests = store.rows(OpenRequest, "SELECT * FROM open_requests WHERE desk = ?", [dead_desk])
    for request in requests:
        charge = charge_for(request, GATEWAY_DIED.outcome)
        write_settlement(store.connection, request, GATEWAY_DIED, charge, at)
    return len(requests)
