"""`model gate` on a simulated box whose two GPUs are both in use."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from msgspec import structs

from appliance.client.controller_process import LOCK_NAME
from appliance.errors import Conflict, Invalid, NotFound, Unavailable
from appliance.registry.derived_manifest import DEFAULT_PRICE
from appliance.registry.gate.runs import latest_report
from appliance.registry.simulated_versions import simulated_version
from appliance.simulator.faults import set_start_faults
from appliance.store.database import Store
from tests.support.box import TOKENBOOTH, Box
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SETTINGS = """
[gateway]
workers = 1
[gate]
first_token_ms = 60000
token_ms = 60000
output_tokens = 4
"""
CHECKS = [
    *("digests", "launch", "salt", "running usage", "cached counts", "prompt count", "priority"),
    *("metric names", "capacity", "quantized hardware", "quantized quality", "tool calls"),
    *("reasoning", "speculation", "price"),
]
_versions = itertools.count(1)


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    with Box(folder, "sim-chat", "--simulate", 2, settings=SETTINGS) as box:
        box.inject(tokens_per_second=2000)
        yield box


def stage(box, name="sim-chat", profile=None, *, priced=True, **faults):
    """Returns the new version's label and folder."""
    version = f"v{next(_versions)}"
    new = simulated_version(box.home, "sim-chat", version, {"max_sequences": 4} | (profile or {}))
    price = new.manifest.price if priced else DEFAULT_PRICE
    manifest = structs.replace(new.manifest, name=name, price=price)
    box.admin("POST", "/models", structs.replace(new, manifest=manifest))
    set_start_faults(Path(new.folder), **{"tokens_per_second": 1000} | faults)
    return f"{name}@{version}", Path(new.folder)


def ended(box, run):
    def look():
        try:
            report = box.admin("GET", f"/gates/{run['id']}")
        except Unavailable:
            return None
        return report if report["ended_at"] else None

    return wait_for(look, "the gate to end", 100)


def gate(box, label, **order):
    return ended(box, box.admin("POST", "/gates", {"model": label, **order}))


def outcomes(report):
    return {found["check"]: found["outcome"] for found in report["checks"]}


def finding(report, check):
    return next(found for found in report["checks"] if found["check"] == check)


def row(box, label):
    return box.query("SELECT * FROM models WHERE name || '@' || version = ?", label)[0]


def engines(box, label):
    live = """SELECT engines.* FROM engines JOIN pools ON pools.id = pool_id
              WHERE model_id = ? AND ended_at IS NULL"""
    return box.query(live, row(box, label)["id"])


def assert_nothing_is_left(box, label):
    version = row(box, label)
    assert version["state"] == "staging"
    assert not box.query("SELECT 1 FROM pools WHERE enabled AND model_id = ?", version["id"])
    wait_for(lambda: not engines(box, label), "its engine to stop")
    assert not box.query("SELECT 1 FROM measured_limits WHERE model_id = ?", version["id"])


def audited(box, action):
    return box.query("SELECT * FROM audit WHERE action = ? ORDER BY id", action)


def test_a_first_version_is_refused_unpriced_and_then_serves_at_its_measured_limit(box):
    # A cache of 1,024 tokens holds three of the sweep's requests, where the profile allows four.
    small = {"context_length": 1024, "kv_cache_bytes": 2**27}
    label, _ = stage(box, "fresh", small, priced=False)
    tenant = box.tenant()
    with pytest.raises(Conflict, match="Not even an override goes live unpriced"):
        box.admin("POST", "/gate/override", {"model": label, "reason": "in a hurry"})
    refused = gate(box, label)
    assert [check for check, outcome in outcomes(refused).items() if outcome == "failed"] == [
        "price"
    ]
    assert "tokenbooth price set fresh" in finding(refused, "price")["fix"]
    assert tenant.chat(model="fresh").status_code == 404
    assert_nothing_is_left(box, label)

    box.cli("price", "set", "fresh", "--input", "1", "--cached", "0.5", "--output", "2")
    report = box.cli("model", "gate", "fresh", "--prompt-tokens", 300)
    assert (report["state"], list(outcomes(report))) == ("passed", CHECKS)
    assert report["capacity"]["measured"] == 3
    assert [engine["slots"] for engine in engines(box, label)] == [3]
    box.wait_until_applied()
    answer = tenant.chat(model="fresh")
    assert (answer.status_code, answer.headers["x-model-version"]) == (200, report["version"])

    # A later engine gets the same limit, and is held to the report's golden answer.
    [first] = engines(box, label)
    os.killpg(first["pid"], signal.SIGKILL)
    later = wait_for(
        lambda: [e for e in engines(box, label) if e["id"] > first["id"] and e["slots"]], "another"
    )
    assert later[0]["slots"] == 3
    [golden] = box.query("SELECT * FROM golden_answers WHERE model_id = ?", row(box, label)["id"])
    assert json.loads(golden["answer"]) == report["golden"]
    assert box.cli("model", "gate", label, "--report") == report

    # The operator's own figure wins, even where it is the manifest's.
    box.cli("pool", "set", "fresh", "--profile", "max_sequences=4", "--allow-downtime")
    wait_for(lambda: [e["slots"] for e in engines(box, label)] == [4], "the operator's limit")
    box.admin("POST", "/model/retire", {"model": label, "force": True})


def test_a_full_box_says_what_to_run_and_then_lends_a_gpu(box):
    label, _ = stage(box, profile={"kv_dtype": "fp8", "speculative": True})
    box.cli("pool", "set", "sim-chat", "--min", 2)
    wait_for(lambda: len(engines(box, "sim-chat@simulated")) == 2, "a full box")
    refused = box.run("model", "gate", label)
    assert refused.returncode == 1
    assert "run `tokenbooth pool set sim-chat --min 1`" in refused.stdout
    assert_nothing_is_left(box, label)

    wait_for(lambda: len(box.engines()) == 2, "both engines to be ready")
    box.inject(tokens_per_second=10)
    tenant = box.tenant()
    with contextlib.ExitStack() as streams:
        # More than one engine's worth of work, so that the pool would keep both.
        for _ in range(12):
            streams.enter_context(tenant.stream(n=8, max_tokens=2000))
        box.cli("pool", "set", "sim-chat", "--min", 1)
        run = box.admin("POST", "/gates", {"model": label})
        wait_for(lambda: "to drain" in box.admin("GET", f"/gates/{run['id']}")["note"], "a drain")
        box.inject(tokens_per_second=2000)
    report = ended(box, run)
    assert "borrowed from sim-chat" in finding(report, "launch")["summary"]
    assert set(outcomes(report).values()) == {"passed"}, report
    assert row(box, label)["state"] == "live"
    assert f"tokenbooth rollout start {label}" in report["note"]
    assert tenant.chat().headers["x-model-version"] == "simulated"
    wait_for(lambda: not engines(box, label), "its GPU to be given back")


def test_a_flipped_byte_fails_the_digests_and_nothing_is_launched(box):
    label, folder = stage(box)
    damaged = bytearray((folder / "tokenizer.json").read_bytes())
    damaged[100] ^= 1
    (folder / "tokenizer.json").write_bytes(damaged)
    report = gate(box, label)
    assert (report["state"], outcomes(report)["launch"]) == ("failed", "not_run")
    assert "tokenizer.json" in finding(report, "digests")["summary"]
    assert not box.query("SELECT 1 FROM pools WHERE model_id = ?", row(box, label)["id"])


def test_an_engine_that_cannot_start_fails_the_launch(box):
    label, _ = stage(box, exit_with="out_of_memory")
    report = gate(box, label)
    assert (outcomes(report)["launch"], outcomes(report)["salt"]) == ("failed", "not_run")
    assert "memory" in finding(report, "launch")["summary"]
    assert_nothing_is_left(box, label)


def test_an_engine_that_ignores_the_salt_fails_the_launch(box):
    label, _ = stage(box, ignore_salt=True)
    assert "it ignores the salt" in finding(gate(box, label), "launch")["summary"]
    assert_nothing_is_left(box, label)


def test_a_failed_run_leaves_no_golden_answer_for_the_next(box):
    label, _ = stage(box, profile={"kv_dtype": "fp8"}, wrong_answer=True, ignore_priority=True)
    assert gate(box, label)["note"].startswith("It failed on priority, quantized quality.")
    assert_nothing_is_left(box, label)
    assert not box.query("SELECT 1 FROM golden_answers WHERE model_id = ?", row(box, label)["id"])


def test_ctrl_c_ends_the_run_and_a_second_run_is_refused_meanwhile(box):
    label, _ = stage(box, start_delay=600)
    command = [*TOKENBOOTH, "--home", box.home.root, "model", "gate", label]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("digests" in line for line in process.stdout)
            wait_for(lambda: engines(box, label), "its engine")
            for path, more in (("/gates", {}), ("/gate/override", {"reason": "why"})):
                with pytest.raises(Conflict, match="in the gate already"):
                    box.admin("POST", path, {"model": label, **more})
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert_nothing_is_left(box, label)


def test_a_controller_that_dies_leaves_no_staging_pool(box):
    label, _ = stage(box, start_delay=600)
    run = box.admin("POST", "/gates", {"model": label})
    wait_for(lambda: any(engine["pid"] for engine in engines(box, label)), "its engine")
    os.kill(int(box.home.lock(LOCK_NAME).read_text()), signal.SIGKILL)
    assert ended(box, run)["state"] == "interrupted"
    assert_nothing_is_left(box, label)


def test_an_override_needs_a_reason_and_is_audited(box):
    label, _ = stage(box, "hurried")
    with pytest.raises(Invalid, match="needs a reason"):
        box.admin("POST", "/gate/override", {"model": label, "reason": " "})
    with Store(box.home.store) as store, pytest.raises(NotFound, match="not been through"):
        latest_report(store, label)
    assert box.cli("model", "gate", label, "--override", "tried elsewhere")["state"] == "overridden"
    assert "tried elsewhere" in str(audited(box, "model.override")[-1])
    wait_for(lambda: any(e["state"] == "ready" for e in engines(box, label)), "its engine")
    assert box.tenant().chat(model="hurried").status_code == 200
    box.admin("POST", "/model/retire", {"model": label, "force": True})


def test_bad_orders_are_refused_before_anything_starts(box):
    label, _ = stage(box)
    stage(box)
    for error, words, order in [
        (Invalid, "token_ms", {"model": label, "token_ms": 0}),
        (Invalid, "Name a version", {"model": "sim-chat"}),
        (Conflict, "is live", {"model": "sim-chat@simulated"}),
        (Conflict, "reference must be live", {"model": label, "reference": label}),
        (NotFound, "no version", {"model": "sim-chat@nope"}),
    ]:
        with pytest.raises(error, match=words):
            box.admin("POST", "/gates", order)
    assert not box.query("SELECT 1 FROM gate_runs WHERE ended_at IS NULL")
