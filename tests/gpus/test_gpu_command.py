"""`tokenbooth gpu`, on a live simulated box."""

import json

import pytest

from appliance.client import gpus
from appliance.client.connection import Connection
from appliance.errors import Forbidden
from appliance.simulator.gpus import clear_faults, inject_faults
from tests.support.box import Box
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    settings = "[gateway]\nworkers = 1\n[gpus]\npoll_seconds = 0.1\n"
    with Box(
        tmp_path_factory.mktemp("gpus"), "sim-chat", "--simulate", 4, settings=settings
    ) as box:
        yield box


def a_busy_gpu(box):
    wait_for(lambda: len(box.engines()) >= 2, "two ready engines")
    return json.loads(box.engines()[0]["gpus"])[0]


def test_the_list_shows_engines_and_where_readings_come_from(live):
    uuid = a_busy_gpu(live)
    wait_for(lambda: live.admin("GET", f"/gpus/{uuid}")["standing"] == "usable", "its check")
    listed = live.cli("gpu", "list")
    [busy] = [gpu for gpu in listed["gpus"] if gpu["uuid"] == uuid]
    assert (listed["source"], len(listed["gpus"])) == ("simulated", 4)
    assert (busy["pool"], busy["health"], busy["reading"]["busy_percent"]) == (
        "sim-chat",
        "ok",
        None,
    )
    assert busy["sources"][0]["at"].endswith("Z")
    text = live.run("gpu", "list").stdout
    assert (text.count("Simulated GPU"), text.count(" s ago")) == (4, 4)
    assert "unknown" in live.run("gpu", "show", uuid).stdout


def test_a_cordon_keeps_the_engine_and_a_drain_moves_it(live):
    uuid = a_busy_gpu(live)
    cordoned = live.cli("gpu", "cordon", uuid, "--reason", "loud fan")
    assert (cordoned["standing"], cordoned["engine"] is None) == ("cordoned", False)
    assert "loud fan" in live.run("gpu", "list").stdout
    drained = live.cli("gpu", "drain", cordoned["index"], "--wait")
    assert (drained["standing"], drained["engine"]) == ("evacuate", None)
    assert a_busy_gpu(live) != uuid
    assert live.cli("gpu", "uncordon", uuid)["standing"] == "unproven"
    audited = live.query("SELECT action FROM audit WHERE subject = ? ORDER BY id", f"gpu {uuid}")
    assert [row["action"] for row in audited] == ["gpu.cordon", "gpu.drain", "gpu.uncordon"]


def test_a_lost_gpu_loses_its_engine_and_cannot_be_uncordoned(live):
    uuid = a_busy_gpu(live)
    inject_faults(live.home, uuid, lost=True)
    wait_for(lambda: a_busy_gpu(live) != uuid, "the engine to move")
    refused = live.run("gpu", "uncordon", uuid)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "Reboot" in refused.stderr
    clear_faults(live.home, uuid)
    wait_for(lambda: not live.admin("GET", f"/gpus/{uuid}")["troubles"], "the GPU to be back")
    assert live.cli("gpu", "uncordon", uuid)["standing"] == "unproven"


def test_a_release_returns_once_it_holds(live):
    assert live.cli("gpu", "release")["released_until"]
    assert live.tenant().chat().is_success
    assert live.cli("gpu", "release", "--seconds", 0)["released_until"] is None


def test_only_an_admin_gives_orders(live):
    token = live.admin("POST", "/operators", {"name": "viewer", "role": "read-only"})["token"]
    with Connection(live.home, token) as connection:
        assert len(gpus.list_gpus(connection).gpus) == 4
        for order in (gpus.cordon_gpu, gpus.drain_gpu, gpus.uncordon_gpu, gpus.release_driver):
            with pytest.raises(Forbidden):
                order(connection, 0)
