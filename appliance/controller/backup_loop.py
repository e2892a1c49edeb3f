"""Raises the alert for stale backups, which a timer that never fires could not do itself."""

from typing import NoReturn

from appliance import clock
from appliance.controller.rounds import run_rounds
from appliance.host.backup.freshness import alert_if_stale
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.store.database import Store

_PAUSE_SECONDS = 600.0


async def run_backup_watch(home: Home, settings: Settings) -> NoReturn:
    def look(store: Store) -> None:
        alert_if_stale(home, store, settings.backups, clock.now())

    await run_rounds(home, "backups' watch", look, pause_seconds=_PAUSE_SECONDS)
