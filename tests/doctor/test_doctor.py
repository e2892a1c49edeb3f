import contextlib
import resource
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from appliance import clock
from appliance.host.doctor import box_checks, gpu_checks, server_checks
from appliance.host.doctor.examination import examine
from appliance.host.home import Home
from appliance.host.service import folders
from appliance.host.service.layout import Layout
from appliance.observe import events
from appliance.tenants.salts import make_master_secret
from tests.support.certificates import TLS_SETTINGS, write_certificate
from tests.support.fleet_rig import serve_sim_chat
from tests.support.gpu_watching import MockExporter, series
from tests.support.nvml_stand_in import LOST, MISMATCH, StandIn, uuid_of
from tests.support.waiting import free_port, wait_for


@pytest.fixture
def exporter():
    with contextlib.closing(MockExporter()) as exporter:
        exporter.text = series(uuid_of(0), GPU_TEMP=40) + series(uuid_of(1), GPU_TEMP=40)
        yield exporter


@pytest.fixture
def settle(home, exporter):
    def write(more="", port=None):
        home.settings.write_text(
            f"[gateway]\nport = {port or free_port()}\n[telemetry]\nmetrics_port = 0\n"
            f'[gpus]\ndcgm_url = "{exporter.url}"\n{more}'
        )

    return write


@pytest.fixture(autouse=True)
def driver(home, settle, tmp_path, tmp_path_factory, monkeypatch):
    """A healthy server with two GPUs behind an NVSwitch."""
    driver = StandIn(tmp_path / "nvml", tmp_path_factory.getbasetemp(), monkeypatch)
    driver.plug(2)
    driver.set(None, version="580.95.05", cuda=13000)
    for index in (0, 1):
        driver.set(index, nvlink=[1 - index], links=[1] * 18, fabric=(3, 0))
    monkeypatch.setattr(gpu_checks, "has_nvswitch", lambda: False)
    monkeypatch.setattr(gpu_checks, "has_nvidia_card", lambda: False)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(gpu_checks, "python_header", lambda: home.store)
    make_master_secret(home.master_secret)
    settle()
    return driver


def findings(home):
    found = examine(home, lambda _: None)
    assert all(each.fix for each in found if each.result in ("failed", "warning"))
    return found


def said(home, check):
    return "\n".join(f"{f.result}: {f.detail} {f.fix}" for f in findings(home) if f.check == check)


def test_a_healthy_server_passes_and_the_driver_is_let_go(home, driver):
    results = {each.check: each.result for each in findings(home)}
    assert {results[name] for name in [*gpu_checks.CHECKS, "ports", "permissions", "store"]} == {
        "ok"
    }
    assert driver.clients() == "0"


@pytest.mark.parametrize(
    ("gpu", "answers", "check", "result", "words"),
    [
        (None, {"cuda": 12080}, "driver", "failed", "580 or later"),
        (None, {"cuda": None}, "driver", "unknown", "which CUDA the driver runs"),
        (None, {"init": MISMATCH}, "driver", "failed", "Reboot"),
        (None, {"init": MISMATCH}, "mig", "unknown", "cannot be asked"),
        (None, {"count": 0}, "gpus", "warning", "No NVIDIA GPU"),
        (None, {"count": 0}, "nvlink", "skipped", "No GPU"),
        (1, {"capability": (7, 0)}, "driver", "failed", "GPU 1: too old"),
        (1, {"rows": (0, 1, 0, 1)}, "gpus", "failed", "could not be remapped"),
        (1, {"celsius": LOST}, "gpus", "failed", "lost"),
        (1, {"all": LOST}, "gpus", "failed", "1 of its 2 GPUs"),
        (1, {"celsius": 92}, "gpus", "warning", "airflow"),
        (1, {"links": [1] * 16 + [0, 0]}, "nvlink", "warning", "16 links up"),
        (1, {"nvlink": []}, "nvlink", "failed", "fabricmanager"),
        (1, {"fabric": (2, 0)}, "fabric manager", "failed", "GPU 1: not registered"),
        (1, {"fabric": (3, 999)}, "fabric manager", "failed", "GPU 1: not registered"),
        (1, {"fabric": None}, "fabric manager", "unknown", "GPU 1"),
        (1, {"mig": (1, 1)}, "mig", "warning", "nvidia-smi -i 1 -mig 0"),
        (1, {"pids": [4242]}, "gpu processes", "warning", "pid 4242"),
        (1, {"pids": None}, "gpu processes", "unknown", "GPU 1"),
    ],
)
def test_what_the_driver_shows_is_told_with_its_fix(
    home, driver, gpu, answers, check, result, words
):
    driver.set(gpu, **answers)
    assert any(line.startswith(result) and words in line for line in said(home, check).split("\n"))


def test_a_gpu_needs_a_c_compiler_and_pythons_headers(home, tmp_path, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert said(home, "compiler").startswith("failed: vLLM needs a C compiler")
    (tmp_path / "clang").touch(mode=0o700)
    assert said(home, "compiler").startswith(f"ok: {tmp_path}/clang")
    monkeypatch.setattr(gpu_checks, "python_header", lambda: tmp_path / "Python.h")
    assert "Python.h, which is missing" in said(home, "compiler")


def test_a_driver_that_hangs_is_given_up_on(home, driver, settle):
    settle("poll_seconds = 0.1\nstale_seconds = 0.3\n")
    driver.set(0, hang=1)
    try:
        assert "failed: The NVIDIA driver has not answered" in said(home, "driver")
    finally:
        driver.set(0, hang=None)
    wait_for(lambda: driver.clients() == "0", "the stuck call to end")


def test_an_older_nvswitch_needs_its_manager_running(home, driver, monkeypatch):
    for index in (0, 1):
        driver.set(index, fabric=None)
    assert said(home, "fabric manager").startswith("skipped")
    monkeypatch.setattr(gpu_checks, "has_nvswitch", lambda: True)
    monkeypatch.setattr(gpu_checks, "_is_running", lambda _: False)
    assert said(home, "fabric manager").startswith("failed")


def test_the_box_s_own_engine_is_no_foreign_process(home, driver, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as engine:
        row = SimpleNamespace(pid=engine.pid, gpus=[uuid_of(0)])
        monkeypatch.setattr(gpu_checks, "live_engines", lambda _: [row])
        driver.set(0, pids=[engine.pid])
        assert said(home, "gpu processes").startswith("ok")


def test_an_exporter_that_lacks_a_gpu_or_fails(home, exporter):
    exporter.text = series(uuid_of(0), GPU_TEMP=40)
    assert "warning: It reports nothing for GPU 1" in said(home, "dcgm-exporter")
    exporter.status = 500
    assert "answered 500" in said(home, "dcgm-exporter")


def test_a_gateway_without_its_compiled_loop_is_a_warning(home, tmp_path, monkeypatch):
    assert server_checks.compiled_beat().with_name("_beat.c").exists()
    monkeypatch.setattr(server_checks, "compiled_beat", lambda: tmp_path / "loop.so")
    assert said(home, "relay").startswith("warning")
    (tmp_path / "loop.so").touch()
    assert said(home, "relay").startswith("ok")


def test_a_simulated_box_says_so(home, store):
    serve_sim_chat(home, store, 4)
    assert said(home, "gpus").startswith("ok: Simulated: 4 ×")
    assert said(home, "driver").startswith("skipped")


def test_before_the_first_start_nothing_is_made(home, tmp_path):
    new = Home(tmp_path / "new")
    new.root.mkdir()
    shutil.copy(home.settings, new.settings)
    assert said(new, "store").startswith("skipped")
    assert list(new.root.iterdir()) == [new.settings]


def test_a_server_short_of_everything(home, store, settle, monkeypatch, command):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**12, 0, 2**26))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(server_checks, "is_synchronised", lambda: False)
    events.record(store, events.Event(clock.now() + clock.DAY, "info", "x", "box", "Later."))
    home.store.chmod(0o644)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settle(port=taken.getsockname()[1])
        found, done = findings(home), command("doctor")
    failed = {each.check for each in found if each.result == "failed"}
    assert failed == {"disk", "open files", "ports", "clock", "permissions"}
    assert {each.check for each in found if each.result == "warning"} >= {"shared memory", "clock"}
    assert done.exit_code == 1
    assert f"Fix: Run `chmod 600 {home.store}`" in done.stdout


@pytest.mark.parametrize(
    ("hours", "words"),
    [(0, "ok: "), (20, "warning: "), (25, "failed: The certificate expired"), (-25, "only from")],
)
def test_a_certificate_s_dates(home, settle, monkeypatch, hours, words):
    write_certificate(home.root)
    settle(f"[network]\n{TLS_SETTINGS}")
    then = clock.now() + hours * 60 * clock.MINUTE
    monkeypatch.setattr(clock, "now", lambda: then)
    assert words in said(home, "tls")


def test_a_damaged_store_and_settings_hide_no_other_check(home):
    home.store.write_bytes(b"not a store" * 1000)
    assert "tokenbooth restore" in said(home, "store")
    assert said(home, "gpus").startswith("ok")
    home.settings.write_text("[gateway]\nprot = 1\n")
    assert "line 2" in said(home, "settings")
    assert said(home, "ports").startswith("unknown")


def test_a_service_s_folder_that_was_opened(tmp_path, monkeypatch):
    layout = Layout(tmp_path / "staged")
    folders.make_folders(layout)
    owners = {each.path: f"{each.user}:{each.group}" for each in folders.folders(layout)}
    monkeypatch.setattr(box_checks, "_owners", owners.get)
    assert list(box_checks.service_folders(layout)) == []
    layout.home.logs.chmod(0o755)
    [verdict] = box_checks.service_folders(layout)
    assert verdict.detail.endswith("755, and should be tokenbooth:tokenbooth 700.")
