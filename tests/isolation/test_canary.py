"""The canary on a live box, with a short period and engines of two slots."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from appliance.client.connection import Connection
from appliance.client.fleet import change_pool
from appliance.fleet.pool_orders import PoolChange
from appliance.simulator import faults
from appliance.store.database import Store
from tests.support.box import Box
from tests.support.steady_load import SteadyLoad
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SETTINGS = """
[gateway]
workers = 2
[isolation]
canary_seconds = 0.5
canary_stale_seconds = 3
[queue]
wait_seconds = 3000
burst_seconds = 3000
[engines]
stall_seconds = 3000
[scaling]
average_seconds = 1
burst_seconds = 1
step_seconds = 0
scale_down_seconds = 1
idle_seconds = 1
"""


@pytest.fixture(scope="module")
def canary_box(tmp_path_factory):
    with Box(
        tmp_path_factory.mktemp("canary"), "sim-chat", "--simulate", 3, settings=SETTINGS
    ) as box:
        resize(box, 2, 2, profile={"max_sequences": 2})
        yield box


@pytest.fixture
def box(canary_box):
    wait_for(lambda: [e["slots"] for e in canary_box.engines()] == [2, 2], "two small engines")
    yield canary_box
    canary_box.reset_faults()


def resize(box, least, most, **more):
    with Connection(box.home) as admin:
        change_pool(admin, "sim-chat", PoolChange(min_replicas=least, max_replicas=most, **more))


def health(box):
    return box.admin("GET", "/isolation")


def checked_at(box, engine):
    found = box.query("SELECT checked_at FROM canary_results WHERE engine_id = ?", engine["id"])
    return found[0]["checked_at"] if found else 0


def leaked_at(box, engine):
    return box.query("SELECT leaked_at FROM engines WHERE id = ?", engine["id"])[0]["leaked_at"]


def canaries_sent(box, engine):
    sql = "SELECT count(*) AS n FROM requests WHERE arm = 'canary' AND engine_id = ?"
    return box.query(sql, engine["id"])[0]["n"]


def start_leaking(box, engine):
    """Returns once it has been found out, which the first whole round must do."""
    faults.inject(Path(engine["address"]), ignore_salt=True)
    before = canaries_sent(box, engine)
    wait_for(lambda: leaked_at(box, engine), "the canary to find the leak")
    assert canaries_sent(box, engine) - before <= 6 + 3


def has_stopped(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = Path(f"/proc/{pid}/task").iterdir()
        return all("State:\tT" in (thread / "status").read_text() for thread in threads)
    return False


@contextmanager
def controller_stopped(box):
    """Outside a transaction, or the store would stay locked."""
    pid = box.admin("GET", "/status")["controller"]["pid"]
    with Store(box.home.store, wait=30) as store, store.write():
        os.kill(pid, signal.SIGSTOP)
        # Its other threads run on until one takes the signal, and could get the lock meanwhile.
        wait_for(lambda: has_stopped(pid), "each of its threads to stop")
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_it_passes_every_engine_and_bills_nobody(box):
    wait_for(lambda: [e["result"] for e in health(box)["engines"]] == ["passed"] * 2, "passes")
    assert wait_for(lambda: health(box)["salts"], "a sample of salts")["result"] == "passed"
    assert box.query("SELECT DISTINCT tenant_id, cost_nano FROM requests WHERE arm = 'canary'") == [
        {"tenant_id": 0, "cost_nano": 0}
    ]
    assert box.query("SELECT * FROM totals WHERE tenant_id") == []
    said = "Only the same salt hits the cache"
    wait_for(lambda: said in box.run("isolation", "status").stdout, "a status with no stale engine")


def test_a_leak_leaves_rotation_with_no_controller_and_is_replaced_later(box):
    (bad, good), tenant = box.engines(), box.tenant()
    with controller_stopped(box):
        start_leaking(box, bad)
        revision = box.query("SELECT revision FROM box")[0]["revision"]
        wait_for(lambda: box.desk()["applied_revision"] >= revision, "the desk to hear")
        with SteadyLoad(tenant, clients=4, tokens=3) as load:
            load.wait_for_whole(12)
        assert {record["engine_id"] for record in tenant.records()} == {good["id"]}
    [alert] = box.query("SELECT * FROM events WHERE kind = 'canary_failed'")
    assert (alert["severity"], alert["subject"]) == ("alert", f"engine {bad['id']} (sim-chat)")
    wait_for(lambda: bad["id"] in [e["id"] for e in box.engines("stopped")], "it to be stopped")


def test_a_leak_is_found_while_every_slot_is_taken_and_requests_queue(box):
    bad, _ = box.engines()
    waiting = "SELECT count(*) AS n FROM open_requests WHERE engine_id IS NULL"
    with SteadyLoad(box.tenant(), clients=10, tokens=25) as load:
        wait_for(lambda: box.query(waiting)[0]["n"] >= 4, "a queue")
        start_leaking(box, bad)
    assert set(load.outcomes) == {"whole"}
    wait_for(lambda: bad["id"] in [e["id"] for e in box.engines("stopped")], "it to be stopped")


def test_an_engine_that_passes_no_canary_goes_stale_and_delays_no_other(box):
    hung, other = box.engines()
    faults.inject(Path(hung["address"]), pause=True)
    wait_for(lambda: [e["stale"] for e in health(box)["engines"]] == [True, False], "staleness")
    status = box.run("isolation", "status")
    assert (status.returncode, f"engine {hung['id']}" in status.stderr) == (1, True)
    wait_for(lambda: checked_at(box, other) > checked_at(box, hung), "the other's next check")
    faults.reset(Path(hung["address"]))
    wait_for(lambda: not any(e["stale"] for e in health(box)["engines"]), "a pass")


def test_it_neither_keeps_a_pool_up_nor_wakes_it(box):
    resize(box, 0, 2)
    live = "SELECT id FROM engines WHERE ended_at IS NULL"
    wait_for(lambda: not box.query(live), "the pool to scale to zero")
    started, rounds = len(box.query("SELECT id FROM engines")), set()
    wait_for(lambda: rounds.add(checked_at(box, {"id": 0})) or len(rounds) > 4, "more periods")
    assert len(box.query("SELECT id FROM engines")) == started
    resize(box, 2, 2)
