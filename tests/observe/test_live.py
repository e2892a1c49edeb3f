"""A real gateway and controller on simulated engines, with the alerts' windows shortened."""

import base64
import hmac
import json
import re
import sqlite3
from contextlib import closing

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from appliance.simulator.gpus import clear_faults, inject_xid
from tests.support.box import Box
from tests.support.shared_data import ROOT
from tests.support.slo_rig import receiving
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SETTINGS = """
[gateway]
workers = 1
[slo]
speed_up = 360
[alerts]
degraded_seconds = 1
heartbeat_seconds = 1
[telemetry]
metrics_port = 0
"""


@pytest.fixture(scope="module")
def hook():
    with receiving() as server:
        yield server


@pytest.fixture(scope="module")
def box(tmp_path_factory, hook):
    with Box(tmp_path_factory.mktemp("slo"), "sim-chat", "--simulate", 2, settings=SETTINGS) as box:
        # So that a busy machine is no incident.
        box.admin("POST", "/slo/objectives", {"first_token_seconds": 60, "per_token_seconds": 60})
        hook.secret = box.cli("alert", "route", "set", "ops", "--url", hook.url)["secret"]
        yield box


def heard(hook, kind, name):
    def find():
        for headers, body in hook.taken:
            message = json.loads(body)
            if (message["type"], message["data"].get("name")) == (kind, name):
                signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
                digest = hmac.digest(base64.b64decode(hook.secret[6:]), signed, "sha256")
                assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
                return message["data"]
        return None

    return wait_for(find, f"{kind} of {name}", 120)


def test_failures_page_a_receiver_are_explained_and_resolve(box, hook):
    tenant = box.tenant()
    box.inject(tokens_per_second=2000)
    assert tenant.chat().is_success
    box.inject(error_after_tokens=1)
    failed = [tenant.chat() for _ in range(24)][-1]
    box.reset_faults()
    alert = heard(hook, "alert.firing", "availability_burn")
    assert re.search(
        r"1\. engine: \d+ of \d+ requests failed", box.run("explain", alert["id"]).stdout
    )
    assert "engine failed" in box.cli("explain", failed.headers["x-request-id"])["title"]
    heard(hook, "alert.resolved", "availability_burn")
    printed = box.run("slo").stdout
    assert printed.startswith("A drill")
    assert re.search(r"availability +99.5% served +4.00% +-19,100%", printed)


def test_metrics_have_the_requests_and_the_engines_series(box):
    assert box.tenant().chat().is_success
    url = box.admin("GET", "/slo")["metrics_url"]

    def scraped():
        families = text_string_to_metric_families(httpx.get(url, trust_env=False, timeout=60).text)
        samples = {sample.name: sample for family in families for sample in family.samples}
        return {"tokenbooth_requests_total", *of_engines} <= samples.keys() and samples

    dashboard = (ROOT / "systemd" / "grafana-dashboard.json").read_text()
    of_engines = set(re.findall(r"vllm:\w+", dashboard))
    samples = wait_for(scraped, "the request to be tallied, and the engines to be read")
    for name in of_engines:
        assert samples[name].labels["pool"] == "sim-chat"
        assert int(samples[name].labels["engine"]) in [engine["id"] for engine in box.engines()]
    wait_for(lambda: box.query("SELECT 1 FROM engine_preemptions"), "the engines' preemptions")


def test_a_test_alert_and_the_heartbeat_arrive(box, hook):
    box.admin("POST", "/alert-routes/monitor", {"url": hook.url, "shape": "heartbeat"})
    wait_for(lambda: any(b'"heartbeat"' in body for _, body in hook.taken), "a heartbeat")
    box.admin("DELETE", "/alert-routes/monitor")
    assert box.cli("alert", "test") == [{"route": "ops", "delivered": True, "trouble": None}]
    heard(hook, "alert.resolved", "test")


def test_the_alert_on_a_store_that_takes_no_writes_gets_out(box, hook):
    with closing(sqlite3.connect(box.home.store, timeout=60, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert "locked" in heard(hook, "alert.firing", "store_degraded")["summary"]
        assert "store_degraded" in [alert["name"] for alert in box.admin("GET", "/alerts")]
    heard(hook, "alert.resolved", "store_degraded")


def test_a_gpu_fault_pages_until_the_gpu_is_taken_back(box, hook):
    [gpu] = json.loads(box.engines()[0]["gpus"])
    inject_xid(box.home, gpu, 79)
    alert = heard(hook, "alert.firing", "gpu_fault")
    explained = box.cli("explain", alert["id"])
    assert (explained["causes"][0]["cause"], explained["pool"]) == ("gpu", "sim-chat")
    clear_faults(box.home, gpu)
    wait_for(lambda: box.run("gpu", "uncordon", gpu).returncode == 0, "the GPU to be taken back")
    heard(hook, "alert.resolved", "gpu_fault")
