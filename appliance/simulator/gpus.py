"""Simulated GPUs. They are a file in the home folder, so any process can give them faults."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from appliance.errors import Invalid, NotFound, Unavailable
from appliance.fleet.gpu_facts import DriverBroken, Gpu, Reading, Recovery
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.host.private_files import write_private

MEMORY_BYTES = 80 * 2**30
MOST_GPUS = 64
_ENGINE_BYTES = MEMORY_BYTES * 9 // 10
_FOREIGN_BYTES = 2 * 2**30


class GpuFaults(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    lost: bool = False
    # An engine's worth of memory stays in use, with no process to show for it.
    leak: bool = False
    foreign_pid: int | None = None
    uncorrected_ecc: int = 0
    remap_pending: bool = False
    remap_failed: bool = False
    # Hot, and slowed down for it.
    throttled: bool = False
    # No reading comes back.
    stale: bool = False
    recovery: Recovery = "none"


class _Box(Struct, frozen=True):
    # The size of each NVLink domain, in the order of the GPUs.
    domains: tuple[int, ...]
    faults: dict[str, GpuFaults] = {}

    def gpus(self) -> list[Gpu]:
        domains = [domain for domain, size in enumerate(self.domains) for _ in range(size)]
        return [
            Gpu(
                uuid=simulated_uuid(index),
                index=index,
                name="Simulated GPU 80GB",
                memory_bytes=MEMORY_BYTES,
                compute_capability=(9, 0),
                domain=domain,
                simulated=True,
            )
            for index, domain in enumerate(domains)
        ]


def simulated_uuid(index: int) -> str:
    return f"GPU-simulated-{index}"


def is_simulated(home: Home) -> bool:
    return _box_file(home).exists()


def set_simulated_gpus(home: Home, count: int | None, domains: Sequence[int] | None = None) -> None:
    """None: use the real ones. `domains` are the sizes of the NVLink domains, by default one.

    A box that already has `count` GPUs keeps its domains and faults unless `domains` is given.
    """
    if count is not None and not 1 <= count <= MOST_GPUS:
        raise Invalid(f"Simulate from 1 to {MOST_GPUS} GPUs, not {count}.")
    if domains is not None and (sum(domains) != count or min(domains) < 1):
        raise Invalid(f"The domains' sizes must be 1 or more and add up to {count}.")
    home.prepare()
    with _locked(home):
        if domains is None and count == _count(home):
            return
        _xid_file(home).unlink(missing_ok=True)
        if count is None:
            _box_file(home).unlink(missing_ok=True)
        else:
            _save(home, _Box(tuple(domains or [count])))


def inject_xid(home: Home, uuid: str, xid: int) -> None:
    """Raises the event alone. Add `inject_faults(lost=True)` for a GPU that also stays away."""
    with _locked(home):
        _box_with(home, uuid)
        with _xid_file(home).open("a") as file:
            file.write(f"{uuid} {xid:d}\n")


def inject_faults(home: Home, uuid: str, **faults: object) -> None:
    """Sets fields of `GpuFaults`, and keeps the others as they are."""
    with _locked(home):
        box = _box_with(home, uuid)
        wanted = structs.asdict(box.faults.get(uuid, GpuFaults())) | faults
        try:
            box.faults[uuid] = msgspec.convert(wanted, GpuFaults)
        except msgspec.ValidationError as error:
            raise Invalid(f"Not a fault of a simulated GPU: {error}.") from error
        _save(home, box)


def clear_faults(home: Home, uuid: str) -> None:
    inject_faults(home, uuid, **structs.asdict(GpuFaults()))


class SimulatedGpus:
    name = "simulated"

    def __init__(self, home: Home) -> None:
        self._home = home

    def inventory(self) -> list[Gpu]:
        return _load(self._home).gpus()

    def read(self, uuid: str, engine_group: int | None) -> Reading:
        faults = _load(self._home).faults.get(uuid, GpuFaults())
        if faults.stale:
            raise Unavailable("The simulated GPU gave no reading.")
        if faults.lost:
            return Reading(lost=True)
        running = engine_group is not None and _group_lives(engine_group)
        foreign = () if faults.foreign_pid is None else (faults.foreign_pid,)
        return Reading(
            recovery=faults.recovery,
            used_bytes=_ENGINE_BYTES * (running or faults.leak) + _FOREIGN_BYTES * len(foreign),
            celsius=92 if faults.throttled else 60 if running else 30,
            slowdown_celsius=89,
            watts=400 if running else 70,
            limit_watts=700,
            throttles=("heat",) if faults.throttled else (),
            corrected_ecc=0,
            uncorrected_ecc=faults.uncorrected_ecc,
            remapped_rows=0,
            remap_pending=faults.remap_pending,
            remap_failed=faults.remap_failed,
            pcie_replays=0,
            nvlink_errors=0,
            foreign_pids=foreign,
        )

    def take_xids(self) -> list[tuple[str, int]]:
        spool = _xid_file(self._home)
        if not spool.exists():
            return []
        with _locked(self._home):
            lines = spool.read_text().splitlines()
            spool.unlink()
        return [(uuid, int(xid)) for uuid, xid in map(str.split, lines)]

    def let_go(self) -> None:
        """There is no driver to hold."""


def _group_lives(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except PermissionError:
        # Under systemd an engine is another user's process.
        return True
    except OSError:
        return False
    return True


def _box_file(home: Home) -> Path:
    return home.root / "simulated-gpus.json"


def _xid_file(home: Home) -> Path:
    return home.run / "simulated-xids"


def _locked(home: Home) -> Lock:
    return Lock.wait(home.lock("simulated-gpus"))


def _load(home: Home) -> _Box:
    try:
        return msgspec.json.decode(_box_file(home).read_bytes(), type=_Box)
    except (OSError, msgspec.DecodeError) as error:
        raise DriverBroken(
            f"{_box_file(home)} is missing or damaged. Run `tokenbooth up --simulate N`."
        ) from error


def _count(home: Home) -> int | None:
    """0 when the file is damaged, so that it is written anew."""
    try:
        return sum(_load(home).domains) if is_simulated(home) else None
    except DriverBroken:
        return 0


def _save(home: Home, box: _Box) -> None:
    write_private(_box_file(home), msgspec.json.encode(box))


def _box_with(home: Home, uuid: str) -> _Box:
    box = _load(home)
    if uuid not in (gpu.uuid for gpu in box.gpus()):
        raise NotFound(f"There is no simulated GPU {uuid}. The first is {simulated_uuid(0)}.")
    return box
