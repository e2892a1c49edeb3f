"""The controller's process: `python -m appliance.controller HOME`."""

import asyncio
import logging
import os
import signal
import sys
import time

from appliance.client.controller_process import LOCK_NAME
from appliance.controller.app import create_app
from appliance.controller.backend import Backend
from appliance.controller.loops import start_loops
from appliance.controller.serving import AdminServers
from appliance.errors import Conflict, TokenboothError
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.host.memory import use_one_heap
from appliance.host.processes import forbid_core_dumps, notify_systemd
from appliance.host.running import starting_settings
from appliance.host.settings import Settings
from appliance.observe.logs import log_to_stderr, set_level
from appliance.store.database import Store

log = logging.getLogger("appliance.controller")

_STOP_SECONDS = 8.0
_WATCHDOG_SECONDS = 5.0


def main(home: Home) -> int:
    forbid_core_dumps()
    use_one_heap()
    settings = starting_settings(home)
    set_level(settings.logs.level)
    Store(home.store).close()
    home.prepare()
    # The kernel frees it when the process ends, after any write that is still under way.
    _take_lock(home)
    home.lock(LOCK_NAME).write_text(f"{os.getpid()}\n", encoding="ascii")
    home.prepare_sockets()
    home.admin_socket.unlink(missing_ok=True)
    return asyncio.new_event_loop().run_until_complete(_run(home, settings))


def _take_lock(home: Home) -> None:
    # Someone who only looks at the lock holds it for a moment.
    for _ in range(20):
        if Lock.take(home.lock(LOCK_NAME)):
            return
        time.sleep(0.025)
    raise Conflict(f"A controller is already running for {home.root}. Stop it first.")


async def _run(home: Home, settings: Settings) -> int:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    servers = AdminServers(create_app(Backend(home, settings)), home, settings.network)
    work = [
        asyncio.create_task(servers.run(), name="the admin API"),
        asyncio.create_task(_show_life(home), name="the watchdog"),
        *start_loops(home, settings),
    ]
    asked = asyncio.create_task(stopping.wait())
    ended, _ = await asyncio.wait([*work, asked], return_when=asyncio.FIRST_COMPLETED)
    died = ended - {asked}
    for task in died:
        cause = None if task.cancelled() else task.exception()
        log.critical("%s has ended, so the controller stops", task.get_name(), exc_info=cause)
    for task in work:
        task.cancel()
    await asyncio.wait(work, timeout=_STOP_SECONDS)
    home.admin_socket.unlink(missing_ok=True)
    return 1 if died else 0


async def _show_life(home: Home) -> None:
    """From the event loop that everything else runs on, so that systemd notices when it sticks."""
    while not home.admin_socket.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    notify_systemd("READY=1")
    while True:
        notify_systemd("WATCHDOG=1")
        await asyncio.sleep(_WATCHDOG_SECONDS)


if __name__ == "__main__":
    log_to_stderr("controller")
    if len(sys.argv) != 2:
        sys.exit("usage: python -m appliance.controller HOME")
    try:
        status = main(Home.find(sys.argv[1]))
    except TokenboothError as error:
        sys.exit(f"tokenbooth: {error}")
    # Not sys.exit, which would wait for ever on a thread that is stuck in a GPU driver.
    os._exit(status)
