"""Work on the store that is done over and over, for as long as the controller lives."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from appliance import clock
from appliance.controller.kept_store import KeptStore
from appliance.errors import StoreUnavailable
from appliance.host.home import Home
from appliance.store.database import Store

log = logging.getLogger(__name__)


@contextmanager
def surviving(name: str) -> Iterator[None]:
    """Around one round of a loop, which its failure must not end."""
    try:
        yield
    except StoreUnavailable:
        pass  # It has an alert of its own, and the next round catches up.
    except Exception:
        log.exception("A round of the %s failed, and will be tried again.", name)


async def run_rounds(
    home: Home, name: str, work: Callable[[Store], None], *, pause_seconds: float
) -> NoReturn:
    """On a thread of its own."""
    kept = KeptStore(home, name, synced=True)
    while True:
        with surviving(name):
            await kept.run(work)
        await asyncio.sleep(clock.seconds_to_beat(pause_seconds))
