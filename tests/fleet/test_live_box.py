"""A whole simulated box under load. Each test ends healthy, balanced and with no stray process."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from appliance.client import fleet
from appliance.client.connection import Connection
from appliance.client.controller_process import controller_pid
from appliance.fleet.pool_orders import PoolChange
from appliance.simulator import faults
from appliance.simulator.gpus import clear_faults, inject_xid
from tests.support.box import Box, events
from tests.support.fleet_rig import group_members
from tests.support.steady_load import SteadyLoad
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# The tests' kills follow each other closely enough to pass for a crash loop.
SETTINGS = """
[engines]
stall_seconds = 5
stable_seconds = 0.1
[scaling]
scale_down_seconds = 1
"""


@pytest.fixture(scope="module")
def own_box(tmp_path_factory):
    with Box(
        tmp_path_factory.mktemp("fleet"), "sim-chat", "--simulate", 4, settings=SETTINGS
    ) as box:
        yield box


@pytest.fixture
def box(own_box):
    scale(own_box, 2)
    yield own_box
    scale(own_box, 2)
    own_box.assert_books_balance()
    assert own_box.tenant().chat().is_success
    assert_no_stray_process(own_box)
    assert "Traceback" not in own_box.errors.read_text()


def resize(box, least, most):
    with Connection(box.home) as connection:
        fleet.change_pool(connection, box.model, PoolChange(min_replicas=least, max_replicas=most))


def scale(box, replicas):
    resize(box, replicas, replicas)
    wait_for(lambda: [e["state"] for e in live(box)] == ["ready"] * replicas, "the pool to settle")


def live(box):
    return box.query("SELECT * FROM engines WHERE ended_at IS NULL")


def assert_no_stray_process(box):
    def running(module):
        return {pid for pid, words in box.processes().items() if f"-m {module} " in words}

    pids = {engine["pid"] for engine in live(box)}
    wait_for(lambda: running("appliance.simulator.engine") == pids, "only the listed engines")
    wait_for(lambda: len(running("appliance.fleet.wrapper")) == len(pids), "only their wrappers")


def busy_engine(box):
    query = (
        "SELECT * FROM engines WHERE state = 'ready' AND id IN (SELECT engine_id FROM desk_engines)"
    )
    return wait_for(lambda: box.query(query), "an engine with open requests")[0]


def wait_until_replaced(box, engine):
    """Returns the cause of its failure."""
    query = "SELECT detail FROM engines WHERE id = ? AND state = 'failed'"
    [failed] = wait_for(lambda: box.query(query, engine["id"]), "the engine to fail")
    wait_for(lambda: not group_members(engine["pid"]), "its processes to end")
    wait_for(lambda: len(box.engines()) == 2, "its replacement")
    return failed["detail"]


@contextlib.contextmanager
def controller_killed(box):
    """`up` is frozen meanwhile, so that the controller stays down."""
    os.kill(box.process.pid, signal.SIGSTOP)
    try:
        os.kill(controller_pid(box.home), signal.SIGKILL)
        wait_for(lambda: controller_pid(box.home) is None, "the controller to die")
        yield
    finally:
        adopted = count_events(box, "engine_adopted")
        os.kill(box.process.pid, signal.SIGCONT)
        wait_for(lambda: count_events(box, "engine_adopted") > adopted, "a new controller")


def count_events(box, kind):
    return len(box.query("SELECT 1 FROM events WHERE kind = ?", kind))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda engine: os.kill(engine["pid"], signal.SIGKILL), "SIGKILL"),
        (lambda engine: os.kill(engine["pid"], signal.SIGSTOP), "did not answer"),
        (lambda engine: faults.inject(Path(engine["address"]), pause=True), "made no progress"),
    ],
    ids=["kill -9", "SIGSTOP", "green but stalled"],
)
def test_a_broken_engine_is_replaced_and_its_clients_are_told(box, harm, cause):
    with SteadyLoad(box.tenant()) as load:
        harm(victim := busy_engine(box))
        assert cause in wait_until_replaced(box, victim)
        load.wait_for_whole(8)
    assert "cut" not in load.outcomes


def test_no_request_fails_while_the_controller_is_down_and_engines_are_adopted(box):
    before = box.engines()
    with SteadyLoad(box.tenant()) as load:
        with controller_killed(box):
            status = box.cli("status")
            load.wait_for_whole(24)
        load.wait_for_whole(8)
    assert set(load.outcomes) == {"whole"}
    assert box.engines() == before
    assert status["controller"] == {"pid": None}
    assert [e["pid"] for e in status["engines"] if e["pid"]] == [e["pid"] for e in before]


def test_kill_9_of_an_engine_and_the_controller_together(box):
    with SteadyLoad(box.tenant()) as load:
        victim = busy_engine(box)
        with controller_killed(box):
            os.kill(victim["pid"], signal.SIGKILL)
            wait_for(lambda: not group_members(victim["pid"]), "its wrapper to end its group")
            load.wait_for_whole(8)
            shown = {engine["id"]: engine["state"] for engine in box.cli("status")["engines"]}
        assert shown[victim["id"]] == "failed"
        assert "SIGKILL" in wait_until_replaced(box, victim)
    assert "cut" not in load.outcomes


def test_xid_79_cordons_the_gpu_moves_the_engine_and_tells_the_operator_to_reboot(box):
    with SteadyLoad(box.tenant()) as load:
        victim = busy_engine(box)
        [gpu] = json.loads(victim["gpus"])
        inject_xid(box.home, gpu, 79)
        assert "Xid 79" in wait_until_replaced(box, victim)
        load.wait_for_whole(8)
    assert "cut" not in load.outcomes
    assert all(gpu not in engine["gpus"] for engine in live(box))
    assert any("reboot" in alert["message"].lower() for alert in box.cli("status")["alerts"])
    clear_faults(box.home, gpu)
    wait_for(lambda: box.run("gpu", "uncordon", gpu).returncode == 0, "the GPU to be taken back")


def test_a_scale_down_cuts_no_stream(box):
    scale(box, 3)
    with SteadyLoad(box.tenant(), clients=12, tokens=150) as load:
        wait_for(lambda: len(box.query("SELECT 1 FROM desk_engines")) >= 2, "busy engines")
        scale(box, 1)
    assert set(load.outcomes) == {"whole"}


def test_a_rolling_restart_cuts_no_stream(box):
    old = {engine["id"] for engine in box.engines()}
    with SteadyLoad(box.tenant(), tokens=100) as load:
        busy_engine(box)
        box.cli("pool", "restart", box.model)
        wait_for(lambda: old.isdisjoint(e["id"] for e in live(box)), "every engine to be replaced")
    assert set(load.outcomes) == {"whole"}


def test_a_hundred_requests_wake_one_engine_and_all_are_answered(box):
    tenant = box.tenant()
    scale(box, 0)
    resize(box, 0, 4)
    asleep = "SELECT 1 FROM pools JOIN pool_status ON pool_id = id WHERE can_grow AND wanted = 0"
    wait_for(lambda: box.query(asleep) and not live(box), "the pool to sleep")
    [before] = box.query("SELECT max(id) AS id FROM engines")
    with ThreadPoolExecutor(100) as clients:
        answers = list(clients.map(lambda _: tenant.chat().status_code, range(100)))
    assert answers == [200] * 100
    # Once it serves, the queue may rightly ask for a second.
    first, *others = box.query("SELECT * FROM engines WHERE id > ? ORDER BY id", before["id"])
    assert [engine for engine in others if engine["created_at"] < first["ready_at"]] == []
    wait_for(lambda: not live(box), "the pool to go back to sleep", seconds=120)


def test_a_dedicated_pool_serves_its_tenant_alone_and_drains_when_removed(box):
    owner, other = box.tenant(), box.tenant()
    name = box.cli("pool", "add", box.model, "--tenant", owner.name)["name"]
    wait_for(lambda: len(box.engines()) == 3, "its engine")
    dedicated = box.engines()[-1]["id"]
    with owner.stream(max_tokens=200) as response:
        assert other.chat().is_success
        box.cli("pool", "remove", name)
        assert list(events(response))[-1] == "[DONE]"
    assert owner.chat().is_success
    on_it = [[r["engine_id"] == dedicated for r in t.records()] for t in (owner, other)]
    assert on_it == [[True, False], [False]]


def test_after_a_power_cut_up_waits_for_new_engines_and_not_for_the_old_rows(box):
    old, tenant = box.engines(), box.tenant()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in box.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    box.process.wait()
    box.start()
    assert tenant.chat().is_success
    assert all(engine["id"] > old[-1]["id"] for engine in box.engines())
