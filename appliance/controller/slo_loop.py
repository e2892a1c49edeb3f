"""Tallies new request records, for as long as the controller lives."""

import asyncio
import time
from functools import partial
from typing import NoReturn

from appliance import clock
from appliance.controller.backend import Backend
from appliance.controller.kept_store import KeptStore
from appliance.controller.rounds import surviving
from appliance.observe.desks import is_alive
from appliance.observe.slo.follower import follow
from appliance.store.database import Store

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
        with surviving("SLOs"):
            is_behind = await kept.run(one_round)
        await asyncio.sleep(_BREATH_SECONDS if is_behind else _ROUND_SECONDS)
