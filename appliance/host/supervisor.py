"""Runs the gateway and the controller, restarts one that dies, and stops the box in order."""

import contextlib
import time
from collections.abc import Callable

from appliance import clock
from appliance.analytics.export import export_last
from appliance.errors import StoreUnavailable, TokenboothError, Unavailable
from appliance.fleet.shutdown import stop_all_engines
from appliance.host.cache_work import Progress
from appliance.host.children import Child
from appliance.host.home import Home
from appliance.host.ports import Port, check_admin_port
from appliance.host.readiness import waiting_for
from appliance.host.restarts import (
    START_SECONDS,
    Restarted,
    RestartRequests,
    record_restart,
    wait_for_desk,
)
from appliance.host.running import any_desk_lives
from appliance.host.settings import Settings, fix_settings, load_settings
from appliance.observe import events
from appliance.observe.desks import DeskReport, is_applied
from appliance.store.database import Store

_POLL_SECONDS = 0.1
# Beyond the drain: for error events to go out, and for the desk's last commit.
_EXIT_SECONDS = 15.0


class Supervisor:
    """`signals` says how many times the operator has asked for a stop."""

    def __init__(
        self, home: Home, settings: Settings, store: Store, port: Port, signals: Callable[[], int]
    ) -> None:
        fix_settings(home, settings)
        self._home = home
        self._settings = settings
        self._store = store
        self._port = port
        self._signals = signals
        self._gateway = self._new_gateway(port.number)
        self._controller = Child("controller", home.logs / "controller.log", home.root)
        # Gateways that are finishing their requests after a restart.
        self._replaced: list[Child] = []
        self._last_event = events.last_id(store)

    @property
    def url(self) -> str:
        return self._settings.network.local_url(self._port.number)

    @property
    def _children(self) -> tuple[Child, Child]:
        return self._controller, self._gateway

    def start(self, progress: Progress) -> bool:
        """Returns when the box serves, or False if it is asked to stop first."""
        while not self._signals():
            for child in self._children:
                if child.keep() is not None:
                    raise _did_not_start(child)
            if not (awaited := waiting_for(self._home, self._store, self.url)):
                return True
            progress(awaited)
            time.sleep(_POLL_SECONDS)
        return False

    def wait_until_applied(self) -> None:
        revision, deadline = self._store.revision(), time.monotonic() + 5
        while not is_applied(self._store, self._home, revision) and time.monotonic() < deadline:
            time.sleep(0.01)

    def keep_running(self, tell: Callable[[events.Event], None]) -> None:
        """Until asked to stop. `tell` gets each warning and alert."""
        with contextlib.closing(RestartRequests(self._home)) as requests:
            while not self._signals():
                for child in self._children:
                    if (status := child.keep()) is not None:
                        self._note_death(child, status, tell)
                self._replaced = [each for each in self._replaced if not each.has_stopped()]
                with contextlib.suppress(StoreUnavailable):
                    self._last_event, news = events.since(self._store, self._last_event)
                    for event in news:
                        if event.severity != "info":
                            tell(event)
                requests.serve(self._restart, _POLL_SECONDS)

    def stop(self, progress: Progress) -> None:
        """The gateway drains first: vLLM hangs the streams that are open when it is stopped."""
        drain_seconds = self._settings.gateway.drain_seconds
        try:
            progress(
                f"Stopping: running requests get {drain_seconds:g} s to finish "
                "(Ctrl-C again ends them now)"
            )
            self._stop_children([self._gateway, *self._replaced], drain_seconds + _EXIT_SECONDS)
            progress("Stopping engines")
        finally:
            self._stop_children([self._controller], _EXIT_SECONDS)
            stop_all_engines(self._home)
            self._wait_until(lambda: not any_desk_lives(self._home), _EXIT_SECONDS)
            export_last(self._home)

    def _new_gateway(self, port: int) -> Child:
        return Child("gateway", self._home.logs / "gateway.log", self._home.root, port)

    def _restart(self) -> Restarted:
        settings, earlier = load_settings(self._home), self._settings
        if settings.network.admin_port not in (None, earlier.network.admin_port):
            check_admin_port(settings.network)
        try:
            with self._port.moving(settings) as port:
                fix_settings(self._home, settings)
                desk = self._replace_gateway(port)
        except BaseException:
            fix_settings(self._home, earlier)
            raise
        self._settings = settings
        self._replace_controller()
        return record_restart(self._store, desk, self._controller.pid)

    def _replace_gateway(self, port: int) -> DeskReport:
        new = self._new_gateway(port)
        new.keep()
        try:
            desk = wait_for_desk(self._home, self._store, new.pid or 0, lambda: self._check(new))
        except TokenboothError as error:
            new.kill()
            raise Unavailable(f"{error} The running one stays.") from error
        self._replaced.append(self._gateway)
        self._gateway = new
        return desk

    def _replace_controller(self) -> None:
        self._stop_children([self._controller], _EXIT_SECONDS)
        self._home.admin_socket.unlink(missing_ok=True)
        self._controller = Child("controller", self._controller.log, self._home.root)

        def listens() -> bool:
            self._check(self._controller)
            return self._home.admin_socket.exists()

        self._wait_until(listens, START_SECONDS)

    def _check(self, starting: Child) -> None:
        if self._signals():
            raise Unavailable("The box is being stopped.")
        if starting.keep() is not None:
            raise _did_not_start(starting)

    def _stop_children(self, children: list[Child], seconds: float) -> None:
        passed_on = max(self._signals(), 1)

        def stopped() -> bool:
            nonlocal passed_on
            if self._signals() > passed_on:
                passed_on += 1
                for child in children:
                    child.ask_to_stop()
            return all(child.has_stopped() for child in children)

        for child in children:
            child.ask_to_stop()
        self._wait_until(stopped, seconds)
        for child in children:
            child.kill()

    @staticmethod
    def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)

    def _note_death(self, child: Child, status: int, tell: Callable[[events.Event], None]) -> None:
        how = (
            f"was killed by signal {-status}"
            if status < 0
            else f"exited with status {status} ({child.last_words()})"
        )
        message = f"It {how}, and is being restarted. Its log is {child.log}."
        event = events.Event(clock.now(), "warning", "process_died", child.name, message)
        child.keep()
        try:
            events.record(self._store, event)
        except StoreUnavailable:
            tell(event)


def _did_not_start(child: Child) -> Unavailable:
    return Unavailable(f"The {child.name} did not start: {child.last_words()} (see {child.log})")
