"""Finds the box's GPUs, real or simulated."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from appliance.fleet.gpu_facts import DriverBroken, Gpu, GpuSource
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.nvml import Nvml
from appliance.host.home import Home
from appliance.simulator.gpus import SimulatedGpus, is_simulated

__all__ = ["Gpu", "ask_once", "discover_gpus", "driver_hangs", "in_background", "open_source"]

Result = TypeVar("Result")


def open_source(home: Home) -> GpuSource:
    return SimulatedGpus(home) if is_simulated(home) else Nvml()


def discover_gpus(home: Home, seconds: float = 3 * GpuSettings().stale_seconds) -> list[Gpu]:
    """Empty with no NVIDIA driver. Raises `DriverBroken` when there is one that does not work."""
    return ask_once(home, lambda source: source.inventory(), seconds)


def ask_once(home: Home, question: Callable[[GpuSource], Result], seconds: float) -> Result:
    """Raises `DriverBroken`, also when the driver takes longer than `seconds`."""
    source = open_source(home)

    def look() -> Result:
        try:
            return question(source)
        finally:
            # `up` lives on, and would keep the driver from being unloaded.
            source.let_go()

    try:
        return in_background(look).result(seconds)
    except TimeoutError as error:
        raise driver_hangs(seconds) from error


def driver_hangs(seconds: float) -> DriverBroken:
    return DriverBroken(
        f"The NVIDIA driver has not answered for {seconds:g} s. "
        "Look for Xids in `dmesg`, and reboot if `nvidia-smi` hangs too."
    )


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Not an executor, whose threads are joined at exit: a call to the driver may never return."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="gpu-call", daemon=True).start()
    return future
