"""A worker frees each request as it ends, and what is freed goes back to the system."""

import asyncio
import gc
import platform
import subprocess
import sys
import weakref
from unittest.mock import AsyncMock, Mock

import pytest

from appliance.billing.charges import Charge
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.exchange import Exchange, Post
from appliance.host.settings import Settings
from appliance.protocol.errors import ENGINE_FAILED, ApiError
from appliance.protocol.field_policy import Endpoint

SCRIPT = """
import asyncio, re
from appliance.host.memory import keep_giving_back

def mebibytes():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024

async def main():
    # What is still used lies among what is freed, so the heap cannot simply shrink.
    kept = [b"x" * (4000 + n % 2) for n in range(16_000)][::500]
    before = mebibytes()
    giving = asyncio.create_task(keep_giving_back(0.01))
    async with asyncio.timeout(60):
        while mebibytes() > before - 40:
            await asyncio.sleep(0.05)

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps it")
def test_of_60_mib_that_were_freed_40_leave_the_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


async def ended_exchange():
    """One that watched its client, and failed before any token."""
    watched = asyncio.Event()

    async def receive():
        watched.set()
        await asyncio.Event().wait()

    async def ask(_):
        await watched.wait()
        raise ApiError(ENGINE_FAILED)

    desk = Mock(ask=ask, finish=AsyncMock(return_value=Charge()))
    order = Mock(prompt_tokens=1)
    order.request.configure_mock(endpoint=Endpoint.CHAT, prompt_count=1, n=1, padded=False)
    order.target.configure_mock(public_name="m", rollout_id=None)
    dialect = Mock(OpenAiDialect(Endpoint.CHAT), fail=AsyncMock())
    reply = Mock(request_id="id", receive=receive, sent_headers={})
    post = Post(desk, Mock(), Mock(), Mock(), Mock(), Settings())
    exchange = Exchange(order, dialect, reply, post, 0, 60)
    await exchange.run()
    return weakref.ref(exchange)


def test_an_ended_request_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        assert asyncio.run(ended_exchange())() is None
    finally:
        gc.enable()
