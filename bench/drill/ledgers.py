"""The box's own books, read twice once it has stopped: from SQLite, and through DuckDB."""

from typing import Any, NamedTuple

from appliance.analytics.views import open_usage
from appliance.billing.verification import verify_ledger
from appliance.host.home import Home
from appliance.store.database import Store
from bench.drill.books import Account, Record, Usage

_USAGE = "prompt_tokens, cached_tokens, completion_tokens, cost_nano"
_SUMS = "sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens), sum(cost_nano)"

# By tenant, day and model: the number of requests, then the sums of `Usage`.
Totals = dict[tuple[str, str, str], tuple[int, ...]]


class Ledger(NamedTuple):
    records: list[Record]
    totals: Totals
    # Balance less arrears, by tenant.
    worth_nano: dict[str, int]


class StoredLedger(NamedTuple):
    # Its records are only those that have not been pruned.
    ledger: Ledger
    accounts: dict[str, Account]
    open_requests: int
    # The first that `ledger verify` finds.
    mismatch: str | None


def read_store(home: Home) -> StoredLedger:
    named = "JOIN tenants t ON t.id = tenant_id"
    with Store(home.store) as store, store.read():
        records = store.execute(
            f"""SELECT r.id, name, endpoint, engine_id, batch_id, outcome, {_USAGE}
                FROM requests r {named}"""
        ).fetchall()
        totals = store.execute(
            f"SELECT name, day, model, sum(requests), {_SUMS} FROM totals {named} GROUP BY 1, 2, 3"
        ).fetchall()
        funds = f"SELECT name, balance_nano, arrears_nano, held_nano FROM accounts {named}"
        accounts = {name: Account(*figures) for name, *figures in store.execute(funds)}
        worth = {name: each.balance_nano - each.arrears_nano for name, each in accounts.items()}
        return StoredLedger(
            _ledger(records, totals, worth),
            accounts,
            store.value("SELECT count(*) FROM open_requests"),
            verify_ledger(store).mismatch,
        )


def read_duckdb(home: Home) -> Ledger:
    tenants = "FROM usage WHERE NOT internal"
    with open_usage(home.usage) as db:
        records = db.execute(
            f"SELECT request_id, tenant, endpoint, engine_id, batch_id, outcome, {_USAGE} {tenants}"
        ).fetchall()
        totals = db.execute(
            f"SELECT tenant, day::VARCHAR, model, count(*), {_SUMS} {tenants} GROUP BY ALL"
        ).fetchall()
        worth = db.execute("SELECT tenant, sum(amount_nano) FROM ledger GROUP BY ALL").fetchall()
    return _ledger(records, totals, dict(worth))


def _ledger(
    records: list[tuple[Any, ...]], totals: list[tuple[Any, ...]], worth: dict[str, int]
) -> Ledger:
    return Ledger(
        [Record._make((*row[:6], Usage(*row[6:]))) for row in records],
        {row[:3]: row[3:] for row in totals},
        worth,
    )
