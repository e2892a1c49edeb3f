"""`tokenbooth up`, as someone runs it for the first time and the second."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from appliance.host.home import Home
from appliance.simulator.faults import set_start_faults
from tests.support.box import TOKENBOOTH, Box, Tenant, events
from tests.support.waiting import free_port, wait_for
from tests.support.watching import only_record

pytestmark = pytest.mark.slow


def fails_with_one_line(box, *arguments, **options):
    command = [*TOKENBOOTH, "up", "--home", box.home.root, "--port", str(box.port), *arguments]
    before = box.processes().keys()
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 1, done.stderr
    [line] = [line for line in done.stderr.splitlines() if not line.startswith("[")]
    assert box.processes().keys() <= before
    return line


def test_a_first_run_its_snippets_ctrl_c_and_a_second_run(tmp_path):
    deep = tmp_path / ("deep " * 30) / ("er" * 40)
    deep.mkdir(parents=True)
    box = Box(deep, "--simulate", 4).start(as_json=False)
    try:
        box.model, printed, sockets = "sim-chat", box.output.read_text(), box.home.sockets
        assert "SIMULATED" in printed
        curl = re.search(r"^curl .*?\n\n", printed, re.MULTILINE | re.DOTALL)[0]
        python = re.search(r"^from openai .*?\n\n", printed, re.MULTILINE | re.DOTALL)[0]
        assert b'"content":"' in subprocess.check_output(curl, shell=True)
        assert subprocess.check_output([sys.executable, "-c", python]).strip()
        [key] = set(re.findall(r"sk-[\w-]+", printed))
        trial = Tenant(box, "trial", None, key)
        spent = sum(record["cost_nano"] for record in trial.records())
        balance = box.cli("tenant", "show", "trial")["balance_nano"]
        assert balance == 5 * 10**9 - spent < 5 * 10**9
        assert sockets.stat().st_mode & 0o777 == 0o700
        assert "already running" in fails_with_one_line(box, "--simulate", "4")
        assert box.is_ready()
    finally:
        box.stop()
    assert box.process.returncode == 0
    assert not sockets.exists()
    files = [path for path in box.home.root.rglob("*") if path.is_file()]
    assert not any(key.encode() in path.read_bytes() for path in files)

    with box:
        assert box.welcome["key"] is None
        assert box.cli("tenant", "show", "trial")["balance_nano"] == balance
        assert trial.chat().is_success


def test_stopping_lets_streams_finish_and_then_ends_the_rest_with_an_error(tmp_path):
    with Box(tmp_path, "--simulate", 1, settings="[gateway]\ndrain_seconds = 600\n") as box:
        short, long = box.tenant(), box.tenant()
        box.inject(pause_after_tokens=2, tokens_per_second=20)
        with short.stream(max_tokens=10) as finishing, long.stream(max_tokens=2000) as endless:
            box.process.send_signal(signal.SIGINT)
            wait_for(lambda: not box.is_ready(), "the gateway to stop listening")
            box.inject(pause_after_tokens=None)
            assert [*events(finishing)][-1] == "[DONE]"
            box.process.send_signal(signal.SIGINT)
            assert [*events(endless)][-1]["error"]["code"] == "gateway_restarting"
        assert box.process.wait(60) == 0
        assert only_record(long)["outcome"] == "cut"
        box.assert_books_balance()


def test_ctrl_c_that_is_held_down_still_stops_it_in_order(tmp_path):
    with Box(tmp_path, "--simulate", 1) as box:

        def has_ended():
            box.process.send_signal(signal.SIGINT)
            return box.process.poll() is not None

        wait_for(has_ended, "the box to stop")
        assert box.process.returncode == 0
        assert not box.home.sockets.exists()


def test_after_up_is_killed_outright_the_next_one_adopts_its_engines(tmp_path):
    with Box(tmp_path, "--simulate", 1) as box:
        tenant, engines = box.tenant(), box.engines()
        box.process.kill()
        box.process.wait()
        box.start()
        assert tenant.chat().is_success
        assert box.engines() == engines


def test_a_busy_port(tmp_path):
    box = Box(tmp_path)
    with socket.create_server(("127.0.0.1", box.port), reuse_port=True):
        assert "--port" in fails_with_one_line(box, "--simulate", "1")


def test_no_network(tmp_path):
    nowhere = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "TOKENBOOTH_CACHE": str(tmp_path)}
    assert "network" in fails_with_one_line(Box(tmp_path), env=os.environ | nowhere)


def test_an_unknown_model(tmp_path):
    assert "no model 'nonsense'" in fails_with_one_line(Box(tmp_path), "nonsense")
    assert "sim-chat" in fails_with_one_line(Box(tmp_path), "nonsense", "--simulate", "1")


def test_an_engine_that_cannot_start(tmp_path):
    box = Box(tmp_path)
    folder = box.home.root / "simulated" / "sim-chat"
    folder.mkdir(parents=True)
    set_start_faults(folder, exit_with="out_of_memory")
    assert "memory" in fails_with_one_line(box, "--simulate", "1")
    assert box.query("SELECT * FROM keys") == []


def test_a_lost_or_exposed_master_secret_is_never_replaced(tmp_path, home):
    box = Box(tmp_path)
    assert box.home == home
    assert "is missing" in fails_with_one_line(box, "--simulate", "1")
    home.master_secret.write_bytes(bytes(32))
    home.master_secret.chmod(0o644)
    assert "chmod 600" in fails_with_one_line(box, "--simulate", "1")


def test_a_store_of_a_later_release_is_refused_untouched(tmp_path, home, store):
    store.execute("UPDATE box SET oldest_release = '99.0.0'")
    store.close()
    home.master_secret.write_bytes(bytes(32))
    home.master_secret.chmod(0o600)
    before = home.store.read_bytes()
    assert "99.0.0 or later" in fails_with_one_line(Box(tmp_path), "--simulate", "1")
    assert home.store.read_bytes() == before


def test_a_full_disk(tmp_path):
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=64k tmpfs {tmp_path}"
    if subprocess.run([*small, mount], capture_output=True).returncode:
        pytest.skip("this machine does not allow a private mount")
    up = shlex.join([*TOKENBOOTH, "up", "--port", str(free_port()), "--home", str(tmp_path)])
    done = subprocess.run([*small, f"{mount} && exec {up}"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"tokenbooth: The disk .* is full .*\n", done.stderr)


def test_a_copy_of_a_deep_home_gets_sockets_of_its_own(tmp_path):
    original, copy = (Home(tmp_path / (name * 100)) for name in "ab")
    for home in (original, copy):
        home.prepare()
    original.prepare_sockets()
    (copy.run / "sockets").symlink_to(original.sockets)
    copy.prepare_sockets()
    assert copy.sockets != original.sockets
    copy.remove_sockets()
    assert original.sockets.is_dir()
    original.remove_sockets()
