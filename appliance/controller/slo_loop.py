import asyncio

from appliance.controller.backend import Backend


async def run_slos(backend: Backend) -> None:
    await asyncio.Event().wait()
