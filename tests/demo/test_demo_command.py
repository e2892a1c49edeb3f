"""`tokenbooth demo` as a process: what it shows, and that it leaves nothing behind."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import termios
from pathlib import Path

import httpx
import pytest

from tests.support.box import TOKENBOOTH
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(600)


def processes_in(folder):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.fsencode(folder) in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
    return found


@contextlib.contextmanager
def running(folder, *command, **streams):
    """Its temporary home is in `folder`."""
    environment = os.environ | {"TMPDIR": str(folder), "TERM": "xterm-256color"}
    environment.pop("TOKENBOOTH_HOME", None)
    with subprocess.Popen(command, env=environment, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_leaves_nothing(process, folder):
    assert process.wait(120) == 0
    assert processes_in(folder) == []
    assert list(folder.glob("tokenbooth-demo-*")) == []


@pytest.mark.slow
def test_with_no_terminal_it_says_where_it_is_and_serves_until_interrupted(tmp_path):
    with running(tmp_path, *TOKENBOOTH, "demo", "--json", stdout=subprocess.PIPE) as process:
        lines = []
        while (line := process.stdout.readline()) not in (b"}\n", b""):
            lines.append(line)
        where = json.loads(b"".join([*lines, line]))
        headers = {"authorization": f"Bearer {where['keys']['codewombat']}"}
        listed = httpx.get(
            f"{where['url']}/v1/models", headers=headers, trust_env=False, timeout=60
        )
        assert "sim-chat" in [model["id"] for model in listed.json()["data"]]
        assert Path(where["home"]).parent == tmp_path
        assert processes_in(tmp_path)
        process.send_signal(signal.SIGINT)
        assert_leaves_nothing(process, tmp_path)


@pytest.mark.slow
def test_a_key_starts_an_incident_and_closing_the_terminal_stops_everything(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 160))
    shown = bytearray()

    def see(*texts):
        def is_shown():
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 65536))
            return any(text.encode() in shown for text in texts)

        wait_for(is_shown, texts, 240)

    command = ["setsid", "--ctty", *TOKENBOOTH, "demo"]
    with running(tmp_path, *command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        see("alerts 120×")
        os.write(ours, b"i")
        see("A GPU fault")
        os.write(ours, b"\x1b[B\x1b[B\r")
        # Its Xid and its loss race to be the alert's text.
        see("Xid 79", "lost the GPU")
        os.close(ours)
        assert_leaves_nothing(process, tmp_path)


def test_a_folder_that_is_in_use_is_left_alone(tmp_path):
    (tmp_path / "control.db").write_text("real")
    done = subprocess.run([*TOKENBOOTH, "demo", "--home", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "is not empty" in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["control.db"]
