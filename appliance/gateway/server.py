"""Granian as the keeper of a gateway's workers, on listening sockets that outlive each of them."""

import contextlib
import logging
import math
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from granian.constants import Interfaces, Loops
from granian.log import LogLevels
from granian.net import SocketHolder  # type: ignore[attr-defined]
from granian.server import MPServer
from granian.server.mp import WorkerProcess

from appliance.gateway.doorway import Cues
from appliance.gateway.front.front import CONNECTIONS_A_WORKER, Front
from appliance.host.certificates import WATCH_SECONDS, CertificateFiles
from appliance.host.ports import BACKLOG
from appliance.host.processes import notify_systemd
from appliance.host.running import retiring_seconds
from appliance.host.settings import Settings

log = logging.getLogger("appliance.gateway")

_CUT_SECONDS = 3
# Beyond the drain: for the desk's last commit.
_EXIT_SECONDS = 20


class Server(MPServer):
    """One worker for each listener. `take_over` is called once all of them accept.

    Without TLS, a worker's front has the listener, and its Granian a socket at `private`-NUMBER.
    """

    def __init__(
        self,
        settings: Settings,
        listeners: Sequence[socket.socket],
        private: Path,
        files: CertificateFiles | None,
        desk: subprocess.Popen[bytes],
        take_over: Callable[["Server"], None],
    ) -> None:
        super().__init__(
            "appliance.gateway",
            interface=Interfaces.ASGI,
            loop=Loops.uvloop,
            workers=len(listeners),
            websockets=False,
            backpressure=CONNECTIONS_A_WORKER,
            respawn_failed_workers=True,
            respawn_interval=0,
            workers_kill_timeout=math.ceil(settings.gateway.drain_seconds) + _CUT_SECONDS,
            log_level=LogLevels.warning,
            # Through our own formatter, which leaves an exception's text out.
            log_dictconfig={"loggers": {"_granian": {"handlers": [], "propagate": True}}},
        )
        inodes = frozenset(os.fstat(each.fileno()).st_ino for each in listeners)
        self.cues = Cues(os.eventfd(0), os.eventfd(0), inodes)
        self.was_replaced = False
        self.on_stop: Callable[[], None] = lambda: None
        self._settings = settings
        self._listeners = listeners
        numbers = () if files else range(len(listeners))
        self._private_paths = [Path(f"{private}-{number:x}") for number in numbers]
        self._private = [
            socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)
            for path in self._private_paths
        ]
        # Of the worker that is being forked.
        self._number = 0
        self._files = files
        self._certificate = files.load() if files else None
        self._renewed = self._certificate
        self._desk = desk
        self._take_over = take_over
        self._stopping = threading.Event()
        # Replaced after a renewal, and still finishing their streams.
        self._leaving: list[WorkerProcess] = []

    def front(self) -> Front | None:
        """In a worker."""
        if not self._private:
            return None
        return Front(self._listeners[self._number], str(self._private_paths[self._number]))

    def remove_private_sockets(self) -> None:
        for path in self._private_paths:
            path.unlink(missing_ok=True)

    def startup(self, spawn_target: Any, target_loader: Any) -> None:
        threading.Thread(target=self._stop_with_desk, daemon=True).start()
        super().startup(spawn_target, target_loader)  # type: ignore[no-untyped-call]
        if not self._workers_become_ready():
            if not self._stopping.is_set():
                log.error("A worker did not start, so the gateway stops.")
                self.signal_handler_interrupt()
            return
        for listener in self._listeners:
            listener.listen(BACKLOG)
        os.eventfd_write(self.cues.go, 1)
        self._take_over(self)
        if self._files:
            threading.Thread(target=self._watch, args=[self._files], daemon=True).start()

    def signal_handler_interrupt(self, *args: object, **kwargs: object) -> None:
        seconds = self._settings.gateway.drain_seconds + _EXIT_SECONDS
        notify_systemd("STOPPING=1", f"EXTEND_TIMEOUT_USEC={seconds * 1e6:.0f}")
        self._desk.send_signal(signal.SIGTERM)
        self._stop()

    def make_way(self) -> None:
        """A successor accepts on our sockets. From any thread."""
        self.was_replaced = True
        super().signal_handler_interrupt()  # type: ignore[no-untyped-call]

    def _stop(self) -> None:
        self._stopping.set()
        super().signal_handler_interrupt()  # type: ignore[no-untyped-call]

    def _stop_with_desk(self) -> None:
        if self._desk.wait():
            log.error("The desk died (status %d), so the gateway stops.", self._desk.returncode)
        self.workers_kill_timeout = _CUT_SECONDS
        self._stop()

    def _init_shared_socket(self) -> None:
        self._sso = None

    def _spawn_worker(self, idx: int, target: Any, callback_loader: Any) -> WorkerProcess:  # type: ignore[override]
        self._number, listener = idx, (self._private or self._listeners)[idx]
        listener.setblocking(False)
        self._shd = SocketHolder(listener.fileno(), bool(self._private), BACKLOG)  # type: ignore[assignment, call-arg]
        if self._certificate:
            self.ssl_ctx = self._certificate.for_granian  # type: ignore[assignment]
        return super()._spawn_worker(idx, target, callback_loader)

    def _workers_become_ready(self) -> bool:
        ready = 0
        while ready < self.workers and not (self.interrupt_signal or self.interrupt_children):
            if select.select([self.cues.ready], [], [], 0.1)[0]:
                ready += os.eventfd_read(self.cues.ready)
        return ready >= self.workers

    def _watch(self, files: CertificateFiles) -> None:
        while not (self._stopping.wait(WATCH_SECONDS) or self.was_replaced):
            if renewed := files.renewed():
                self._renewed = renewed
                self.signal_handler_reload()  # type: ignore[no-untyped-call]

    def _reload(self, spawn_target: Any, target_loader: Any) -> None:
        """Granian reads a certificate only when a worker starts, so new workers take over."""
        self.reload_signal = False
        self.main_loop_interrupt.clear()
        earlier, self._certificate = self._certificate, self._renewed
        if earlier and earlier is not self._certificate:
            earlier.close()
            log.info("The certificate has changed. New connections get the new one.")
        if select.select([self.cues.ready], [], [], 0)[0]:
            os.eventfd_read(self.cues.ready)
        replaced, self.wrks = self.wrks, []
        for worker in replaced:
            worker.interrupt_by_parent = True
        self._spawn_workers(spawn_target, target_loader)  # type: ignore[no-untyped-call]
        self._workers_become_ready()
        _retire(replaced)
        self._leaving = [worker for worker in (*self._leaving, *replaced) if _is_alive(worker)]
        if self.interrupt_signal or self.interrupt_children:
            self.main_loop_interrupt.set()

    def _stop_workers(self) -> None:
        self.on_stop()
        for listener in self._listeners:
            listener.close()
        self.wrks += self._leaving
        if self.was_replaced:
            log.info("A new gateway has taken over. This one finishes its requests.")
            notify_systemd("STATUS=Replaced, and finishing its requests")
            _retire(self.wrks)
            self._desk.send_signal(signal.SIGUSR1)
            deadline = time.monotonic() + retiring_seconds(self._settings) + _CUT_SECONDS
            while any(map(_is_alive, self.wrks)) and not self._stopping.wait(0.1):
                if time.monotonic() > deadline:
                    self.workers_kill_timeout = _CUT_SECONDS
                    break
        super()._stop_workers()  # type: ignore[no-untyped-call]


def _is_alive(worker: WorkerProcess) -> bool:
    return bool(worker.inner.is_alive())


def _retire(workers: Sequence[WorkerProcess]) -> None:
    for worker in workers:
        worker.interrupt_by_parent = True
        if _is_alive(worker) and worker.inner.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.inner.pid, signal.SIGUSR1)
