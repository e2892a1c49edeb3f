"""The launcher and the wrapper, around a stand-in that has a core process as vLLM does."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from appliance.fleet.diagnosis import cause_of_exit
from appliance.fleet.engine_commands import EngineCommand
from appliance.fleet.local_launcher import LocalLauncher
from appliance.fleet.shutdown import stop_all_engines
from appliance.host.home import Home
from tests.support.fleet_rig import group_members
from tests.support.waiting import wait_for

ENGINE_WITH_A_CORE = """
import json, os, signal, sys
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, lambda *_: any(iter(int, 1)))
    os.close(1), os.close(2)
    while True:
        signal.pause()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(json.dumps(dict(os.environ)), flush=True)
while signal.sigwait([signal.SIGUSR1]):
    print("ValueError: my secret prompt", flush=True)
"""


def launcher_of(home, arguments=(sys.executable, "-S", "-c", ENGINE_WITH_A_CORE)):
    return LocalLauncher(home, lambda *_: EngineCommand(list(arguments), {"LANG": "C.UTF-8"}))


@pytest.fixture
def launched(home):
    launcher = launcher_of(home)
    address = launcher.new_address(1)
    process = launcher.launch(address, None, [])
    wait_for(process.log_tail, "the engine to start")
    # The engine, its core and the dead man's switch.
    wait_for(lambda: process.pid and len(group_members(process.pid)) == 3, "its group")
    # A command line is empty for a moment after `exec`.
    wait_for(lambda: all(map(command_line, group_members(process.pid))), "their command lines")
    yield process, address
    process.end(0)


def wrapper_of(process):
    return os.getsid(process.pid)


@pytest.mark.parametrize("victim", ["engine", "wrapper"])
def test_kill_9_of_either_leaves_no_core_without_any_controller(launched, victim):
    process, _ = launched
    os.kill(process.pid if victim == "engine" else wrapper_of(process), signal.SIGKILL)
    wait_for(lambda: not group_members(process.pid), "the group to end", seconds=20)
    wait_for(lambda: not process.is_running(), "the launcher to notice")
    assert process.exit_status == (-9 if victim == "engine" else None)


def test_a_frozen_group_and_wrapper_are_ended_and_cleared_away(home, launched):
    process, address = launched
    os.kill(wrapper_of(process), signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGSTOP)
    assert process.end(0.05)
    assert not group_members(process.pid)
    assert not Path(address).parent.exists()
    assert launcher_of(home).addresses() == []


def test_what_survives_both_wrapper_and_switch_is_found_by_its_mark(home, launched):
    process, address = launched
    switch = [p for p in group_members(process.pid) if b"/bin/sh" in command_line(p)]
    for pid in (*switch, wrapper_of(process)):
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not process.is_running(), "the wrapper's lock to be freed")
    wait_for(lambda: len(group_members(process.pid)) == 2, "the engine and its core alone")
    assert launcher_of(home).find(address).end(0)
    assert not group_members(process.pid)


def test_a_core_that_computes_is_told_from_one_that_is_frozen(launched):
    process, _ = launched
    members = group_members(process.pid)
    [core] = [pid for pid in members if pid != process.pid and b"fork" in command_line(pid)]
    wait_for(lambda: not Path(f"/proc/{core}/fd/2").exists(), "the core to be set up")
    wait_for(lambda: not process.is_computing(), "the core to rest")
    os.kill(core, signal.SIGUSR2)
    wait_for(process.is_computing, "the core to spin")
    os.kill(core, signal.SIGSTOP)
    wait_for(lambda: not process.is_computing(), "the core to freeze")


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def test_a_reused_pid_is_neither_adopted_nor_ended(home):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        (home.run / "engines").mkdir()
        record = f"wrapper {stranger.pid}\nengine {stranger.pid}\n"
        (home.run / "engines" / "7-abcdef").write_text(record)
        [address] = LocalLauncher(home).addresses()
        assert not LocalLauncher(home).find(address).is_running()
        stop_all_engines(home)
        assert stranger.poll() is None
    assert LocalLauncher(home).addresses() == []


def test_a_copy_of_the_home_has_no_claim_on_the_engines(home, launched, tmp_path):
    process, address = launched
    copy = Home(tmp_path / "copy")
    shutil.copytree(home.root, copy.root, symlinks=True)
    copy.prepare_sockets()
    stop_all_engines(copy)
    assert process.is_running()
    assert len(group_members(process.pid)) == 3
    assert Path(address).parent.exists()


def test_engines_are_stopped_even_when_the_store_is_gone(home, launched):
    process, _ = launched
    home.store.unlink()
    stop_all_engines(home)
    assert not group_members(process.pid)


def test_an_engine_gets_only_its_own_environment_and_no_core_dumps(launched):
    process, _ = launched
    assert set(json.loads(process.log_tail()[0])) == {"LANG", "TOKENBOOTH_ENGINE", "SPT_NOENV"}
    limits = Path(f"/proc/{process.pid}/limits").read_text().splitlines()
    assert [line.split()[4:6] for line in limits if "core file" in line] == [["0", "0"]]


def test_output_is_withheld_once_the_engine_may_serve(launched):
    process, _ = launched
    process.withhold_output()
    os.kill(process.pid, signal.SIGUSR1)
    wait_for(lambda: process.log_tail()[-1].endswith("ValueError"), "the filtered line")
    assert "secret" not in "".join(process.log_tail())


def test_a_missing_program_is_a_lasting_fault_in_plain_words(home):
    launcher = launcher_of(home, ["/nowhere/vllm"])
    process = launcher.launch(launcher.new_address(1), None, [])
    wait_for(lambda: not process.is_running(), "the wrapper to give up")
    fault = cause_of_exit(process.log_tail(), process.exit_status, served=False)
    assert fault.lasting
    assert fault.cause.startswith("cannot run /nowhere/vllm: No such file")
    assert process.end(0)


def test_addresses_are_new_each_time_and_leave_room_for_vllms_own_sockets(tmp_path):
    deepest_folder = Home(Path("/" + "x" * (49 - len("/run/sockets"))))
    assert len(str(deepest_folder.sockets)) == 50
    first, second = (LocalLauncher(deepest_folder).new_address(10**9) for _ in range(2))
    assert first != second
    assert len(str(Path(first).parent / ("u" * 36))) <= 107
