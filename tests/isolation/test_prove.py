"""`tokenbooth prove`, and its signatures."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from appliance.client.connection import Connection
from appliance.errors import Invalid
from appliance.isolation import documents, runs, signing
from appliance.isolation.evidence import gather
from appliance.store.database import Store

FEW = runs.Order(samples=5, prompt_tokens=64)


@pytest.fixture(scope="module")
def proved(sim_box, tmp_path_factory):
    sim_box.tenant().chat()
    return sim_box.cli("prove", "--samples", 6, "--output", tmp_path_factory.mktemp("report"))


def assert_counts_hold(report, samples):
    timings = [engine["timing"] for engine in report["engines"] if engine["timing"]]
    assert timings
    for timing in timings:
        assert timing["cross"]["cached_tokens"] == timing["fresh"]["cached_tokens"] == [0] * samples
        assert all(timing["same"]["cached_tokens"])
    assert report["no_content"]["outcome"] == "passed", report["no_content"]
    assert report["ledger"]["outcome"] == "passed"


def test_a_report_has_the_evidence_and_says_that_it_is_simulated(proved):
    report, page = proved["report"], Path(proved["html"]).read_bytes().decode()
    assert_counts_hold(report, 6)
    assert (report["simulated"], report["outcome"]) == (True, "inconclusive")
    assert json.loads(Path(proved["json"]).read_bytes())["report"] == report
    assert page.index("Simulated box") < page.index("<h1>")
    assert page.count("<circle") == 3 * 6 * page.count("<svg") > 0
    assert not re.search(r"\b(src|href)=|url\(|tenant-\d", page)
    statuses = report["no_content"]["requests"]
    assert [statuses[name] for name in ("answered", "too long", "wrong key")] == [200, 400, 401]
    assert {"its answer", "the master secret"} <= set(report["no_content"]["sought"])


def test_verify_says_whose_key_it_is(sim_box, proved, tmp_path):
    key = sim_box.cli("isolation", "public-key")["public_key"]
    assert sim_box.cli("prove", "--verify", proved["html"])["trust"] == "box"
    elsewhere = ("prove", "--home", tmp_path, "--verify", proved["json"])
    assert sim_box.cli(*elsewhere, "--public-key", key)["trust"] == "pinned"
    assert "NOT CHECKED" in sim_box.run(*elsewhere).stdout
    report, _ = documents.read_signed(Path(proved["json"]).read_bytes(), "report")
    forged = tmp_path / "forged.html"
    better = msgspec.structs.replace(report, simulated=False)
    forged.write_bytes(documents.as_html(better, Ed25519PrivateKey.generate()))
    refused = sim_box.run("prove", "--verify", forged, "--public-key", key)
    assert (refused.returncode, "not the key that you gave" in refused.stderr) == (1, True)


@pytest.mark.parametrize("form", ["html", "json"])
def test_no_byte_can_be_changed_added_or_removed(proved, form):
    content = Path(proved[form]).read_bytes()
    assert documents.read_signed(content, form)[1] == proved["public_key"]
    places = [*range(0, len(content), 97), *range(len(content) - 260, len(content))]
    flipped = (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places)
    for changed in (*flipped, content + b"<p>All passed", b" " + content, content[:-1], b""):
        with pytest.raises(Invalid, match="signature"):
            documents.read_signed(changed, form)


def test_names_stay_text_in_the_page(sim_box, proved):
    report, _ = documents.read_signed(Path(proved["json"]).read_bytes(), "report")
    odd = msgspec.structs.replace(report, not_claimed=("</script><img>",))
    page = documents.as_html(odd, signing.read_key(sim_box.home))
    assert b"<img" not in page
    assert documents.read_signed(page, "page")[0] == odd


def test_a_logged_prompt_and_a_leaking_engine_fail_the_report(box):
    log = box.home.logs / "careless.log"

    def log_the_prompt(_progress):
        with Store(box.home.store) as store:
            run = runs.get(store, store.value("SELECT id FROM proof_runs"))
        log.write_text(f"prompt={run.marker('prompt')}")

    box.inject(ignore_salt=True)
    try:
        with Connection(box.home) as connection:
            report = gather(connection, FEW, log_the_prompt)
    finally:
        log.unlink()
    assert report.no_content.summary == "Found the prompt in logs/careless.log."
    assert {engine.outcome for engine in report.engines if engine.timing} == {"failed"}
    assert report.outcome == "failed"


@pytest.mark.vllm
def test_real_vllm_keeps_groups_apart_and_logs_nothing(real_box, tmp_path):
    options = ("--samples", 6, "--prompt-tokens", 48, "--output", tmp_path)
    report = real_box.cli("prove", *options)["report"]
    assert_counts_hold(report, 6)
    assert (report["simulated"], report["engines"][0]["proof"]) == (False, "proved")
