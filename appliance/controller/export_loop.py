import asyncio

from appliance.controller.backend import Backend


async def run_export(backend: Backend) -> None:
    await asyncio.Event().wait()
