"""A worker frees each request as it ends, and what is freed goes back to the system."""

import asyncio
import gc
import platform
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from appliance.billing.charges import Charge
from appliance.gateway.access import Holder
from appliance.gateway.canary_requests import TimedReply
from appliance.gateway.catalog import CANARIES
from appliance.gateway.dialects.base import Intake
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.engine_client import EngineConnection
from appliance.gateway.errands import CapturedReply
from appliance.gateway.exchange import Exchange, Post
from appliance.gateway.padded_relay import PaddedRelay
from appliance.gateway.reply import Reply
from appliance.host.memory import keep_giving_back
from appliance.host.settings import PaddingSettings, Settings
from appliance.protocol.errors import ENGINE_FAILED, ApiError
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules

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
THREAD_SCRIPT = """
import asyncio, ctypes, re
from appliance.host.memory import use_one_heap

def mebibytes():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024

def parse_a_large_body():
    # After the first, glibc takes blocks of this size from the thread's heap.
    for _ in range(2):
        len(b"x" * 24 * 2**20)

use_one_heap()
before = mebibytes()
asyncio.run(asyncio.to_thread(parse_a_large_body))
ctypes.CDLL(None).malloc_trim(0)
assert mebibytes() < before + 10
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps it")
def test_of_60_mib_that_were_freed_40_leave_the_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps it")
def test_so_does_what_a_thread_has_freed():
    done = subprocess.run([sys.executable, "-c", THREAD_SCRIPT], capture_output=True, text=True)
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
    reply = Reply({}, receive, None)
    post = Post(desk, Mock(), Mock(), Mock(), Mock(), Settings())
    exchange = Exchange(order, dialect, reply, post, 0, 60)
    await exchange.run()
    return weakref.ref(exchange)


async def ended_errand():
    reply = TimedReply(b"question", leaves_early=True)
    assert (await reply.receive())["body"] == b"question"
    await reply.stream(b"data: answer")
    assert reply.body == b"data: answer"
    assert await reply.receive() == {"type": "http.disconnect"}
    return weakref.ref(reply)


async def ended_padded_relay():
    dialect, reply = OpenAiDialect(Endpoint.TEXT), CapturedReply(b"")
    body = b'{"model": "m", "prompt": "a", "stream": true}'
    request = await dialect.read(Intake(Holder(*reversed(CANARIES[0])), body, FieldRules()))
    target = SimpleNamespace(public_name="m", rollout_id=None)
    order = SimpleNamespace(request=request, target=target, prompt_tokens=1)
    relay = PaddedRelay(order, dialect, reply, lambda: None, PaddingSettings())
    frame = b'data: {"choices": [{"index": 0, "text": "x", "finish_reason": %b}]}\n\n'
    unread = [frame % b"null", b"", frame % b'"stop"' + b"data: [DONE]\n\n"]
    engine = SimpleNamespace(
        status=200, complete=False, take=lambda: unread.pop(0), change=lambda: asyncio.sleep(0)
    )
    await relay.carry(engine)
    await relay.conclude(Charge())
    assert b"[DONE]" in reply.body
    return weakref.ref(relay)


async def failed_connection():
    return weakref.ref(EngineConnection("nowhere"))


@pytest.mark.parametrize(
    "ended", [ended_exchange, ended_errand, ended_padded_relay, failed_connection]
)
def test_an_ended_request_is_freed_without_the_cycle_collector(ended):
    gc.disable()
    try:
        assert asyncio.run(ended())() is None
    finally:
        gc.enable()


def test_a_cycle_is_freed_although_too_little_is_made_to_set_the_collector_off():
    async def run():
        freed, cycle = asyncio.Event(), Mock()
        cycle.itself = cycle
        weakref.finalize(cycle, freed.set)
        del cycle
        giving = asyncio.create_task(keep_giving_back(0.01))
        await asyncio.wait_for(freed.wait(), 30)
        giving.cancel()

    gc.disable()
    try:
        asyncio.run(run())
    finally:
        gc.enable()


def test_a_worker_has_loaded_duckdb_before_a_tenant_asks_for_an_old_request(box):
    """Later, it would stall that worker's streams, and its memory would rise by a step."""
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in box.worker_pids()]
    assert {"_duckdb" in each for each in maps} == {True}
