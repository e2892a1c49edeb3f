"""Checks of what the operating system gives the box."""

import ctypes
import re
import resource
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from appliance import clock
from appliance.client.controller_process import controller_pid
from appliance.errors import Conflict
from appliance.host.cache_work import GB, size_text
from appliance.host.doctor.findings import Verdict, failed, failed_with, ok, unknown, warning
from appliance.host.doctor.patient import Patient
from appliance.host.home import user_cache
from appliance.host.ports import check_admin_port, check_port
from appliance.host.readiness import answers
from appliance.host.service import units
from appliance.host.service.layout import Layout
from appliance.host.systemctl import unit_property

_LEAST_DISK = GB
_AMPLE_DISK = 100 * GB
# vLLM's environment, and the weights of a small model.
_CACHE_ROOM = 40 * GB
_LEAST_SHARED_MEMORY = GB
_LEAST_FILES, _AMPLE_FILES = 4096, 16_384
_TIME_ERROR = 5


def _disk(patient: Patient) -> Iterator[Verdict]:
    total, free = _space(patient.home.root)
    detail = f"{size_text(free)} is free for the home, {patient.home.root}."
    fix = "Free some space: a store that cannot be written stops the sales."
    if free < _LEAST_DISK:
        yield failed(detail, fix)
    elif free < min(total * patient.settings.alerts.disk_free_percent / 100, _AMPLE_DISK):
        yield warning(detail, fix)
    else:
        yield ok(detail)
    cache = Layout().cache if patient.is_service else user_cache()
    _, free = _space(cache)
    detail = f"{size_text(free)} is free for vLLM and weights, in {cache}."
    fix = f"Have {size_text(_CACHE_ROOM)} free before adding a model, or mount a larger disk there."
    yield ok(detail) if free >= _CACHE_ROOM else warning(detail, fix)


def _space(folder: Path) -> tuple[int, int]:
    """Of the disk that holds it, or will."""
    total, _, free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists()))
    return total, free


def _shared_memory(patient: Patient) -> Iterator[Verdict]:
    if patient.is_service:
        yield ok("Each engine's unit has a /dev/shm of its own, of up to half the memory.")
        return
    free = shutil.disk_usage("/dev/shm").free
    detail = f"{size_text(free)} is free in /dev/shm."
    if free >= _LEAST_SHARED_MEMORY:
        yield ok(detail)
        return
    verdict = failed if any(pool.gpus_per_engine > 1 for pool in patient.pools) else warning
    yield verdict(
        f"{detail} An engine on several GPUs needs more.",
        "Run `sudo mount -o remount,size=16G /dev/shm`, or give the container --shm-size=16g.",
    )


def _open_files(patient: Patient) -> Iterator[Verdict]:
    """The hard limit, since the gateway raises its own to that."""
    if patient.desk:
        limits = Path(f"/proc/{patient.desk.gateway_pid}/limits").read_text(encoding="ascii")
        [limit] = map(int, re.findall(r"Max open files +\S+ +(\d+)", limits))
    elif patient.is_service and (gateways := units.gateways(Layout())):
        said = unit_property(gateways[-1].name, "LimitNOFILE", seconds=10)
        limit = int(said) if said.isdigit() else 2**30
    else:
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"A worker may open {limit:,} files, and a stream needs two."
    fix = (
        "Set LimitNOFILE=524288 with `sudo systemctl edit tokenbooth-gateway@`, and restart."
        if patient.is_service
        else "Raise the hard `nofile` limit in /etc/security/limits.conf, and log in again."
    )
    verdict = failed if limit < _LEAST_FILES else warning
    yield ok(detail) if limit >= _AMPLE_FILES else verdict(detail, fix)


def _relay(_: Patient) -> Iterator[Verdict]:
    if compiled_beat().exists():
        yield ok("The gateway's inner loop is compiled.")
    else:
        fix = (
            "Run `sudo apt install build-essential python3-dev`. Then delete .venv in a clone, or "
            "upgrade a service from a folder or a git+ URL."
        )
        yield warning("The gateway's inner loop is not compiled, so tokens cost more CPU.", fix)


def compiled_beat() -> Path:
    return Path(__file__).parents[2] / "gateway/_beat.abi3.so"


def _ports(patient: Patient) -> Iterator[Verdict]:
    settings, network = patient.settings, patient.settings.network
    if patient.desk and answers(patient.desk.url, "live"):
        yield ok(f"The gateway answers at {patient.desk.url}.")
    elif patient.desk:
        fix = "See its log, and run `tokenbooth restart`."
        yield failed(f"The gateway runs, and does not answer at {patient.desk.url}.", fix)
    else:
        port = settings.gateway.port
        try:
            check_port(port, network.address, "`port` under [gateway]")
            yield ok(f"Port {port} is free for the gateway.")
        except Conflict as error:
            only_we_may_not = patient.is_service and isinstance(error.__cause__, PermissionError)
            yield (
                unknown(f"Only root can try port {port}.")
                if only_we_may_not
                else failed_with(error)
            )
    if controller_pid(patient.home):
        return
    try:
        check_admin_port(network)
    except Conflict as error:
        yield failed_with(error)
    if (telemetry := settings.telemetry).metrics:
        try:
            check_port(telemetry.metrics_port, telemetry.metrics_host)
        except Conflict:
            yield warning(
                f"Port {telemetry.metrics_port} is taken, so /metrics will get any free one.",
                "Choose another with `metrics_port` under [telemetry].",
            )


def is_synchronised() -> bool | None:
    """With no mode set, `adjtimex` only reads."""
    state: int = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))
    return None if state < 0 else state != _TIME_ERROR


def _clock(patient: Patient) -> Iterator[Verdict]:
    fix = "Run `sudo timedatectl set-ntp true`, or install chrony."
    if (synchronised := is_synchronised()) is None:
        yield unknown("The kernel does not say whether it is synchronised.", "See `timedatectl`.")
    elif synchronised:
        yield ok("It is synchronised.")
    else:
        yield warning("It is not synchronised. Prices, budgets and keys' expiry go by it.", fix)
    newest = patient.ask(
        lambda store: store.value("SELECT at FROM events ORDER BY id DESC LIMIT 1")
    )
    if (behind := (newest or 0) - clock.now()) > clock.MINUTE:
        yield failed(f"It is {behind // clock.MINUTE:,} min behind the box's last event.", fix)


CHECKS: dict[str, Callable[[Patient], Iterator[Verdict]]] = {
    "disk": _disk,
    "shared memory": _shared_memory,
    "open files": _open_files,
    "relay": _relay,
    "ports": _ports,
    "clock": _clock,
}
