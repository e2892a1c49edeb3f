"""Finds in the usage folder the requests that have left the store."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from appliance.analytics import duck
from appliance.analytics.folder import UsageFolder
from appliance.analytics.sources import REQUESTS
from appliance.billing.charges import THE_BOX
from appliance.billing.months import month_after
from appliance.clock import DAY, day_of
from appliance.errors import Unavailable
from appliance.host.home import Home
from appliance.store.database import Store

_UUID7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_LAST_MILLISECOND = 2**47
_STORED = {
    column.stored_as: f'epoch_us("{column.name}")'
    if column.kind == "TIMESTAMP"
    else f'"{column.name}"::{"VARCHAR" if column.kind in ("DATE", "VARCHAR") else "BIGINT"}'
    for column in REQUESTS.columns
    if column.stored_as
}
_SUMS = f"""
    SELECT tenant_id, day::VARCHAR, key_id, model, price_id,
        strftime(date_trunc('month', admitted_at), '%Y-%m'), count(*),
        sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens), sum(cost_nano),
        min(request_id) FILTER (cost_nano != (
            (prompt_tokens - cached_tokens)::HUGEINT * input_nano
            + cached_tokens::HUGEINT * cached_nano
            + completion_tokens::HUGEINT * output_nano + 500000
        ) // 1000000)
    FROM {{files}} WHERE tenant_id != {THE_BOX} AND seq <= {{seq}}
    GROUP BY tenant_id, day, key_id, model, price_id, date_trunc('month', admitted_at)"""


class UnreadableArchive(Unavailable):
    pass


def load_reader() -> None:
    """Loading DuckDB holds up the whole process, so a worker does it before it has streams."""
    duck.connect(**duck.FRUGAL).close()


def folder_of(store: Store) -> UsageFolder:
    """It lies beside the store: in a home, a backup being made, and one being restored."""
    file = store.value("SELECT file FROM pragma_database_list WHERE name = 'main'")
    return UsageFolder(Home(Path(file).parent).usage)


def settled_table(store: Store, request_id: str, *, quickly: bool = False) -> str:
    """What to select a settled request from, wherever it is. Call it within `store.read()`."""
    here = (
        "SELECT 1 FROM requests WHERE id = ?1 UNION ALL SELECT 1 FROM open_requests WHERE id = ?1"
    )
    if store.value(here, [request_id]):
        return "requests"
    return archived_table(store, request_id, quickly=quickly) or "requests"


def archived_table(store: Store, request_id: str, *, quickly: bool = False) -> str | None:
    """A subquery that stands in for `requests`, with that one row. Never call it in a write.

    `quickly` looks only on the days that the id's own time allows.
    """
    if not store.value("SELECT archived_seq FROM box"):
        return None
    folder, kept_from = folder_of(store), store.value("SELECT records_from FROM box")
    likely = _likely_days(request_id)
    searches = [[day for day in likely if day < kept_from]]
    if not quickly:
        searches.append(
            [d for d in folder.days(REQUESTS.name) if d < kept_from and d not in likely]
        )
    for days in searches:
        if files := [file for day in days for file in folder.parts(REQUESTS.name, day)]:
            with _reading() as db:
                row = db.execute(
                    f"""SELECT {", ".join(_STORED.values())} FROM {duck.scan(files)}
                        WHERE request_id = {duck.literal(request_id)} LIMIT 1"""
                ).fetchone()
            if row:
                values = (store.value("SELECT quote(?)", [value]) for value in row)
                named = (f"{value} AS {name}" for value, name in zip(values, _STORED, strict=True))
                return f"(SELECT {', '.join(named)}, NULL AS traceparent)"
    return None


def archived_sums(store: Store) -> Iterator[tuple[Any, ...]]:
    """Tenant, day, key, model, price and month of admission; then the count, the three token
    counts, the cost, and a request whose cost does not follow from its counts."""
    folder = folder_of(store)
    [(first, until, seq)] = store.execute(
        "SELECT history_from, records_from, archived_seq FROM box"
    ).fetchall()
    with _reading() as db:
        for day in folder.days(REQUESTS.name):
            if first <= day < until and (files := folder.parts(REQUESTS.name, day)):
                yield from db.execute(_SUMS.format(files=duck.scan(files), seq=seq)).fetchall()


def _likely_days(request_id: str) -> list[str]:
    if not (match := _UUID7.fullmatch(request_id)):
        return []
    minted = min(int(match[1] + match[2], 16), _LAST_MILLISECOND) * 1000
    # It can be admitted after midnight, and be booked in the next month if its own has closed.
    day = day_of(minted)
    return sorted({day, day_of(minted + DAY), f"{month_after(day[:7])}-01"})


@contextmanager
def _reading() -> Iterator[duck.Duck]:
    import duckdb

    try:
        with closing(duck.connect(**duck.FRUGAL)) as db:
            yield db
    except duckdb.Error as error:
        raise UnreadableArchive(
            f"A file of the usage folder cannot be read ({duck.first_line(error)}). "
            "Put it back from a backup."
        ) from error
