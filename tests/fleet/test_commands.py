"""`status`, `events` and `pool`, as an operator types them. The shared box is left as it was."""

import json
import os
import sys

import pytest

from appliance import clock
from appliance.cli.main import main
from appliance.fleet.engine_rows import add_engine, move_engine
from appliance.fleet.local_launcher import LocalLauncher
from appliance.fleet.overview import pool_views
from appliance.fleet.pool_rows import pool_named
from appliance.observe.events import Event, record
from tests.support.fleet_rig import POOL, serve_sim_chat


@pytest.fixture
def run(monkeypatch, capsys):
    """In this process, which is ten times as quick."""

    def run(home, *words):
        monkeypatch.setattr(sys, "argv", ["tokenbooth", "--home", str(home.root), *words])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert bool(ended.value.code) == (printed.err.count("\n") == 1), printed
        return printed.err or printed.out

    return run


@pytest.mark.parametrize(("typed", "meant"), [("invoices", "statement"), ("stauts", "status")])
def test_an_unknown_command_names_the_one_that_was_meant(run, home, typed, meant):
    assert f"No such command '{typed}'. Did you mean '{meant}'? See" in run(home, typed)


def test_status_has_its_fixed_keys_and_says_that_it_is_simulated(run, sim_box):
    status = json.loads(run(sim_box.home, "status", "--json"))
    processes = sim_box.processes()
    assert "appliance.gateway" in processes[status["gateway"]["pid"]]
    assert "appliance.controller" in processes[status["controller"]["pid"]]
    assert (status["url"], status["mode"]) == (sim_box.url, "simulated")
    ready = [engine for engine in status["engines"] if engine["state"] == "ready"]
    assert len({engine["gpus"][0] for engine in ready}) == len(ready) >= 2
    for engine in ready:
        assert engine["pool"] in (POOL, "sim-embed")
        assert os.getpgid(engine["pid"]) == engine["pid"]
        assert engine["socket"] in processes[engine["pid"]]
    assert "simulated: no real GPU" in run(sim_box.home, "status")


def test_pools_are_listed_shown_and_their_logs_printed(run, sim_box):
    assert "serving" in run(sim_box.home, "pool", "list")
    assert "context_length=32768" in run(sim_box.home, "pool", "show", POOL)
    logs = json.loads(run(sim_box.home, "pool", "logs", POOL, "-n", "2", "--json"))
    assert {len(log["lines"]) for log in logs if log["state"] == "ready"} == {2}
    first = json.loads(run(sim_box.home, "pool", "logs", POOL, "--engine", "1", "--json"))
    assert [log["engine"] for log in first] == [1]


def test_a_schedule_is_set_cleared_and_audited(run, sim_box):
    shown = run(sim_box.home, "pool", "set", POOL, "--schedule", "mon-fri 8-18 1")
    assert "mon-fri 08:00-18:00 1" in shown
    assert "scheduled" not in run(sim_box.home, "pool", "set", POOL, "--schedule", "none")
    assert len(sim_box.query("SELECT 1 FROM audit WHERE action = 'pool.set'")) >= 2


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("pool show sim-chta", "Did you mean 'sim-chat'?"),
        ("pool set sim-chat", "Nothing to change"),
        ("pool set sim-chat --min 9", "above the maximum"),
        ("pool set sim-chat --weight nan", "weight must be"),
        ("pool set sim-chat --profile max_sequences", "not FIELD=VALUE"),
        ("pool set sim-chat --profile max-sequences=many", "Expected `int`"),
        ("pool set sim-chat --profile tensor_parallel=8", "the box has 4"),
        ("pool scale sim-chat 99999", "not in the range"),
        ("pool logs sim-chat --engine 999999", "has had no engine 999999"),
        ("pool add sim-chat --tenant nobody", "no tenant"),
        ("pool remove sim-chat", "is shared"),
    ],
)
def test_a_mistake_gets_one_line_with_its_cause(run, sim_box, words, told):
    assert told in run(sim_box.home, *words.split())


def test_only_an_admin_changes_pools(run, sim_box, monkeypatch):
    reader = sim_box.admin("POST", "/operators", {"name": "pool-reader", "role": "read-only"})
    monkeypatch.setenv("TOKENBOOTH_TOKEN", reader["token"])
    assert POOL in run(sim_box.home, "pool", "list")
    for words in ("scale sim-chat 3", "restart sim-chat", "add sim-chat --tenant x", "remove x"):
        assert "needs admin" in run(sim_box.home, "pool", *words.split())


def test_with_the_box_down_reports_come_from_the_store_and_changes_are_refused(run, home, store):
    serve_sim_chat(home, store, 1)
    left = add_engine(store, pool_named(store, POOL), ["GPU-1"], LocalLauncher(home).new_address, 1)
    for state in ("warming", "ready"):
        move_engine(store, left.id, state, 2, pid=os.getpid())
    status = json.loads(run(home, "status", "--json"))
    assert status["gateway"] == status["controller"] == {"pid": None}
    assert [(e["state"], e["pid"], e["kv_use"]) for e in status["engines"]] == [
        ("failed", None, None)
    ]
    assert status["pools"][0]["ready"] == pool_views(store)[0].ready == 0
    assert "No controller is running" in run(home, "pool", "scale", POOL, "2")


def test_events_are_filtered_and_old_alerts_leave_the_status(run, home, store):
    now = clock.now()
    record(store, Event(now - 2 * clock.DAY, "alert", "gpu_cordoned", "gpu 1", "old"))
    record(store, Event(now, "info", "engine_ready", "engine 1 (chat)", "ready"))
    record(store, Event(now, "warning", "engine_failed", "engine 1 (chat)", "failed\x1b[2J"))
    record(store, Event(now, "alert", "engineering", "pool code", "new"))

    def messages(*words):
        return [event["message"][:6] for event in json.loads(run(home, "events", "--json", *words))]

    assert messages("-n", "2") == ["failed", "new"]
    assert messages("--severity", "warning") == ["old", "failed", "new"]
    assert messages("--kind", "engine") == messages("--subject", "chat") == ["ready", "failed"]
    assert "\x1b" not in run(home, "events")
    assert [a["message"] for a in json.loads(run(home, "status", "--json"))["alerts"]] == ["new"]
