"""Runs the fleet and the GPU watch for as long as the controller lives."""

import asyncio
import contextlib
import logging
import os
from typing import NoReturn

from appliance.fleet.gpu_watch import GpuWatch
from appliance.fleet.launcher import Launcher
from appliance.fleet.local_launcher import LocalLauncher
from appliance.fleet.reconciler import Reconciler
from appliance.fleet.shutdown import stop_all_engines
from appliance.fleet.store_writer import StoreWriter
from appliance.fleet.systemd_launcher import SystemdLauncher
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.store.database import Store

log = logging.getLogger(__name__)

_RESTART_SECONDS = 2.0


async def run_fleet(home: Home, settings: Settings, launcher: Launcher | None = None) -> NoReturn:
    """Until cancelled, which leaves the engines running. After an error it adopts them anew."""
    # The controller's unit sets this variable.
    if launcher is None and os.environ.get("TOKENBOOTH_LAUNCHER") == "systemd":
        launcher = SystemdLauncher(home)
        _begin_anew_after_a_stop(home, launcher)
    while True:
        try:
            await _run(home, settings, launcher or LocalLauncher(home))
        except* Exception as errors:
            for error in errors.exceptions:
                log.error("The fleet's loop starts again after an error.", exc_info=error)
        await asyncio.sleep(_RESTART_SECONDS)


def _begin_anew_after_a_stop(home: Home, launcher: Launcher) -> None:
    """As `up` does: engines that systemd stopped have not failed, and every pool gets a new try."""
    if not any(launcher.find(address).is_running() for address in launcher.addresses()):
        stop_all_engines(home, launcher)


async def _run(home: Home, settings: Settings, launcher: Launcher) -> None:
    with (
        Store(home.store, wait=0.05) as store,
        contextlib.closing(StoreWriter(home.store)) as writer,
    ):
        watch = GpuWatch(home, store, settings)
        reconciler = Reconciler(home, settings, store, writer, launcher, watch)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.run())
            tasks.create_task(reconciler.run())
