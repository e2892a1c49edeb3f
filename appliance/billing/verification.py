"""Recomputes the books from their entries, and names the first figure that differs."""

from collections.abc import Iterator

from msgspec import Struct, structs

from appliance.analytics.archive import UnreadableArchive, archived_sums
from appliance.billing.charges import THE_BOX
from appliance.billing.discounts import price_id_sql, rate_sql
from appliance.billing.money import format_amount
from appliance.billing.price import Rates
from appliance.errors import Conflict
from appliance.store.database import Store, store_faults


class Verification(Struct, frozen=True, kw_only=True):
    balanced: bool
    mismatch: str | None
    tenants: int
    # Those whose rows are still in the store.
    requests: int
    # Those that were checked in the usage folder. A few of them can still be in the store too.
    archived_requests: int = 0
    open_requests: int
    credit_entries: int
    fee_charges: int


class _Agreement(Struct, frozen=True, kw_only=True):
    """Two queries whose sums must be equal. Each gives `tenant_id`, `keys`, then `figures`."""

    keys: tuple[str, ...] = ()
    figures: tuple[str, ...]
    stored: str
    source: str
    entries: str
    what: str


_KEPT = "(SELECT records_from FROM box)"
_ADMITTED = "strftime('%Y-%m', admitted_at / 1000000, 'unixepoch')"
_COUNTS = "prompt_tokens, cached_tokens, completion_tokens, cost_nano"
# `spend` has each amount twice: under its key, and under '' for the whole tenant.
_BOTH_KEYS = "(SELECT 0 AS whole UNION SELECT 1)"

# From the entries up, so that the first mismatch is the cause and not one of its effects.
_AGREEMENTS = (
    _Agreement(
        what="the total of",
        keys=("day", "key", "model", "price"),
        figures=("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "cost_nano"),
        stored=f"""SELECT tenant_id, day, key_id, model, price_id, requests, {_COUNTS}
                   FROM totals WHERE day >= {_KEPT}""",
        source="its requests",
        entries=f"""SELECT tenant_id, day, key_id, model, price_id, count(*), sum(prompt_tokens),
                        sum(cached_tokens), sum(completion_tokens), sum(cost_nano)
                    FROM requests WHERE tenant_id AND day >= {_KEPT} GROUP BY 1, 2, 3, 4, 5""",
    ),
    _Agreement(
        what="the spending of",
        keys=("key", "month"),
        figures=("spent_nano",),
        stored=f"""SELECT tenant_id, key_id, month, spent_nano
                   FROM spend WHERE month || '-01' >= {_KEPT}""",
        source="its requests",
        entries=f"""SELECT tenant_id, iif(whole, '', key_id), month, cost FROM (
                        SELECT tenant_id, key_id, {_ADMITTED} AS month, sum(cost_nano) AS cost
                        FROM requests GROUP BY 1, 2, 3
                    ), {_BOTH_KEYS} WHERE month || '-01' >= {_KEPT}""",
    ),
    _Agreement(
        what="the spending of",
        keys=("key",),
        figures=("spent_nano",),
        stored="SELECT tenant_id, key_id, spent_nano FROM spend",
        source="its totals",
        entries=f"SELECT tenant_id, iif(whole, '', key_id), cost_nano FROM totals, {_BOTH_KEYS}",
    ),
    _Agreement(
        what="the spending of",
        keys=("key", "month"),
        figures=("held_nano",),
        stored="SELECT tenant_id, key_id, month, held_nano FROM spend",
        source="its open requests",
        entries=f"""SELECT tenant_id, iif(whole, '', key_id), substr(day, 1, 7), hold_nano
                    FROM open_requests, {_BOTH_KEYS}""",
    ),
    _Agreement(
        what="its account",
        figures=("held_nano",),
        stored="SELECT tenant_id, held_nano FROM accounts",
        source="its open requests",
        entries="SELECT tenant_id, hold_nano FROM open_requests",
    ),
    _Agreement(
        what="its account",
        figures=("arrears_nano",),
        stored="SELECT tenant_id, arrears_nano FROM accounts",
        source="its unpaid charges",
        entries="SELECT tenant_id, owed_nano FROM arrears",
    ),
    _Agreement(
        what="its account",
        figures=("arrears_nano",),
        stored="SELECT tenant_id, arrears_nano FROM accounts",
        source="its statements",
        entries="SELECT tenant_id, amount_nano FROM arrears_moves",
    ),
    _Agreement(
        what="its account",
        figures=("balance_nano",),
        stored="SELECT tenant_id, balance_nano FROM accounts",
        source="its credits, charges and arrears",
        entries="""SELECT tenant_id, amount_nano FROM credits
                   UNION ALL SELECT tenant_id, -cost_nano FROM totals
                   UNION ALL SELECT tenant_id, -amount_nano FROM fee_charges
                   UNION ALL SELECT tenant_id, owed_nano FROM arrears""",
    ),
)

# Older requests: the usage folder's sums, and the rows that it is not yet relied on for.
_OLD = f"day >= (SELECT history_from FROM box) AND day < {_KEPT}"
_UNARCHIVED = f"(day >= {_KEPT} OR seq > (SELECT archived_seq FROM box))"
_ARCHIVED_COLUMNS = f"tenant_id, day, key_id, model, price_id, month, requests, {_COUNTS}"
_IN_HISTORY = "month || '-01' >= (SELECT history_from FROM box)"
_ARCHIVE_AGREEMENTS = (
    structs.replace(
        _AGREEMENTS[0],
        stored=f"""SELECT tenant_id, day, key_id, model, price_id, requests, {_COUNTS}
                   FROM totals WHERE {_OLD}""",
        source="its requests in the usage folder",
        entries=f"""SELECT tenant_id, day, key_id, model, price_id, requests, {_COUNTS}
                    FROM archived UNION ALL
                    SELECT tenant_id, day, key_id, model, price_id, 1, {_COUNTS}
                    FROM requests WHERE {_OLD} AND {_UNARCHIVED}""",
    ),
    structs.replace(
        _AGREEMENTS[1],
        stored=f"SELECT tenant_id, key_id, month, spent_nano FROM spend WHERE {_IN_HISTORY}",
        entries=f"""SELECT tenant_id, iif(whole, '', key_id), month, cost FROM (
                        SELECT tenant_id, key_id, {_ADMITTED} AS month, sum(cost_nano) AS cost
                        FROM requests WHERE {_UNARCHIVED} GROUP BY 1, 2, 3
                        UNION ALL SELECT tenant_id, key_id, month, cost_nano FROM archived
                    ), {_BOTH_KEYS} WHERE {_IN_HISTORY}""",
    ),
)
_RATES = ", ".join(
    rate_sql(f"p.{rate}", "r.price_id") for rate in ("input_nano", "cached_nano", "output_nano")
)

# Each query finds what must not exist, as `tenant_id` and the words for it.
_BREACHES = (
    """SELECT id, 'it has no account' FROM tenants
       WHERE id NOT IN (SELECT tenant_id FROM accounts)""",
    """SELECT id, 'its balance is below what its credit line allows'
       FROM tenants JOIN accounts ON tenant_id = id WHERE balance_nano < -credit_line_nano""",
    """SELECT tenant_id, 'request ' || id || ' is both open and settled' FROM open_requests o
       WHERE EXISTS (SELECT 1 FROM requests WHERE id = o.id)""",
    f"""SELECT r.tenant_id, 'request ' || r.id || ' does not carry the rates of price ' || p.id
        FROM requests r JOIN prices p ON p.id = {price_id_sql("r.price_id")}
        WHERE (r.input_nano, r.cached_nano, r.output_nano) != ({_RATES})""",
    """SELECT tenant_id, 'request ' || id || ' has impossible token counts' FROM requests
       WHERE completion_tokens < 0 OR cached_tokens NOT BETWEEN 0 AND prompt_tokens""",
    """SELECT c.tenant_id, 'request ' || charge || ' was given back more than it cost'
       FROM credits c JOIN requests r ON r.id = charge
       GROUP BY charge HAVING sum(amount_nano) > cost_nano""",
    """SELECT tenant_id, 'the arrears of ' || charge || ' are marked ' || state || ' in error'
       FROM arrears WHERE (state = 'owed') != (owed_nano > 0)""",
)

_DISCOUNT_BREACH = f"""
    SELECT tenant_id, 'request ' || id || ' must have a discounted price if, and only if, it is '
        || 'a line of a batch'
    FROM requests WHERE tenant_id != {THE_BOX} AND (price_id < 0) != (batch_id IS NOT NULL)"""

# SQLite turns to floats past 64 bits, so such rows are picked too, and Python decides.
_DOUBTFUL_COSTS = f"""
    SELECT tenant_id, id, input_nano, cached_nano, output_nano, {_COUNTS} FROM (
        SELECT *, ((prompt_tokens - cached_tokens) * input_nano + cached_tokens * cached_nano
                   + completion_tokens * output_nano + 500000) / 1000000 AS due
        FROM requests WHERE tenant_id != {THE_BOX}
    ) WHERE due != cost_nano OR typeof(due) != 'integer'"""


def verify_ledger(store: Store) -> Verification:
    """Reads one moment of the store, and the usage folder for the rows that have left it.

    It takes no write lock, so the box can go on serving.
    """

    def count(table: str) -> int:
        return int(store.value(f"SELECT count(*) FROM {table}"))

    with store.read(), store_faults():
        if not store.value("SELECT 1 FROM sqlite_master WHERE name = 'fee_charges'"):
            raise Conflict("This store is not up to date. Run `tokenbooth up` on it once.")
        mismatch, archived = None, 0
        try:
            first = next(_mismatches(store), None)
            if first is None and _has_column(store, "box", "archived_seq"):
                first, archived = _check_archive(store)
        except UnreadableArchive as error:
            first, mismatch = None, str(error)
        if first:
            name = store.value("SELECT name FROM tenants WHERE id = ?", [first[0]])
            mismatch = f"Tenant {name or first[0]!r}: {first[1]}."
        return Verification(
            balanced=mismatch is None,
            mismatch=mismatch,
            tenants=count("tenants"),
            requests=count("requests"),
            archived_requests=archived,
            open_requests=count("open_requests"),
            credit_entries=count("credits"),
            fee_charges=count("fee_charges"),
        )


def _mismatches(store: Store) -> Iterator[tuple[int, str]]:
    for tenant_id, request_id, *numbers, cost in store.execute(_DOUBTFUL_COSTS).fetchall():
        if (due := Rates(*numbers[:3]).cost(*numbers[3:])) != cost:
            charged = f"request {request_id} was charged {format_amount(cost)}"
            yield tenant_id, f"{charged}, but its counts and price give {format_amount(due)}"
    discounts = [_DISCOUNT_BREACH] * _has_column(store, "requests", "batch_id")
    for breach in (*_BREACHES, *discounts):
        yield from store.execute(f"{breach} LIMIT 1").fetchall()
    for agreement in _AGREEMENTS:
        yield from _disagreements(store, agreement)


def _has_column(store: Store, table: str, column: str) -> bool:
    """An earlier release's store is verified as it is."""
    return bool(store.value("SELECT 1 FROM pragma_table_info(?) WHERE name = ?", [table, column]))


def _check_archive(store: Store) -> tuple[tuple[int, str] | None, int]:
    """The first mismatch, and how many requests were checked."""
    if not store.value("SELECT archived_seq FROM box"):
        return None, 0
    store.execute(f"CREATE TEMPORARY TABLE IF NOT EXISTS archived ({_ARCHIVED_COLUMNS})")
    store.execute("DELETE FROM archived")
    for *sums, mischarged in archived_sums(store):
        if mischarged:
            wrong = f"request {mischarged}, in the usage folder, does not cost what its counts give"
            return (sums[0], wrong), 0
        store.execute(f"INSERT INTO archived VALUES ({', '.join('?' * len(sums))})", sums)
    found = (one for agreement in _ARCHIVE_AGREEMENTS for one in _disagreements(store, agreement))
    return next(found, None), store.value("SELECT coalesce(sum(requests), 0) FROM archived")


def _disagreements(store: Store, agreement: _Agreement) -> Iterator[tuple[int, str]]:
    keys = ", ".join(["tenant_id", *agreement.keys])
    sums = [
        (f"sum(iif(stored, {figure}, 0))", f"sum(iif(stored, 0, {figure}))")
        for figure in agreement.figures
    ]
    sql = f"""
        WITH sides (stored, {keys}, {", ".join(agreement.figures)}) AS (
            SELECT 1, * FROM ({agreement.stored}) UNION ALL SELECT 0, * FROM ({agreement.entries})
        )
        SELECT {keys}, {", ".join(f"{stored}, {due}" for stored, due in sums)} FROM sides
        WHERE tenant_id != {THE_BOX}
        GROUP BY {keys} HAVING {" OR ".join(f"{stored} != {due}" for stored, due in sums)}
        ORDER BY {keys} LIMIT 1"""
    for tenant_id, *row in store.execute(sql).fetchall():
        named, pairs = row[: len(agreement.keys)], row[len(agreement.keys) :]
        place = ", ".join(
            f"{key} {value}" if value != "" else "all keys"
            for key, value in zip(agreement.keys, named, strict=True)
        )
        where = f"{agreement.what} {place}".strip()
        for figure, stored, due in zip(agreement.figures, pairs[::2], pairs[1::2], strict=True):
            if stored != due:
                show = format_amount if figure.endswith("_nano") else str
                has = f"{figure.removesuffix('_nano').replace('_', ' ')} {show(stored)}"
                yield tenant_id, f"{where} has {has}, but {agreement.source} give {show(due)}"
