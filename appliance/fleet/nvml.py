"""The one module that touches NVML. Any call here can block: make it off the event loop."""

import ctypes
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml as nv
from msgspec import structs

from appliance.errors import Unavailable
from appliance.fleet.gpu_facts import (
    Driver,
    DriverBroken,
    Gpu,
    Links,
    Reading,
    Recovery,
    throttles_of,
)

Handle = Any
log = logging.getLogger(__name__)

_UNSUPPORTED = (
    nv.NVML_ERROR_NOT_SUPPORTED,
    nv.NVML_ERROR_NO_PERMISSION,
    nv.NVML_ERROR_FUNCTION_NOT_FOUND,
    nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_UNUSABLE = {
    nv.NVML_ERROR_GPU_IS_LOST: Reading(lost=True),
    nv.NVML_ERROR_RESET_REQUIRED: Reading(recovery="reset"),
}
# By number, since older bindings lack the later names. 3 (drain peer traffic) comes before a
# reset. 5 is about links to other boxes, which we do not use.
_RECOVERIES: dict[int, Recovery] = {
    **dict.fromkeys((0, 5), "none"),
    **dict.fromkeys((1, 3, 4, 6), "reset"),
    **dict.fromkeys((2, 7), "reboot"),
}
# Some GPUs count over all links, and others for each. The first set that answers is summed.
_NVLINK_ERROR_FIELDS = (
    [
        (nv.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL, 0),
        (nv.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, 0),
        (nv.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 0),
        (nv.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 0),
    ],
    [
        (field, link)
        for link in range(nv.NVML_NVLINK_MAX_LINKS)
        for field in (
            nv.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
            nv.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
            nv.NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
        )
    ],
)
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_XID_WAIT_MS = 5
_MOST_XIDS_AT_ONCE = 1000


class Nvml:
    name = "nvml"

    def __init__(self, pci_devices: Path = _PCI_DEVICES) -> None:
        self._pci_devices = pci_devices
        self._is_open = False
        self._users = 0
        self._idle = threading.Condition()
        self._handles: dict[str, Handle] = {}
        self._by_index: dict[int, Gpu] = {}
        self._warned: set[str] = set()
        self._events: Any = None
        # By the handle's address: a GPU that fell off the bus no longer tells its UUID.
        self._listening: dict[int | None, str] = {}

    def inventory(self) -> list[Gpu]:
        if not self._open():
            return []
        with self._in_use():
            return self._list()

    def _list(self) -> list[Gpu]:
        try:
            count = nv.nvmlDeviceGetCount()
        except nv.NVMLError as error:
            raise _broken(error) from error
        described = [gpu for index in range(count) if (gpu := self._describe(index))]
        found = {gpu.index: gpu for gpu in self._with_domains(described)}
        # One that stopped answering stays listed, so that its readings say what became of it.
        moved = {gpu.uuid for gpu in described}
        silent = {i: g for i, g in self._by_index.items() if i < count and g.uuid not in moved}
        self._by_index = silent | found
        if count and not self._by_index:
            raise DriverBroken(
                f"The NVIDIA driver counts {count} GPUs and can read none. "
                "Look for Xids in `dmesg`, and check the permissions of /dev/nvidia*."
            )
        return [self._by_index[index] for index in sorted(self._by_index)]

    def read(self, uuid: str, engine_group: int | None) -> Reading:
        try:
            with self._in_use():
                handle = self._handles.get(uuid) or nv.nvmlDeviceGetHandleByUUID(uuid)
                return _read(handle, engine_group)
        except nv.NVMLError as error:
            if error.value in _UNUSABLE:
                return _UNUSABLE[error.value]
            raise Unavailable(f"The driver cannot read {uuid}: {error}.") from error

    def driver(self) -> Driver:
        with self._in_use(), suppress(nv.NVMLError):
            cuda = _ask(nv.nvmlSystemGetCudaDriverVersion)
            version = _ask(nv.nvmlSystemGetDriverVersion)
            newest = (cuda // 1000, cuda % 1000 // 10) if cuda else None
            return Driver(version, newest, _ask(nv.nvmlDeviceGetCount))
        return Driver()

    def links(self, uuid: str) -> Links:
        with self._in_use(), suppress(nv.NVMLError):
            return _links(self._handles[uuid])
        return Links()

    def take_xids(self) -> list[tuple[str, int]]:
        xids: list[tuple[str, int]] = []
        # A timeout is the end of the queue, and a lost GPU shows in its reading.
        with self._in_use(), suppress(nv.NVMLError):
            while self._listening and len(xids) < _MOST_XIDS_AT_ONCE:
                event = nv.nvmlEventSetWait_v2(self._events, _XID_WAIT_MS)
                uuid = self._listening.get(_address(event.device))
                xids.append((uuid or nv.nvmlDeviceGetUUID(event.device), event.eventData))
        return xids

    def let_go(self) -> None:
        """The driver refuses to reset a GPU while any NVML client is attached."""
        with self._idle:
            if not self._is_open:
                return
            self._is_open = False
            self._idle.wait_for(lambda: self._users == 0)
        if self._events:
            with suppress(nv.NVMLError):
                nv.nvmlEventSetFree(self._events)
        self._events, self._handles, self._listening = None, {}, {}
        with suppress(nv.NVMLError):
            nv.nvmlShutdown()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._idle:
            if not self._is_open:
                raise Unavailable("The NVIDIA driver is not open.")
            self._users += 1
        try:
            yield
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify()

    def _open(self) -> bool:
        """False on a machine that has no NVIDIA driver, as against a broken one."""
        if not self._is_open:
            try:
                nv.nvmlInit()
            except nv.NVMLError as error:
                unloaded = error.value == nv.NVML_ERROR_DRIVER_NOT_LOADED
                if error.value == nv.NVML_ERROR_LIBRARY_NOT_FOUND or (
                    unloaded and not has_nvidia_card(self._pci_devices)
                ):
                    return False
                raise _broken(error) from error
            self._is_open = True
        return True

    def _describe(self, index: int) -> Gpu | None:
        try:
            handle = nv.nvmlDeviceGetHandleByIndex(index)
            memory = _memory(handle)
            mig = _ask(nv.nvmlDeviceGetMigMode, handle)
            gpu = Gpu(
                uuid=nv.nvmlDeviceGetUUID(handle),
                index=index,
                name=nv.nvmlDeviceGetName(handle),
                # In MIG mode only root is told.
                memory_bytes=memory.total if memory else 0,
                compute_capability=_ask(nv.nvmlDeviceGetCudaComputeCapability, handle),
                mig=bool(mig and mig[0] == nv.NVML_DEVICE_MIG_ENABLE),
            )
            self._handles[gpu.uuid] = handle
            self._listen(handle, gpu.uuid)
        except nv.NVMLError as error:
            self._warn(f"GPU {index} cannot be read: {error}.")
            return None
        return gpu

    def _listen(self, handle: Handle, uuid: str) -> None:
        if self._listening.get(_address(handle)) == uuid:
            return
        try:
            self._events = self._events or nv.nvmlEventSetCreate()
            nv.nvmlDeviceRegisterEvents(handle, nv.nvmlEventTypeXidCriticalError, self._events)
        except nv.NVMLError as error:
            self._warn(f"Xids of {uuid} can come only from dcgm-exporter for now: {error}.")
            return
        self._listening[_address(handle)] = uuid

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def _with_domains(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Every pair in a domain is joined. A domain's number is its first GPU's index."""
        domains: list[list[Gpu]] = []
        for gpu in gpus:
            joined = (d for d in domains if all(self._are_linked(gpu, other) for other in d))
            if domain := next(joined, None):
                domain.append(gpu)
            else:
                domains.append([gpu])
        return [structs.replace(gpu, domain=d[0].index) for d in domains for gpu in d]

    def _are_linked(self, one: Gpu, other: Gpu) -> bool:
        # Not by following each link: behind an NVSwitch, a link's far end is the switch.
        pair = self._handles[one.uuid], self._handles[other.uuid]
        try:
            status = nv.nvmlDeviceGetP2PStatus(*pair, nv.NVML_P2P_CAPS_INDEX_NVLINK)
        except nv.NVMLError:
            return False
        return bool(status == nv.NVML_P2P_STATUS_OK)


def _read(handle: Handle, engine_group: int | None) -> Reading:
    memory = _memory(handle)
    load = _ask(nv.nvmlDeviceGetUtilizationRates, handle)
    celsius = _ask(nv.nvmlDeviceGetTemperatureV, handle, nv.NVML_TEMPERATURE_GPU)
    if celsius is None:
        celsius = _ask(nv.nvmlDeviceGetTemperature, handle, nv.NVML_TEMPERATURE_GPU)
    throttles = _ask(nv.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if throttles is None:
        throttles = _ask(nv.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    _, rows, pending, failed = _ask(nv.nvmlDeviceGetRemappedRows, handle) or (None,) * 4
    if pending is None:
        pending = _ask(nv.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    return Reading(
        recovery=_recovery(handle),
        used_bytes=memory.used if memory else None,
        busy_percent=load.gpu if load else None,
        celsius=celsius,
        slowdown_celsius=_ask(
            nv.nvmlDeviceGetTemperatureThreshold, handle, nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
        )
        or None,
        watts=_watts(_ask(nv.nvmlDeviceGetPowerUsage, handle)),
        limit_watts=_watts(_ask(nv.nvmlDeviceGetEnforcedPowerLimit, handle)),
        throttles=None if throttles is None else throttles_of(throttles),
        corrected_ecc=_ecc(handle, nv.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        uncorrected_ecc=_ecc(handle, nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        remapped_rows=rows,
        remap_pending=None if pending is None else bool(pending),
        remap_failed=None if failed is None else bool(failed),
        pcie_replays=_ask(nv.nvmlDeviceGetPcieReplayCounter, handle),
        nvlink_errors=_nvlink_errors(handle),
        foreign_pids=_foreign_pids(handle, engine_group),
    )


def _links(handle: Handle) -> Links:
    states = (_ask(nv.nvmlDeviceGetNvLinkState, handle, n) for n in range(nv.NVML_NVLINK_MAX_LINKS))
    known = [bool(state) for state in states if state is not None]
    fabric = nv.c_nvmlGpuFabricInfo_t()
    _ask(nv.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
    joined = fabric.state == nv.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == nv.NVML_SUCCESS
    return Links(sum(known) if known else None, joined if fabric.state else None)


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    """None for one value that cannot be had. A GPU that is lost or needs a reset still raises."""
    try:
        return call(*arguments)
    except nv.NVMLError as error:
        if error.value in _UNUSABLE:
            raise
        return None


def _memory(handle: Handle) -> Any:
    """Every GPU has memory, so an odd error here means that the GPU is not answering."""
    for version in (nv.nvmlMemory_v2, None):
        try:
            return nv.nvmlDeviceGetMemoryInfo(handle, version)
        except nv.NVMLError as error:
            if error.value not in _UNSUPPORTED:
                raise
    return None


def _ecc(handle: Handle, kind: int) -> int | None:
    count: int | None = _ask(nv.nvmlDeviceGetTotalEccErrors, handle, kind, nv.NVML_VOLATILE_ECC)
    return count


def _recovery(handle: Handle) -> Recovery | None:
    fields = _ask(nv.nvmlDeviceGetFieldValues, handle, [nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if not fields or fields[0].nvmlReturn != nv.NVML_SUCCESS:
        return None
    return _RECOVERIES.get(fields[0].value.uiVal)


def _nvlink_errors(handle: Handle) -> int | None:
    for wanted in _NVLINK_ERROR_FIELDS:
        fields = _ask(nv.nvmlDeviceGetFieldValues, handle, wanted) or ()
        if counts := [f.value.ullVal for f in fields if f.nvmlReturn == nv.NVML_SUCCESS]:
            return int(sum(counts))
    return None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _foreign_pids(handle: Handle, engine_group: int | None) -> tuple[int, ...] | None:
    # By version: on an old driver the plain name raises something that is not an NVMLError.
    processes = _ask(nv.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if processes is None:
        processes = _ask(nv.nvmlDeviceGetComputeRunningProcesses_v2, handle)
    if processes is None:
        return None
    return tuple(sorted({p.pid for p in processes if not _is_engines(p.pid, engine_group)}))


def _is_engines(pid: int, engine_group: int | None) -> bool:
    if engine_group is None:
        return False
    try:
        return os.getpgid(pid) == engine_group
    except (OSError, OverflowError):
        # It has just ended, or we are in a container and NVML gave the host's pid.
        return True


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def has_nvidia_card(pci_devices: Path = _PCI_DEVICES) -> bool:
    return _has_nvidia(pci_devices, "0x03")


def has_nvswitch(pci_devices: Path = _PCI_DEVICES) -> bool:
    return _has_nvidia(pci_devices, "0x0680")


def _has_nvidia(pci_devices: Path, pci_class: str) -> bool:
    try:
        return any(
            vendor.read_text().strip() == "0x10de"
            and vendor.with_name("class").read_text().startswith(pci_class)
            for vendor in pci_devices.glob("*/vendor")
        )
    except OSError:
        return False


def _broken(error: Any) -> DriverBroken:
    if error.value == nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return DriverBroken(
            "The NVIDIA driver's library and its kernel module are of different versions, "
            "as after an upgrade. Reboot the box."
        )
    if error.value == nv.NVML_ERROR_DRIVER_NOT_LOADED:
        return DriverBroken(
            "There is an NVIDIA GPU, but its kernel module is not loaded. "
            "Run `sudo modprobe nvidia`, or reinstall the driver for this kernel."
        )
    return DriverBroken(f"The NVIDIA driver cannot be used ({error}). See what `nvidia-smi` says.")
