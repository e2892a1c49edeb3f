import asyncio
import subprocess
import sys
from datetime import date, datetime, timedelta
from decimal import Decimal

import duckdb
import msgspec
import pytest

from appliance.analytics import sandbox
from appliance.analytics.export import export
from appliance.analytics.query_process import _require_reading
from appliance.analytics.remote import Query, QueryResult
from appliance.analytics.summaries import Selection, records_query
from appliance.analytics.tuning import UsageSettings
from appliance.errors import Invalid, Unavailable
from tests.support.bookkeeping import COST
from tests.support.shared_data import ROOT
from tests.support.usage_folder import NOW, serve_days


def run(home, sql, params=None, **settings):
    box = sandbox.Sandbox(home, UsageSettings(**settings))
    result = asyncio.run(box.run(Query.of(sql, params)))
    return msgspec.json.decode(msgspec.json.encode(result), type=QueryResult)


def test_a_selection_that_names_its_days_is_allowed(home, store):
    serve_days(store)
    export(home, store, NOW)
    query = records_query(Selection(since="2031-01-30", until="2031-02-02"))
    assert len(run(home, query).load(duckdb.connect())) == 4


def test_parameters_and_results_keep_their_types(home, store):
    serve_days(store)
    export(home, store, NOW)
    given = {
        "day": date(2031, 2, 1),
        "moment": datetime.fromisoformat("2031-02-01T00:00:00.000001"),
        "amount": Decimal("0.000000001"),
        "span": timedelta(microseconds=-3),
        "names": ["acme", "it's"],
    }
    sql = """SELECT sum(cost_nano) * 1000000000000 + 1 AS "a ""sum", $day, $moment, $amount, $span,
                 $names, {'n': [sum(cost_nano)]} FROM usage WHERE day >= $day"""
    relation = run(home, sql, given).load(duckdb.connect())
    assert (relation.columns[0], str(relation.types[0])) == ('a "sum', "HUGEINT")
    assert relation.fetchall() == [(4 * COST * 10**12 + 1, *given.values(), {"n": [4 * COST]})]
    assert list((home.run / "queries").iterdir()) == []


@pytest.mark.parametrize(
    "sql",
    [
        "COPY (SELECT 1) TO 'file.csv'",
        "ATTACH 'other.db'",
        "SET threads = 64",
        "INSTALL httpfs",
        "SELECT 1; SELECT 2",
        "",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO 'file.csv'",
        "WITH c AS (COPY (SELECT 1) TO 'file.csv') SELECT 1",
        "SELECT (SELECT 1 FROM enable_logging())",
        "FROM query('SELECT 1')",
        "FROM read_text('file.txt')",
    ],
)
def test_only_one_reading_statement_is_taken(sql):
    with duckdb.connect() as db:
        _require_reading(db, "WITH a AS (FROM range(3)) FROM a UNION FROM (SUMMARIZE usage)")
        with pytest.raises(Invalid):
            _require_reading(db, sql)


@pytest.mark.parametrize("sql", ["FROM '{}/../mine.csv'", "FROM by_day('../mine')"])
def test_a_file_beside_the_folder_cannot_be_read(home, sql):
    (home.root / "mine.csv").write_text("word\nprivate\n")
    (home.root / "mine" / "day").mkdir(parents=True)
    duckdb.sql("SELECT 'private'").write_parquet(str(home.root / "mine" / "day" / "a.parquet"))
    # The first test reads the views of a home like this one.
    with pytest.raises(Invalid, match="no other file"):
        run(home, sql.format(str(home.usage).replace("'", "''")))


def test_the_kernel_refuses_writes_outside_the_scratch_folder(tmp_path):
    (tmp_path / "scratch").mkdir()
    script = f"""if True:
        from pathlib import Path
        from appliance.analytics.landlock import write_only_in
        if write_only_in(Path({str(tmp_path)!r}, "scratch")):
            Path({str(tmp_path)!r}, "scratch", "allowed").touch()
            Path({str(tmp_path)!r}, "refused").touch()"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    if not done.stderr and not (tmp_path / "refused").exists():
        pytest.skip("this kernel has no Landlock")
    assert "PermissionError" in done.stderr
    assert {path.name for path in tmp_path.rglob("*")} == {"scratch", "allowed"}


@pytest.mark.parametrize(
    ("sql", "setting", "bound"),
    [
        ("SELECT max(hash(range)) FROM range(100000000000)", "query_seconds", 0.3),
        ("SELECT len(list(range)) FROM range(100000000)", "query_memory_mib", 64),
        ("SELECT hash(range) FROM range(500000)", "query_result_mib", 1),
    ],
)
def test_a_query_over_a_bound_is_stopped_and_told_which(home, sql, setting, bound):
    with pytest.raises(Invalid, match=setting):
        run(home, sql, **{setting: bound})


def test_a_query_that_gets_no_turn_is_refused(home, monkeypatch):
    monkeypatch.setattr(sandbox, "_WAIT_FOR_A_TURN_SECONDS", 0.01)

    async def two():
        box = sandbox.Sandbox(home, UsageSettings(queries_at_once=1))
        runs = (box.run(Query("SELECT 1")) for _ in range(2))
        return await asyncio.gather(*runs, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(two())] == [QueryResult, Unavailable]
