"""The main process of an engine's unit, run here without systemd."""

import json
import subprocess
import sys

from appliance.fleet.unit_wrapper import LAUNCH_FILE


def run_wrapper(home, command):
    """Its status, its record and its log."""
    folder, records = home / "run/sockets/1", home / "run/engines"
    for each in (folder, records):
        each.mkdir(parents=True, exist_ok=True)
    for each in (folder / "starting", records / "1", records / "1.log"):
        each.touch()
    (folder / LAUNCH_FILE).write_text(json.dumps({"command": command, "environment": {}}))
    wrapper = [sys.executable, "-m", "appliance.fleet.unit_wrapper", home, "1"]
    status = subprocess.run(wrapper, capture_output=True).returncode
    record = dict(line.split() for line in (records / "1").read_text().splitlines())
    return status, record, (records / "1.log").read_text()


def test_an_engine_runs_once_in_its_folder_and_its_end_is_recorded(tmp_path):
    command = ["/bin/sh", "-c", "echo $$ >> pid; exit 3"]
    status, record, _ = run_wrapper(tmp_path, command)
    assert (status, record["exit"]) == (1, "3")
    assert run_wrapper(tmp_path, command)[:2] == (0, record)
    assert (tmp_path / "run/sockets/1/pid").read_text().split() == [record["engine"]]


def test_the_log_says_why_an_engine_cannot_run(tmp_path):
    status, record, log = run_wrapper(tmp_path, [str(tmp_path / "vllm")])
    assert (status, list(record)) == (1, ["wrapper"])
    assert log.startswith(f"tokenbooth: cannot run {tmp_path}/vllm: ")
