"""From a hub name to a tenant's answer, through the gate, on real vLLM."""

import json
import subprocess

import pytest

from tests.support.box import TOKENBOOTH
from tests.support.waiting import wait_for

NAME = "gated-smollm"


@pytest.mark.vllm
@pytest.mark.timeout(1800)
def test_a_model_is_added_by_name_gated_and_served(real_box):
    box, tenant = real_box, real_box.tenant()
    [before] = box.engines()
    added = ("--name", NAME, "--accept-licence", "--profile", "max_sequences=2")
    box.cli("model", "add", "HuggingFaceTB/SmolLM2-135M-Instruct", *added)
    try:
        assert tenant.chat(model=NAME).status_code == 404
        command = [*TOKENBOOTH, "--home", box.home.root, "model", "gate", NAME, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        idle = {"quantized hardware", "quantized quality", "reasoning", "speculation"}
        for found in report["checks"]:
            assert found["outcome"] == ("not_applicable" if found["check"] in idle else "passed")
        assert box.engines(model=NAME)[-1]["slots"] == report["capacity"]["measured"] == 2
        assert report["capacity"]["formula"]["kv_tokens"] == 11_650
        answer = tenant.chat(model=NAME)
        assert (answer.status_code, answer.headers["x-model-version"]) == (200, report["version"])
        assert answer.json()["choices"][0]["message"]["content"]
    finally:
        box.admin("POST", "/model/retire", {"model": NAME, "force": True})
        live = "SELECT id FROM engines WHERE ended_at IS NULL"
        wait_for(lambda: box.query(live) == [{"id": before["id"]}], "its engine to stop", 120)
