import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import anthropic
import pytest

from appliance.gateway.access import Holder
from appliance.gateway.catalog import CANARIES
from appliance.gateway.dialects.base import Intake
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.padded_relay import PaddedRelay
from appliance.gateway.reply import Reply
from appliance.host.settings import PaddingSettings
from appliance.protocol.errors import ENGINE_FAILED
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.simulator import faults
from tests.support.waiting import wait_for
from tests.support.watching import only_record

SIZE = 512
HELLO = [{"role": "user", "content": "Say hello."}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def frames_of(tenant, **fields):
    with tenant.stream(**{"max_tokens": 20, "temperature": 0, **fields}) as response:
        *frames, done = response.raise_for_status().read().split(b"\n\n")[:-1]
    assert done == b"data: [DONE]"
    return [frame + b"\n\n" for frame in frames]


def text_of(frames):
    choices = (choice for frame in frames for choice in json.loads(frame[6:])["choices"])
    return "".join(choice["delta"].get("content", "") for choice in choices)


def test_frames_have_one_size_and_the_same_text_and_cost(box):
    box.inject(tokens_per_second=50)
    plain, padded = box.tenant(), box.tenant(padded=True)
    bare, frames = frames_of(plain), frames_of(padded, stream_options={"include_usage": True})
    assert {len(frame) for frame in frames} == {SIZE}
    assert all("obfuscation" in json.loads(frame[6:]) for frame in frames)
    assert text_of(frames) == text_of(bare)
    assert only_record(padded)["cost_nano"] == only_record(plain)["cost_nano"]


@pytest.mark.parametrize("by_tenant", [False, True])
def test_a_request_overrules_its_tenant(box, by_tenant):
    options = {"include_obfuscation": not by_tenant}
    frames = frames_of(box.tenant(padded=by_tenant), stream_options=options)
    assert all((b"obfuscation" in frame) != by_tenant for frame in frames)


def test_what_does_not_fit_takes_whole_blocks(box):
    fields = {"logprobs": True, "top_logprobs": 10, "n": 2, "temperature": 1}
    sizes = {len(frame) for frame in frames_of(box.tenant(padded=True), **fields)}
    assert max(sizes) > SIZE
    assert {size % SIZE for size in sizes} == {0}


def test_a_silent_engine_does_not_show_on_the_wire(box):
    box.inject(pause_after_tokens=2)
    with box.tenant(padded=True).stream(max_tokens=20) as response:
        lines = (line for line in response.iter_lines() if line)
        frames = [next(lines) for _ in range(8)]
    assert {len(frame) + 2 for frame in frames} == {SIZE}
    assert json.loads(frames[-1][6:])["choices"][0]["delta"] == {}


def test_a_stream_that_was_retried_is_paced_too(box):
    tenant = box.tenant(padded=True)
    frames_of(tenant)
    usual = only_record(tenant)["engine_id"]
    [address] = [engine["address"] for engine in box.engines() if engine["id"] == usual]
    box.inject(pause_after_tokens=2)
    faults.inject(Path(address), fail_next=1)
    with tenant.stream(max_tokens=20) as response:
        lines = (line for line in response.iter_lines() if line)
        assert {len(next(lines)) + 2 for _ in range(8)} == {SIZE}
    assert wait_for(lambda: tenant.records()[1:], "its record")[0]["engine_id"] != usual


def test_a_failure_comes_between_events_and_charges_only_what_was_sent(box):
    box.inject(tokens_per_second=50, error_after_tokens=15)
    tenant = box.tenant(padded=True)
    with tenant.stream(max_tokens=50, logprobs=True, top_logprobs=10) as response:
        events = [json.loads(line[6:]) for line in response.iter_lines() if line]
    assert events.pop()["error"]["code"] == "engine_failed"
    sent = sum(len((e["choices"][0]["logprobs"] or {"content": ()})["content"]) for e in events)
    assert only_record(tenant)["completion_tokens"] <= sent


def test_unmodified_libraries_read_it(box):
    box.inject(tokens_per_second=50)
    tenant = box.tenant(padded=True)
    client, chat = tenant.openai(), {"model": box.model, "messages": HELLO, "max_tokens": 10}
    wanted = client.chat.completions.create(**chat, temperature=0).choices[0].message.content
    chunks = client.chat.completions.create(**chat, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    asked = {"model": box.model, "input": HELLO, "max_output_tokens": 10, "temperature": 0}
    events = client.responses.create(**asked, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == wanted
    theirs = anthropic.Anthropic(base_url=box.url, api_key=tenant.key)
    with theirs.messages.stream(**chat) as stream:
        assert stream.get_final_message().usage.output_tokens == 10
    forced = {**chat, "max_tokens": 100, "tools": [TOOL], "tool_choice": "required"}
    chunks = client.chat.completions.create(**forced, stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert isinstance(json.loads("".join(call.function.arguments or "" for call in calls)), dict)


def test_a_client_that_stalls_stalls_the_engines_socket_and_loses_nothing():
    async def run():
        sent, gate, tokens = [], asyncio.Event(), 2000

        async def send(message):
            await gate.wait()
            sent.append(message.get("body", b""))

        body = {"model": "m", "prompt": "a", "stream": True, "logprobs": 1}
        dialect, holder = OpenAiDialect(Endpoint.TEXT), Holder(*reversed(CANARIES[0]))
        request = await dialect.read(Intake(holder, json.dumps(body).encode(), FieldRules()))
        target = SimpleNamespace(public_name="m", rollout_id=None)
        order = SimpleNamespace(request=request, target=target, prompt_tokens=1)
        pace = PaddingSettings(frame_bytes=16_384, cadence_ms=10)
        relay = PaddedRelay(order, dialect, Reply({}, None, send), lambda: None, pace)
        choice = {"index": 0, "text": "x", "logprobs": {"tokens": ["x"]}}
        last = {**choice, "finish_reason": "stop"}
        unread = [b"data: %b\n\n" % json.dumps({"choices": [c]}).encode() for c in (choice, last)]
        unread = [*[unread[0]] * (tokens - 1), unread[1], b"data: [DONE]\n\n"]
        engine = SimpleNamespace(status=200, take=lambda: unread.pop(0))
        carrying = asyncio.create_task(relay.carry(engine))
        for _ in range(20):
            await asyncio.sleep(0)
        assert len(unread) > tokens / 2
        carrying.cancel()
        await asyncio.wait([carrying])
        gate.set()
        await relay.fail(ENGINE_FAILED)
        *events, error = (json.loads(e[6:]) for e in b"".join(sent).split(b"\n\n")[:-1])
        assert "error" in error
        assert len(events) == tokens + 1 - len(unread)

    asyncio.run(run())
