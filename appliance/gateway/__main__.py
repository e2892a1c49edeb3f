"""The root of the gateway's processes: `python -m appliance.gateway HOME PORT`.

It starts the desk, then lets Granian keep the workers. Without the desk, it stops.
"""

import logging
import math
import os
import resource
import secrets
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from granian.constants import Interfaces, Loops
from granian.log import LogLevels
from granian.server import MPServer
from litestar import Litestar

from appliance.gateway.app import create_app
from appliance.gateway.worker import Worker
from appliance.host.home import Home
from appliance.host.settings import Settings, running_settings
from appliance.observe.logs import log_to_stderr, set_level
from appliance.tenants.salts import read_master_secret

log = logging.getLogger("appliance.gateway")

HOST = "127.0.0.1"
# Granian's own default of 1,024 is filled by idle keep-alive connections too.
_CONNECTIONS_A_WORKER = 32_768
_CORES_A_WORKER = 8
_MOST_DEFAULT_WORKERS = 8
_CUT_SECONDS = 3


class _Server(MPServer):
    def __init__(self, settings: Settings, port: int, desk: subprocess.Popen[bytes]) -> None:
        cores = len(os.sched_getaffinity(0))
        by_cores = min(max(1, cores // _CORES_A_WORKER), _MOST_DEFAULT_WORKERS)
        super().__init__(
            "appliance.gateway",
            address=HOST,
            port=port,
            interface=Interfaces.ASGI,
            loop=Loops.uvloop,
            workers=settings.gateway.workers or by_cores,
            websockets=False,
            backlog=4096,
            backpressure=_CONNECTIONS_A_WORKER,
            respawn_failed_workers=True,
            respawn_interval=0,
            workers_kill_timeout=math.ceil(settings.gateway.drain_seconds) + _CUT_SECONDS,
            log_level=LogLevels.warning,
            # Through our own formatter, which leaves an exception's text out.
            log_dictconfig={"loggers": {"_granian": {"handlers": [], "propagate": True}}},
        )
        self._desk = desk
        self.on_startup(threading.Thread(target=self._stop_with_desk, daemon=True).start)

    def signal_handler_interrupt(self, *args: object, **kwargs: object) -> None:
        self._desk.send_signal(signal.SIGTERM)
        self._stop()

    def _stop(self) -> None:
        super().signal_handler_interrupt()  # type: ignore[no-untyped-call]

    def _stop_with_desk(self) -> None:
        if self._desk.wait():
            log.error("The desk died (status %d), so the gateway stops.", self._desk.returncode)
        self.workers_kill_timeout = _CUT_SECONDS
        self._stop()


def _keep_from_workers(desk_input: IO[bytes]) -> None:
    """Workers are forked. One that kept the desk's input open would keep the desk alive after we
    are killed, and one that kept our signal handlers would ignore a stop while it starts."""
    stops = {signal.SIGINT, signal.SIGTERM}

    def in_worker() -> None:
        desk_input.close()
        for number in stops:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, stops),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, stops),
        after_in_child=in_worker,
    )


def main(root: str, port: str) -> int:
    log_to_stderr("gateway")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    home = Home(Path(root))
    settings, master_secret = running_settings(home), read_master_secret(home.master_secret)
    set_level(settings.logs.level)
    desk_id = secrets.token_hex(6)
    desk_socket = home.sockets / f"desk-{desk_id}"
    arguments = [root, desk_id, str(desk_socket), f"http://{HOST}:{port}"]
    command = [sys.executable, "-P", "-m", "appliance.gateway.desk", *arguments]

    # Leaving this block closes the desk's input, and waits for it to settle what is left.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as desk:
        assert desk.stdin is not None
        assert desk.stdout is not None
        _keep_from_workers(desk.stdin)

        def load_app() -> Litestar:
            return create_app(Worker(home, settings, master_secret, desk_socket))

        try:
            if desk.stdout.readline():
                _Server(settings, int(port), desk).serve(target_loader=load_app, wrap_loader=False)
        finally:
            desk_socket.unlink(missing_ok=True)
    return 1 if desk.returncode else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
