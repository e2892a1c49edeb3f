import csv
import io
import json
from decimal import Decimal

import polars
import pytest
from click.testing import CliRunner

from appliance.analytics.export import export
from appliance.cli.sql import sql
from appliance.cli.usage import usage
from appliance.client.connection import Connection
from appliance.client.usage import run_query
from appliance.errors import Forbidden, TokenboothError
from tests.support.bookkeeping import COST
from tests.support.box import Box
from tests.support.usage_folder import NOW, ask, serve_days
from tests.support.waiting import wait_for


@pytest.fixture
def run(home, store):
    serve_days(store)
    export(home, store, NOW)

    def run(command, *arguments, **options):
        arguments = [*map(str, arguments), "--home", str(home.root)]
        done = CliRunner().invoke(command, arguments, catch_exceptions=False, **options)
        assert done.exit_code == 0, done.output
        return done.stdout

    return run


def test_each_form_is_exact(run, tmp_path):
    query = "SELECT sum(cost_nano) + 10::HUGEINT * 10000000000000000 AS n, sum(cost) c FROM usage"
    row = {"n": 10**17 + 6 * COST, "c": Decimal(6 * COST) / 10**9}
    assert json.loads(run(sql, query, "--json"), parse_float=Decimal) == [row]
    assert run(sql, "-", input=query).split() == ["n", "c", str(row["n"]), "0.051622560"]
    [printed] = csv.DictReader(io.StringIO(run(sql, query, "--csv")))
    assert {name: Decimal(text) for name, text in printed.items()} == row
    run(sql, query, "--output", tmp_path / "out.parquet")
    assert polars.read_parquet(tmp_path / "out.parquet").to_dicts() == [row]
    assert json.loads(run(sql, "FROM usage LIMIT 0", "--json")) == []


def test_usage_is_filtered_and_grouped(run):
    rows = json.loads(run(usage, "--tenant", "ACME", "--month", "2031-02", "--by", "day", "--json"))
    assert [(row["day"], row["cost_nano"]) for row in rows] == [
        ("2031-02-01", 2 * COST),
        ("2031-02-10", 2 * COST),
    ]
    assert json.loads(run(usage, "--by", "total", "--json"))[0]["requests"] == 6
    assert len(json.loads(run(usage, "--records", "--until", "2031-02-01", "--json"))) == 2
    assert "cost_nano" in run(sql, "--describe", "usage")


def test_mistakes_name_their_cause(run, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    for arguments, cause in (
        ((sql, "SELECT nope FROM usage"), '"nope" not found'),
        ((sql, "SELECT tenant::INT FROM usage", "-o", tmp_path / "new.csv"), "Conversion"),
        ((sql, "SELECT 1", "-o", tmp_path / "mine.csv"), "--overwrite"),
        ((sql, "SELECT 1", "-o", tmp_path / "no" / "new.csv"), "Cannot write"),
        ((sql, "SELECT 1", "--folder", tmp_path), "There is no usage"),
        ((usage, "--tenant", "acne"), "Did you mean 'acme'"),
        ((usage, "--by", "tennant"), "Did you mean 'tenant'"),
        ((usage, "--since", "yesterday"), "is not a time"),
    ):
        with pytest.raises(TokenboothError, match=cause):
            run(*arguments)
    assert [file.read_text() for file in tmp_path.iterdir() if file.is_file()] == ["mine"]


@pytest.mark.slow
def test_a_box_exports_as_it_serves_and_has_exported_all_once_stopped(tmp_path):
    with Box(tmp_path, "--simulate", 1) as box:
        tenant = box.tenant()
        first = tenant.chat(max_tokens=3).headers["x-request-id"]
        wait_for((box.home.usage / "views.sql").exists, "the first export")
        wait_for(lambda: ask(box.home, "SELECT 1 FROM usage WHERE NOT internal"), "the export")
        tokens = {
            role: box.admin("POST", "/operators", {"name": role, "role": role})["token"]
            for role in ("read-only", "payments")
        }
        (tmp_path / "token").write_text(tokens["read-only"])
        query = "SELECT request_id, completion_tokens FROM usage WHERE NOT internal"
        rows = box.cli("sql", query, "--token-file", tmp_path / "token")
        assert rows == [{"request_id": first, "completion_tokens": 3}]
        with Connection(box.home, tokens["payments"]) as connection, pytest.raises(Forbidden):
            run_query(connection, query)
        assert box.cli("cost", "set", "2.10")["hour_nano"] == 2_100_000_000
        assert tenant.chat(max_tokens=3).is_success
    assert ask(box.home, "SELECT count(*), sum(cost_nano) FROM usage WHERE NOT internal") == [
        tuple(box.query("SELECT sum(requests), sum(cost_nano) FROM totals")[0].values())
    ]
    assert ask(box.home, "SELECT count(*) FROM engine_runs WHERE ended_at IS NULL") == [(0,)]
    assert ask(box.home, "SELECT sum(gpu_cost_nano) > 0 FROM daily_margin") == [(True,)]
