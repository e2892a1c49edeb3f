"""Ends every engine of a home, when the box stops."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from appliance import clock
from appliance.errors import NotFound, StoreUnavailable
from appliance.fleet.engine_rows import note_all_stopped
from appliance.fleet.launcher import Launcher
from appliance.fleet.local_launcher import LocalLauncher
from appliance.host.home import Home
from appliance.store.database import Store

_GRACE_SECONDS = 3.0
_MOST_AT_ONCE = 32


def stop_all_engines(home: Home, launcher: Launcher | None = None) -> None:
    """Call it when the gateway has drained and no controller runs. It works without the store."""
    launcher = launcher or LocalLauncher(home)
    with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
        list(threads.map(lambda at: launcher.find(at).end(_GRACE_SECONDS), launcher.addresses()))
    # Rows that cannot be written now are put right by the next controller.
    with contextlib.suppress(NotFound, StoreUnavailable), Store(home.store) as store:
        note_all_stopped(store, clock.now(), "the box was stopped")
