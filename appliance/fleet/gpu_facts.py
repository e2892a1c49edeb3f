"""What is known about a GPU, whoever reported it. None always means unknown."""

from typing import Literal, Protocol

from msgspec import Struct

from appliance.errors import Unavailable

Recovery = Literal["none", "reset", "reboot"]


class Gpu(Struct, frozen=True, kw_only=True):
    uuid: str
    # As nvidia-smi shows it. It can change at a reboot, so only the UUID is ever stored as a key.
    index: int
    name: str
    memory_bytes: int
    # Major and minor.
    compute_capability: tuple[int, int] | None = None
    # Equal for GPUs that are all joined to each other by NVLink.
    domain: int = 0
    mig: bool = False
    simulated: bool = False


class Reading(Struct, frozen=True, kw_only=True):
    # The driver answered that the GPU is gone, which is not the same as not answering.
    lost: bool = False
    # What the driver says must be done before the GPU is sound.
    recovery: Recovery | None = None
    # Without the driver's own reserve.
    used_bytes: int | None = None
    busy_percent: float | None = None
    celsius: float | None = None
    slowdown_celsius: float | None = None
    watts: float | None = None
    limit_watts: float | None = None
    throttles: tuple[str, ...] | None = None
    # Since the last reset.
    corrected_ecc: int | None = None
    uncorrected_ecc: int | None = None
    # Rows retired after uncorrectable errors, over the GPU's life.
    remapped_rows: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    # Retries and errors that the links have counted. They are shown, and cordon nothing.
    pcie_replays: int | None = None
    nvlink_errors: int | None = None
    # Processes that hold the GPU and are not its engine's.
    foreign_pids: tuple[int, ...] | None = None


class Driver(Struct, frozen=True):
    version: str | None = None
    # The newest CUDA that it runs: major and minor.
    cuda: tuple[int, int] | None = None
    # The GPUs that it counts, readable or not.
    count: int | None = None


class Links(Struct, frozen=True):
    # How many NVLinks are up.
    up: int | None = None
    # Whether it has registered with an NVSwitch fabric. GPUs before Hopper do not say.
    in_fabric: bool | None = None


class DriverBroken(Unavailable):
    """A driver is installed and cannot be used. Engines that already run may still work."""


class GpuSource(Protocol):
    """Every call may block for ever, or raise `Unavailable`."""

    name: str

    def inventory(self) -> list[Gpu]: ...

    def read(self, uuid: str, engine_group: int | None) -> Reading: ...

    def take_xids(self) -> list[tuple[str, int]]:
        """Each Xid since the last call, with its GPU's UUID."""
        ...

    def let_go(self) -> None:
        """Detaches from the driver until the next `inventory`."""
        ...


_THROTTLE_BITS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "power brake",
}


def throttles_of(mask: int) -> tuple[str, ...]:
    """Names the driver's reasons for low clocks, but for idleness and chosen settings."""
    return tuple(dict.fromkeys(name for bit, name in _THROTTLE_BITS.items() if mask & bit))
