"""`tokenbooth restart`: the checks before one, its record, and how `up` is asked for one."""

import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from appliance import clock
from appliance.billing.currency import fix_currency
from appliance.errors import Conflict, TokenboothError, Unavailable
from appliance.host.certificates import check_certificate
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.host.settings import Settings, load_settings
from appliance.observe import events
from appliance.observe.desks import DeskReport, live_desks
from appliance.store.database import Store
from appliance.store.migrations import migrate
from appliance.tenants import audit
from appliance.tenants.salts import check_master_secret

START_SECONDS = 180.0
_POLL_SECONDS = 0.05


class Restarted(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    gateway_pid: int
    controller_pid: int | None
    # The requests that earlier gateways are still finishing.
    finishing: int


def settings_for_restart(home: Home) -> Settings:
    """Raises, with nothing stopped, for whatever is known to keep a new gateway from starting."""
    settings = load_settings(home)
    check_certificate(home, settings.network)
    check_master_secret(home.master_secret)
    with Lock.wait(home.lock("store")):
        migrate(home.store)
    with Store(home.store) as store:
        fix_currency(store, settings.billing.currency)
    return settings


def wait_for_desk(
    home: Home, store: Store, gateway_pid: int, check: Callable[[], None]
) -> DeskReport:
    """Until that gateway admits. `check` raises when it never will."""
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        for desk in live_desks(store, home):
            if desk.gateway_pid == gateway_pid:
                return desk
        check()
        time.sleep(_POLL_SECONDS)
    raise Unavailable(f"The new gateway was not ready after {START_SECONDS:g} s.")


def record_restart(store: Store, desk: DeskReport, controller_pid: int | None) -> Restarted:
    finishing = store.value("SELECT count(*) FROM open_requests WHERE desk != ?", [desk.id])
    message = f"A new gateway has taken over. The earlier one finishes {finishing} requests."
    act = audit.Act(audit.BOX, clock.now())
    with store.write():
        events.record(store, events.Event(act.at, "info", "restarted", "gateway", message))
        audit.record(store, act, "box.restart", "box", None, {"gateway_pid": desk.gateway_pid})
    return Restarted(
        url=desk.url,
        gateway_pid=desk.gateway_pid,
        controller_pid=controller_pid,
        finishing=finishing,
    )


def ask_up(home: Home) -> Restarted:
    """Connecting is the request. `up` answers when it is done."""
    with socket.socket(socket.AF_UNIX) as line:
        try:
            line.connect(str(_up_socket(home)))
            answer = line.makefile("rb").read()
        except (FileNotFoundError, ConnectionError):
            answer = b""
    if not answer:
        raise Conflict(
            f"The `up` of {home.root} is starting, is stopping, or is of an earlier release. "
            "Wait for it, or stop it and start it again."
        )
    outcome = msgspec.json.decode(answer, type=Restarted | str)
    if isinstance(outcome, str):
        raise Unavailable(outcome)
    assert isinstance(outcome, Restarted)
    return outcome


class RestartRequests:
    """The other end of `ask_up`. Only the home's owner can reach the socket."""

    def __init__(self, home: Home) -> None:
        _up_socket(home).unlink(missing_ok=True)
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(str(_up_socket(home)))
        self._door.listen()

    def serve(self, restart: Callable[[], Restarted], seconds: float) -> None:
        """Waits this long for a request."""
        self._door.settimeout(seconds)
        try:
            line, _ = self._door.accept()
        except TimeoutError:
            return
        with line:
            try:
                outcome: Restarted | str = restart()
            except (TokenboothError, OSError) as error:
                outcome = str(error)
            # Whoever asked may have pressed Ctrl-C.
            with contextlib.suppress(OSError):
                line.sendall(msgspec.json.encode(outcome))

    def close(self) -> None:
        self._door.close()


def _up_socket(home: Home) -> Path:
    return home.sockets / "up"
