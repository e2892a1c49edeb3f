"""The relay's short way for plain text gives a client and the meter what the long way gives."""

import asyncio
import json
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.gateway.dialects.base import Intake
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.errands import CapturedReply
from appliance.gateway.relay import Relay
from appliance.protocol.chunks import ChunkReader
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules

ASKED = b'{"model": "m", "stream": true, "messages": [{"role": "user", "content": "Hi"}]}'
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
# Where in a frame, and what is put there.
ODDITIES = [
    ("delta", {"reasoning": "hm"}),
    ("delta", {"role": "assistant"}),
    ("delta", {"content": None}),
    ("delta", {"tool_calls": [CALL]}),
    ("choice", {"index": 1}),
    ("choice", {"finish_reason": "length"}),
    ("choice", {"finish_reason": "abort"}),
    ("choice", {"logprobs": {"content": []}}),
    ("usage", {"prompt_tokens": 9}),
    ("usage", {"prompt_tokens_details": {"cached_tokens": 4}}),
    ("usage", {"completion_tokens": "many"}),
    ("chunk", {"usage": None}),
    ("chunk", {"error": {"code": 500}}),
]


def frame(count, text, oddity=None):
    delta, usage = {"content": text}, {"prompt_tokens": 7, "completion_tokens": count}
    choice = {"index": 0, "delta": delta, "finish_reason": None, "token_ids": [1]}
    chunk = {"id": "theirs", "choices": [choice], "usage": usage}
    if oddity:
        parts = {"delta": delta, "choice": choice, "usage": usage, "chunk": chunk}
        parts[oddity[0]].update(oddity[1])
    return b"data: %b\n\n" % json.dumps(chunk).encode()


async def relayed(reads, joins):
    dialect, reply = OpenAiDialect(Endpoint.CHAT), CapturedReply(b"")
    order = Mock(request=await dialect.read(Intake(Mock(), ASKED, FieldRules())))
    order.target.public_name, reply.request_id = "m", "ours"
    with patch("time.time", return_value=0):
        relay = Relay(order, dialect, reply, lambda: None)
    relay.joins_frames = joins
    engine = Mock(status=200, complete=True, take=Mock(side_effect=[*reads, b""]))
    [failure] = await asyncio.gather(relay.carry(engine), return_exceptions=True)
    return bytes(reply.body), relay.meter.counts(), relay.delivered, repr(failure)


@st.composite
def reads(draw):
    texts = st.text(max_size=4) | st.just('"}\n\ndata: {')
    oddities = st.none() | st.none() | st.none() | st.sampled_from(ODDITIES)
    pieces = [b""]
    for count in range(1, draw(st.integers(2, 9))):
        data = frame(count, draw(texts), draw(oddities))
        cut = draw(st.sampled_from([0, 0, 0, 3, 40, -1, None]))
        pieces[-1] += data[:cut]
        pieces += [] if cut is None else [data[cut:]]
    return [piece for piece in pieces if piece] + [b"data: [DONE]\n\n"]


def by_the_long_way(reads, joins):
    with patch.object(ChunkReader, "plain", return_value=None):
        return asyncio.run(relayed(reads, joins))


@settings(max_examples=200)
@given(reads(), st.booleans())
def test_both_ways_give_the_same_bytes_counts_and_failure(reads, joins):
    assert asyncio.run(relayed(reads, joins)) == by_the_long_way(reads, joins)


@pytest.mark.parametrize("oddity", ODDITIES, ids=str)
def test_nothing_but_text_is_overlooked(oddity):
    reads = [frame(1, "a"), frame(2, "b", oddity), b"data: [DONE]\n\n"]
    assert asyncio.run(relayed(reads, joins=False)) == by_the_long_way(reads, joins=False)


def test_text_after_the_first_token_takes_the_short_way():
    reads = [frame(1, "a"), frame(2, "b") + frame(3, "c"), frame(4, "d")]
    with patch.object(ChunkReader, "feed", autospec=True, side_effect=ChunkReader.feed) as feed:
        sent, counts, delivered, _ = asyncio.run(relayed(reads, joins=True))
    assert feed.call_count == 1
    events = [json.loads(line[5:]) for line in sent.split(b"\n\n")[:-1]]
    assert [event["choices"][0]["delta"]["content"] for event in events] == ["a", "bc", "d"]
    assert (counts.prompt, counts.completion, delivered) == (7, 4, 4)
