"""Keeps the usage folder up to date, for as long as the controller lives."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from appliance import clock
from appliance.analytics.export import export_last
from appliance.analytics.keeper import UsageKeeper
from appliance.controller.backend import Backend
from appliance.controller.rounds import surviving
from appliance.errors import StoreUnavailable
from appliance.store.database import Store

_PAUSE_SECONDS = 3.0


async def run_export(backend: Backend) -> None:
    """Not `run_rounds`: it hurries while it is behind, and has a last round when it is stopped."""
    home, thread = backend.home, ThreadPoolExecutor(1, "export")
    keeper = UsageKeeper(home, backend.settings.usage)

    def one_round() -> bool:
        with surviving("export"), Store(home.store) as store:
            return keeper.round(store, clock.now())
        return True

    def last_round() -> None:
        try:
            with Store(home.store) as store:
                keeper.sampler.flush(store)
        except StoreUnavailable:
            return
        export_last(home)

    try:
        while True:
            if await asyncio.wrap_future(thread.submit(one_round)):
                await asyncio.sleep(_PAUSE_SECONDS)
    finally:
        await asyncio.wrap_future(thread.submit(last_round))
