"""The NVML module, through the real binding, over the stand-in library."""

import os
import subprocess
import sys
import threading

import pynvml
import pytest

from appliance.errors import Unavailable
from appliance.fleet.gpu_facts import DriverBroken, Gpu, Reading
from appliance.fleet.gpus import discover_gpus
from appliance.fleet.nvml import Nvml
from tests.support.nvml_stand_in import (
    GIB,
    LOST,
    MISMATCH,
    NOT_LOADED,
    RESET_REQUIRED,
    UNKNOWN,
    uuid_of,
)
from tests.support.shared_data import ROOT
from tests.support.waiting import wait_for


def opened(driver, count=1):
    driver.plug(count)
    nvml = Nvml()
    nvml.inventory()
    return nvml


def test_mixed_models_are_each_described(driver, home):
    driver.plug(2)
    driver.set(1, name="NVIDIA L40S", memory=(48 * GIB, 0, 0), capability=(8, 9), mig=None)
    first, second = discover_gpus(home)
    assert (first.uuid, first.memory_bytes, first.compute_capability) == (
        uuid_of(0),
        80 * GIB,
        (9, 0),
    )
    assert second == Gpu(
        uuid=uuid_of(1),
        index=1,
        name="NVIDIA L40S",
        memory_bytes=48 * GIB,
        compute_capability=(8, 9),
        domain=1,
    )


def test_the_binding_finds_the_library_by_its_name(driver, home):
    driver.plug(3)
    script = (
        "import sys; from appliance.fleet.gpus import discover_gpus;"
        "from appliance.host.home import Home; print(len(discover_gpus(Home.find(sys.argv[1]))))"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(driver.folder)}
    command = [sys.executable, "-c", script, home.root]
    assert subprocess.check_output(command, env=environment, cwd=ROOT) == b"3\n"


@pytest.mark.parametrize(
    ("peers", "domains"),
    [
        pytest.param([range(4)] * 4, [0, 0, 0, 0], id="NVSwitch"),
        pytest.param([[2], [3], [0], [1]], [0, 1, 0, 1], id="bridged pairs"),
        pytest.param([[1, 3], [0, 2], [1, 3], [0, 2]], [0, 0, 2, 2], id="a ring is no one domain"),
        pytest.param([[]] * 4, [0, 1, 2, 3], id="PCIe only"),
        pytest.param([None] * 4, [0, 1, 2, 3], id="not supported"),
    ],
)
def test_domains(driver, peers, domains):
    driver.plug(4)
    for index, reached in enumerate(peers):
        driver.set(index, nvlink=reached)
    assert [gpu.domain for gpu in Nvml().inventory()] == domains


def test_mig_counts_once_it_is_on_and_may_hide_the_memory(driver):
    driver.plug(2)
    driver.set(0, mig=(0, 1))
    driver.set(1, mig=(1, 1), memory="!4")
    assert [gpu.mig for gpu in Nvml().inventory()] == [False, True]


def test_a_reading_has_every_value_in_our_units(driver):
    nvml = opened(driver)
    driver.set(0, memory=(80 * GIB, GIB, 3 * GIB), ecc=(5, 2), rows=(9, 4, 1, 0), throttles=0x65)
    assert nvml.read(uuid_of(0), None) == Reading(
        recovery="none",
        used_bytes=3 * GIB,
        busy_percent=12,
        celsius=41,
        slowdown_celsius=89,
        watts=71.5,
        limit_watts=700,
        throttles=("power cap", "heat"),
        corrected_ecc=5,
        uncorrected_ecc=2,
        remapped_rows=4,
        remap_pending=True,
        remap_failed=False,
        foreign_pids=(),
    )


@pytest.mark.parametrize("driver", ["old"], indirect=True)
def test_an_old_driver_is_read_through_its_old_calls(driver):
    nvml = opened(driver)
    driver.set(0, throttles=0x80, retirement_pending=1, pids=[77])
    reading = nvml.read(uuid_of(0), None)
    assert (reading.celsius, reading.throttles) == (41, ("power brake",))
    assert (reading.used_bytes, reading.foreign_pids) == (GIB // 2, (77,))
    assert (reading.remap_pending, reading.remap_failed, reading.recovery) == (True, None, None)


@pytest.mark.parametrize("answer", [None, "!4", UNKNOWN])
def test_what_cannot_be_read_is_unknown_and_the_gpu_is_not_lost(driver, answer):
    nvml = opened(driver)
    keys = "load celsius thresholds milliwatts limit_milliwatts throttles ecc rows recovery pids"
    driver.set(0, **dict.fromkeys(keys.split(), answer))
    assert nvml.read(uuid_of(0), None) == Reading(used_bytes=0)


@pytest.mark.parametrize("key", ["all", "milliwatts", "pids"])
def test_a_lost_gpu_is_lost_whichever_call_says_so(driver, key):
    nvml = opened(driver)
    driver.set(0, **{key: LOST})
    assert nvml.read(uuid_of(0), None) == Reading(lost=True)
    driver.set(0, **{key: RESET_REQUIRED})
    assert nvml.read(uuid_of(0), None) == Reading(recovery="reset")


def test_a_gpu_that_fails_every_call_gives_no_reading(driver):
    nvml = opened(driver)
    driver.set(0, all=UNKNOWN)
    with pytest.raises(Unavailable):
        nvml.read(uuid_of(0), None)


def test_recovery_actions(driver):
    nvml = opened(driver)

    def action(number, status=0):
        driver.set(0, recovery=(number, status))
        return nvml.read(uuid_of(0), None).recovery

    named = ["none", "reset", "reboot", "reset", "reset", "none", "reset", "reboot", None]
    assert [action(number) for number in range(9)] == named
    assert action(1, status=3) is None


def test_a_process_is_foreign_unless_it_is_in_the_engines_group(driver):
    nvml = opened(driver)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as engine:
        driver.set(0, pids=[engine.pid, os.getpid()])
        assert nvml.read(uuid_of(0), engine.pid).foreign_pids == (os.getpid(),)
        assert set(nvml.read(uuid_of(0), None).foreign_pids) == {engine.pid, os.getpid()}


def test_xids_name_their_gpu_even_once_it_is_lost(driver):
    nvml = opened(driver, 2)
    driver.set(1, all=LOST)
    driver.raise_xid(1, 79)
    driver.raise_xid(0, 13)
    assert nvml.take_xids() == [(uuid_of(1), 79), (uuid_of(0), 13)]
    assert nvml.take_xids() == []


def test_a_gpu_without_events_is_still_listed(driver, caplog):
    driver.plug(1)
    driver.set(0, events=None)
    nvml = Nvml()
    assert (len(nvml.inventory()), nvml.take_xids()) == (1, [])
    nvml.inventory()
    assert caplog.text.count("only from dcgm-exporter") == 1


def test_a_lost_gpu_does_not_hide_the_others(driver):
    nvml = opened(driver, 3)
    driver.set(1, all=LOST)
    assert [gpu.index for gpu in nvml.inventory()] == [0, 1, 2]
    assert [gpu.index for gpu in Nvml().inventory()] == [0, 2]


def test_gpus_that_all_fail_are_not_taken_for_none(driver):
    driver.plug(1)
    driver.set(0, all="!4")
    with pytest.raises(DriverBroken, match="can read none"):
        Nvml().inventory()


def test_no_library_is_no_gpus(home, monkeypatch):
    def no_library(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", no_library)
    assert discover_gpus(home) == []


def test_a_version_mismatch_is_a_broken_driver(driver, home):
    driver.set(None, init=MISMATCH)
    with pytest.raises(DriverBroken, match=r"different versions.*Reboot"):
        discover_gpus(home)


def test_an_unloaded_module_is_a_fault_only_beside_a_card(driver, tmp_path):
    driver.set(None, init=NOT_LOADED)
    card = tmp_path / "pci" / "0000:01:00.0"
    card.mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    (card / "vendor").write_text("0x8086\n")
    assert Nvml(card.parent).inventory() == []
    (card / "vendor").write_text("0x10de\n")
    with pytest.raises(DriverBroken, match="modprobe"):
        Nvml(card.parent).inventory()


def test_discovery_gives_up_on_a_driver_that_hangs(driver, home):
    driver.plug(1)
    driver.set(0, hang=1)
    before = set(threading.enumerate())
    with pytest.raises(DriverBroken, match="has not answered"):
        discover_gpus(home, seconds=0.05)
    [stuck] = set(threading.enumerate()) - before
    assert stuck.daemon
    driver.set(0, hang=None)
    stuck.join()


def test_letting_go_waits_for_calls_under_way(driver):
    nvml = opened(driver, 2)
    driver.set(0, hang=1)
    readings = []
    reader = threading.Thread(target=lambda: readings.append(nvml.read(uuid_of(0), None)))
    reader.start()
    wait_for(lambda: driver.stuck_calls(0), "the read to begin")
    closer = threading.Thread(target=nvml.let_go)
    closer.start()

    def refuses():
        try:
            nvml.read(uuid_of(1), None)
        except Unavailable:
            return True

    wait_for(refuses, "new calls to be refused")
    driver.set(0, hang=None)
    reader.join()
    closer.join()
    assert (readings[0].celsius, driver.clients()) == (41, "0")


def test_link_errors_are_summed_over_all_links_or_each_and_else_unknown(driver):
    nvml = opened(driver, 3)
    driver.set(0, pcie_replays=7, **{"field-38-0": 2, "field-52-0": 3})
    driver.set(1, **{"field-161-0": 1, "field-163-17": 2**33})
    readings = [nvml.read(uuid_of(index), None) for index in range(3)]
    assert [(r.pcie_replays, r.nvlink_errors) for r in readings] == [
        (7, 5),
        (None, 2**33 + 1),
        (None, None),
    ]
