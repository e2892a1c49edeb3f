"""Checks of the driver, the GPUs, their links, and what vLLM needs to use them."""

import asyncio
import contextlib
import os
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from appliance.errors import Unavailable
from appliance.fleet.dcgm import scrape
from appliance.fleet.engine_rows import live_engines
from appliance.fleet.gpu_facts import Driver, Gpu, GpuSource, Links, Reading
from appliance.fleet.gpu_faults import lasting_faults, occupation, remedy_for, strains
from appliance.fleet.gpu_standing import load_records
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.gpus import ask_once
from appliance.fleet.nvml import Nvml, has_nvidia_card, has_nvswitch
from appliance.host.doctor.findings import Verdict, failed, ok, skipped, unknown, warning
from appliance.host.doctor.patient import Patient
from appliance.host.engine_environments import cuda_build, shipped_versions

# By CUDA's major version: the first driver that runs it, and the oldest GPUs that it compiles for.
_FIRST_DRIVER = {12: 525, 13: 580}
_OLDEST_GPU = {13: (7, 5)}
_SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
_FABRIC_FIX = (
    "Install nvidia-fabricmanager at the driver's exact version, and run "
    "`sudo systemctl enable --now nvidia-fabricmanager`."
)


@dataclass
class Survey:
    """One look at the driver."""

    simulated: bool
    gpus: list[Gpu]
    # By UUID: the process group of its engine, or None while that is not known.
    engines: dict[str, int | None]
    driver: Driver = field(default_factory=Driver)
    # A GPU that did not answer is missing from these.
    readings: dict[str, Reading] = field(default_factory=dict)
    links: dict[str, Links] = field(default_factory=dict)


def survey(patient: Patient) -> Survey:
    """Raises `DriverBroken`."""
    engines, seconds = {}, GpuSettings().stale_seconds
    # A broken store or settings file must not hide the GPUs.
    with contextlib.suppress(Unavailable, OSError):
        engines = {uuid: row.pid for row in patient.ask(live_engines) or () for uuid in row.gpus}
    with contextlib.suppress(Unavailable, OSError):
        seconds = patient.settings.gpus.stale_seconds

    def look(source: GpuSource) -> Survey:
        seen = Survey(source.name == "simulated", source.inventory(), engines)
        for gpu in seen.gpus:
            with contextlib.suppress(Unavailable):
                seen.readings[gpu.uuid] = source.read(gpu.uuid, engines.get(gpu.uuid))
        if isinstance(source, Nvml) and seen.gpus:
            seen.driver = source.driver()
            seen.links = {gpu.uuid: source.links(gpu.uuid) for gpu in seen.gpus}
        return seen

    return ask_once(patient.home, look, seconds)


def without_gpus(patient: Patient) -> Verdict:
    if has_nvidia_card():
        return failed(
            "There is an NVIDIA GPU, but no driver lists it.",
            "Install NVIDIA's driver, and reboot. In a container, pass the GPUs in.",
        )
    if any(pool.device == "gpu" for pool in patient.pools):
        return failed(
            "No NVIDIA GPU was found, and this box's pools need one.",
            "See what `lspci` and `nvidia-smi` say.",
        )
    return warning(
        "No NVIDIA GPU was found. The box can only simulate, or run a slow trial on the CPU.",
        "To sell tokens, use a server with GPUs. To try it here: `tokenbooth up --simulate 4`.",
    )


def _driver(patient: Patient, seen: Survey) -> Iterator[Verdict]:
    if seen.simulated:
        yield skipped("The GPUs are simulated, and need no driver.")
        return
    name, offered = f"Driver {seen.driver.version or '(version unknown)'}", seen.driver.cuda
    versions = {pool.manifest.engine_version for pool in patient.pools} or shipped_versions()
    for version in sorted(versions):
        if (built := cuda_build(version)) is None or offered is None:
            whose = f"vLLM {version} is built for" if offered else "the driver runs"
            yield unknown(f"{name}. It is not known which CUDA {whose}.")
            continue
        detail = f"{name} runs CUDA {_dot(offered)}, and vLLM {version} is built for {_dot(built)}."
        update = "Run `tokenbooth maintenance on`, install a driver {}, and reboot."
        if offered[0] < built[0]:
            first = _FIRST_DRIVER.get(built[0])
            wanted = f"of {first} or later" if first else f"for CUDA {built[0]}"
            yield failed(detail, update.format(wanted))
        elif offered < built:
            risk = "Kernels that are compiled at run time may fail."
            yield warning(f"{detail} {risk}", update.format(f"for CUDA {_dot(built)}"))
        else:
            yield ok(detail)
        oldest = _OLDEST_GPU.get(built[0], (0, 0))
        if old := [gpu for gpu in seen.gpus if (gpu.compute_capability or oldest) < oldest]:
            yield failed(
                f"{_names(old)}: too old for CUDA {built[0]}, which needs compute capability "
                f"{_dot(oldest)}.",
                "Keep engines off them with `tokenbooth gpu cordon`, or use newer GPUs.",
            )


def _gpus(patient: Patient, seen: Survey) -> Iterator[Verdict]:
    troubles = []
    if (count := seen.driver.count or 0) > len(seen.gpus):
        detail = f"The driver can read only {len(seen.gpus)} of its {count} GPUs."
        troubles.append(failed(detail, "Look for Xids in `dmesg`, and reboot."))
    for gpu in seen.gpus:
        reading = seen.readings.get(gpu.uuid, Reading())
        if reading == Reading():
            troubles.append(unknown(f"GPU {gpu.index} gives no reading.", "See `nvidia-smi`."))
        for verdict, faults in ((failed, lasting_faults(reading)), (warning, strains(reading))):
            troubles += [
                verdict(f"GPU {gpu.index}: {fault.what}.", f"{remedy_for(fault, gpu.uuid)}.")
                for fault in faults
            ]
    kinds = [gpu.name for gpu in seen.gpus]
    listed = ", ".join(f"{kinds.count(kind)} × {kind}" for kind in dict.fromkeys(kinds))
    yield from troubles or [ok(f"{'Simulated: ' if seen.simulated else ''}{listed}.")]
    records = patient.ask(load_records) or {}
    for gpu in seen.gpus:
        if gpu.uuid in records and records[gpu.uuid].is_held:
            yield warning(
                f"GPU {gpu.index} is cordoned.",
                f"See why with `tokenbooth gpu list`, then `tokenbooth gpu uncordon {gpu.index}`.",
            )


def _nvlink(_: Patient, seen: Survey) -> Iterator[Verdict]:
    if seen.simulated or len(seen.gpus) == 1:
        yield skipped("The GPUs are simulated." if seen.simulated else "There is one GPU.")
        return
    up = {uuid: links.up for uuid, links in seen.links.items() if links.up is not None}
    domains: dict[int, list[str]] = defaultdict(list)
    for gpu in seen.gpus:
        domains[gpu.domain].append(str(gpu.index))
    groups = " and ".join(", ".join(each) for each in domains.values() if len(each) > 1)
    troubles = []
    for gpu in seen.gpus:
        most = max(up.get(other.uuid, 0) for other in seen.gpus if other.name == gpu.name)
        if up.get(gpu.uuid, most) < most:
            detail = f"GPU {gpu.index} has {up[gpu.uuid]} links up, and others of its kind {most}."
            troubles.append(warning(detail, "See `nvidia-smi nvlink -s`. Reset or reseat it."))
    if troubles:
        yield from troubles
    elif groups:
        yield ok(f"It joins GPUs {groups}.")
    elif any(up.values()) or has_nvswitch():
        yield failed("The GPUs have NVLink, and none reaches another by it.", _FABRIC_FIX)
    else:
        yield skipped("The driver reports none. A model on several GPUs needs `allow_pcie`.")


def _fabric_manager(_: Patient, seen: Survey) -> Iterator[Verdict]:
    joined = {uuid: links.in_fabric for uuid, links in seen.links.items()}
    if seen.simulated:
        yield skipped("The GPUs are simulated.")
    elif out := [gpu for gpu in seen.gpus if joined.get(gpu.uuid) is False]:
        yield failed(f"{_names(out)}: not registered with the NVSwitch fabric.", _FABRIC_FIX)
    elif all(joined.values()):
        yield ok("Every GPU has registered with the NVSwitch fabric.")
    elif any(joined.values()):
        silent = [gpu for gpu in seen.gpus if not joined[gpu.uuid]]
        yield unknown(f"{_names(silent)}: no word on the fabric.", "See `nvidia-smi -q`.")
    elif not has_nvswitch():
        yield skipped("There is no NVSwitch, so none is needed.")
    elif _is_running("nv-fabricmanager"):
        yield ok("It is running.")
    else:
        yield failed("There is an NVSwitch, and no fabric manager is running.", _FABRIC_FIX)


def _mig(_: Patient, seen: Survey) -> Iterator[Verdict]:
    if not (split := [gpu for gpu in seen.gpus if gpu.mig]):
        yield ok("No GPU reports it on.")
        return
    verdict = failed if len(split) == len(seen.gpus) else warning
    fix = f"Run `sudo nvidia-smi -i {','.join(str(gpu.index) for gpu in split)} -mig 0`."
    yield verdict(f"{_names(split)}: MIG is on, so no engine starts there.", fix)


def _processes(patient: Patient, seen: Survey) -> Iterator[Verdict]:
    troubles = []
    for gpu in seen.gpus:
        reading, has_engine = seen.readings.get(gpu.uuid, Reading()), gpu.uuid in seen.engines
        if has_engine and seen.engines[gpu.uuid] is None:
            troubles.append(unknown(f"GPU {gpu.index}: its engine is just starting."))
        elif held := occupation(reading, patient.settings.gpus.idle_bytes, has_engine):
            fix = "End what `nvidia-smi` shows there. Until then the GPU takes no new engine."
            troubles.append(warning(f"GPU {gpu.index}: {held.what}.", fix))
        elif reading.foreign_pids is None:
            troubles.append(unknown(f"GPU {gpu.index} does not list its processes."))
    yield from troubles or [ok("Nothing but the box's engines uses a GPU.")]


def _dcgm(patient: Patient, seen: Survey) -> Iterator[Verdict]:
    if seen.simulated or not (url := patient.settings.gpus.dcgm_url):
        yield skipped("The GPUs are simulated." if seen.simulated else "`dcgm_url` is empty.")
        return
    fix = 'Start it, or correct `dcgm_url` under [gpus]. The box can do without: set it to "".'
    try:
        scraped = asyncio.run(scrape(url))
    except Unavailable as error:
        yield warning(f"It gives no readings: {error}.", fix)
        return
    if missing := [gpu for gpu in seen.gpus if gpu.uuid not in scraped]:
        fix = "Restart it, with the counters file for its version from systemd/."
        yield warning(f"It reports nothing for {_names(missing)}.", fix)
    else:
        yield ok("It reports every GPU.")


def _compiler(patient: Patient, seen: Survey) -> Iterator[Verdict]:
    """Triton builds a Python module in C when an engine starts, and looks for a compiler so."""
    if seen.simulated:
        yield skipped("The GPUs are simulated.")
        return
    # A unit gets neither this shell's PATH nor its CC.
    chosen = None if patient.is_service else os.environ.get("CC")
    folders = _SERVICE_PATH if patient.is_service else None
    names = [chosen] if chosen else ["gcc", "clang"]
    found = next(filter(None, (shutil.which(name, path=folders) for name in names)), None)
    if found is None:
        fix = "Correct or unset CC." if chosen else "Run `sudo apt install build-essential`."
        yield failed(
            f"vLLM needs a C compiler on a GPU, and there is no {' or '.join(names)}.", fix
        )
    elif not (header := python_header()).exists():
        fix = "Install this Python's headers, as with `sudo apt install python3-dev`."
        yield failed(f"vLLM compiles against {header}, which is missing.", fix)
    else:
        yield ok(f"{found} and Python's headers are there.")


def python_header() -> Path:
    return Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")


def _is_running(program: str) -> bool:
    for name in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            # The kernel keeps 15 characters.
            if name.read_bytes().strip() == program[:15].encode():
                return True
    return False


def _dot(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _names(gpus: list[Gpu]) -> str:
    return f"GPU{'s' * (len(gpus) > 1)} {', '.join(str(gpu.index) for gpu in gpus)}"


CHECKS: dict[str, Callable[[Patient, Survey], Iterator[Verdict]]] = {
    "driver": _driver,
    "gpus": _gpus,
    "nvlink": _nvlink,
    "fabric manager": _fabric_manager,
    "mig": _mig,
    "gpu processes": _processes,
    "dcgm-exporter": _dcgm,
    "compiler": _compiler,
}
