"""Writes holds and settlements. Each function runs inside its caller's transaction, and doing
one twice changes nothing. This is the hot path, so it uses the connection directly."""

import sqlite3
from collections.abc import Iterable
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
_checkpointed = attrgetter(
    "engine_id", "queue_us", "prompt_tokens", "cached_tokens", "completion_tokens", "id"
)
_CLOSE = "DELETE FROM open_requests WHERE id = ?"
_SPEND = """
    INSERT INTO spend (tenant_id, key_id, month, spent_nano, held_nano) VALUES (?1, ?2, ?3, ?4, ?5)
    ON CONFLICT DO UPDATE SET spent_nano = spent_nano + ?4, held_nano = held_nano + ?5"""
_STANDINGS = """
    SELECT tenant_id, balance_nano, credit_line_nano, (SELECT open_from FROM box)
    FROM json_each(?) CROSS JOIN accounts ON tenant_id = value
    JOIN tenants ON tenants.id = tenant_id"""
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
    ) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
    ON CONFLICT DO UPDATE SET
        requests = requests + ?6, prompt_tokens = prompt_tokens + ?7,
        cached_tokens = cached_tokens + ?8, completion_tokens = completion_tokens + ?9,
        cost_nano = cost_nano + ?10"""
_OWE = """
    INSERT INTO arrears (tenant_id, charge, at, amount_nano, owed_nano)
    VALUES (?1, ?2, ?3, ?4, ?4)"""

Settlement = tuple[OpenRequest, Ending, Charge, Micros]


class _Sums:
    """What a batch adds to each row that sums requests, so that each is written once."""

    def __init__(self) -> None:
        self.accounts: dict[int, list[int]] = {}
        self.spend: dict[tuple[int, str, str], list[int]] = {}
        self.totals: dict[tuple[int, str, str, str, int], list[int]] = {}

    def move(self, r: OpenRequest, covered: int, owed: int, held: int) -> None:
        account = self.accounts.setdefault(r.tenant_id, [0, 0, 0])
        account[0] += covered
        account[1] += owed
        account[2] += held
        for key_id in (r.key_id, ""):
            spend = self.spend.setdefault((r.tenant_id, key_id, r.day[:7]), [0, 0])
            spend[0] += covered + owed
            spend[1] += held

    def count(self, r: OpenRequest, day: str, charge: Charge) -> None:
        total = self.totals.setdefault((r.tenant_id, day, r.key_id, r.model, r.price_id), [0] * 5)
        total[0] += 1
        total[1] += charge.prompt_tokens
        total[2] += charge.cached_tokens
        total[3] += charge.completion_tokens
        total[4] += charge.cost_nano

    def write(self, db: sqlite3.Connection) -> None:
        if self.accounts:
            db.executemany(_MOVE_MONEY, [(*sums, row) for row, sums in self.accounts.items()])
            db.executemany(_SPEND, [(*row, *sums) for row, sums in self.spend.items()])
        if self.totals:
            db.executemany(_TOTALS, [(*row, *sums) for row, sums in self.totals.items()])


def write_batch(
    db: sqlite3.Connection,
    holds: Iterable[OpenRequest] = (),
    checkpoints: Iterable[OpenRequest] = (),
    settlements: Iterable[Settlement] = (),
) -> None:
    sums, execute = _Sums(), db.cursor().execute
    for request in holds:
        if execute(_OPEN, astuple(request)).rowcount and request.tenant_id != THE_BOX:
            sums.move(request, 0, 0, request.hold_nano)
    if progress := [*map(_checkpointed, checkpoints)]:
        db.executemany(_CHECKPOINT, progress)
    if closed := [each for each in settlements if execute(_CLOSE, (each[0].id,)).rowcount]:
        _charge(db, closed, sums)
    sums.write(db)


def write_hold(db: sqlite3.Connection, request: OpenRequest) -> None:
    write_batch(db, holds=[request])


def write_settlement(
    db: sqlite3.Connection, request: OpenRequest, ending: Ending, charge: Charge, at: Micros
) -> None:
    write_batch(db, settlements=[(request, ending, charge, at)])


def _charge(db: sqlite3.Connection, closed: list[Settlement], sums: _Sums) -> None:
    tenants = str([*{request.tenant_id for request, *_ in closed}])
    standings = {tenant: rest for tenant, *rest in db.execute(_STANDINGS, (tenants,))}
    records = []
    for r, ending, charge, at in closed:
        day = r.day
        if r.tenant_id != THE_BOX:
            balance, credit_line, open_from = standing = standings[r.tenant_id]
            covered, owed = take(balance, credit_line, charge.cost_nano)
            standing[0] -= covered
            day = max(day, open_from)
            sums.move(r, covered, owed, -r.hold_nano)
            sums.count(r, day, charge)
            if owed:
                db.execute(_OWE, (r.tenant_id, r.id, at, owed))
        records.append((*_carried(r), *astuple(charge), *astuple(ending), at, day))
    db.executemany(_RECORD, records)


def sweep(store: Store, dead_desk: str, at: Micros) -> int:
    """Settles a dead desk's requests at their last checkpoints, and says how many there were."""
    requests = store.rows(OpenRequest, "SELECT * FROM open_requests WHERE desk = ?", [dead_desk])
    endings = [(r, GATEWAY_DIED, charge_for(r, GATEWAY_DIED.outcome), at) for r in requests]
    write_batch(store.connection, settlements=endings)
    return len(requests)
