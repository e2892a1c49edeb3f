"""Work on the store that is done over and over, for as long as the controller lives."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from appliance import clock
from appliance.controller.kept_store import KeptStore
from appliance.errors import StoreUnavailable
from appliance.host.home import Home
from appliance.store.database import Store

log = logging.getLogger(__name__)


async def run_rounds(
    home: Home, name: str, work: Callable[[Store], None], *, pause_seconds: float
) -> NoReturn:
    """On a thread of its own. A round that fails does not end the loop."""
    kept = KeptStore(home, name, synced=True)
    while True:
        try:
            await kept.run(work)
        except StoreUnavailable:
            pass  # The desk raises the alert, and the next round catches up.
        except Exception:
            log.exception("A round of the %s failed, and will be tried again.", name)
        await asyncio.sleep(clock.seconds_to_beat(pause_seconds))
