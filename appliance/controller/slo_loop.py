"""Tallies new request records, for as long as the controller lives."""

import asyncio
import logging
import time
from functools import partial
from typing import NoReturn

from appliance import clock
from appliance.controller.backend import Backend
from appliance.controller.kept_store import KeptStore
from appliance.errors import StoreUnavailable
from appliance.observe.desks import is_alive
from appliance.observe.slo.follower import follow
from appliance.store.database import Store

log = logging.getLogger(__name__)

_ROUND_SECONDS = 2.0
# Between the transactions of a backlog, so that the desk gets the write lock.
_BREATH_SECONDS = 0.01


async def run_slos(backend: Backend) -> NoReturn:
    kept, lives = KeptStore(backend.home, "slos"), partial(is_alive, backend.home)
    last = time.monotonic()

    def one_round(store: Store) -> bool:
        nonlocal last
        elapsed, last = time.monotonic() - last, time.monotonic()
        return follow(store, lives, clock.now(), round(elapsed * clock.SECOND))

    while True:
        is_behind = False
        try:
            is_behind = await kept.run(one_round)
        except StoreUnavailable:
            pass  # The alerts' loop tells of it, and the next round catches up.
        except Exception:
            log.exception("A round of the SLOs failed, and will be tried again.")
        await asyncio.sleep(_BREATH_SECONDS if is_behind else _ROUND_SECONDS)
