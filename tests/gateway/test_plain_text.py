"""The relay's short way for plain text gives a client and the meter what the long way gives."""

import asyncio
import json
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.gateway import text_run
from appliance.gateway.dialects.base import Intake
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.engine_client import EngineConnection
from appliance.gateway.relay import Relay
from appliance.gateway.reply import SENT, Reply
from appliance.protocol.chunks import ChunkReader
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.plain_text import read_plain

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


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Client:
    """Its socket takes `room` bytes of each write that is made straight to it."""

    def __init__(self, room):
        self.room, self.got, self.open = room, b"", 0

    def send(self, message):
        self.got += chunk(message["body"]) if message.get("body") else b""
        return SENT

    def lend_socket(self):
        self.open += self.room is not None
        return None if self.room is None else 7

    def send_rest(self, rest):
        self.got += rest

    def write(self, _, data):
        if not self.room:
            raise BlockingIOError
        self.got += data[: self.room]
        return min(self.room, len(data))

    def close(self, _):
        self.open -= 1


class Numbered(OpenAiDialect):
    """Like Responses, it words no two frames alike."""

    number = 0

    def text_template(self):
        return None

    def frames(self, choices):
        numbered = []
        for choice in choices:
            self.number += 1
            numbered.append(b"id: %d\n%b" % (self.number, super().frames([choice])))
        return b"".join(numbered)


async def relayed(reads, joins, room, kind):
    dialect, client = kind(Endpoint.CHAT), Client(room)
    reply = Reply({}, None, client.send, client)
    order = Mock(request=await dialect.read(Intake(Mock(), ASKED, FieldRules())))
    order.target.public_name, reply.request_id = "100%", "ours"
    with patch("time.time", return_value=0):
        relay = Relay(order, dialect, reply, lambda: None)
    relay.joins_frames, engine, seen = joins, EngineConnection("engine"), []
    engine.connection_made(Mock())
    engine.data_received(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    carrying = asyncio.gather(relay.carry(engine), return_exceptions=True)
    with patch.object(text_run, "os", client):
        for number, data in enumerate([*reads, chunk(b"data: [DONE]\n\n") + chunk(b"")]):
            await asyncio.sleep(0)
            engine.data_received(data)
            if number % 3 == 2:
                relay.catch_up()
                seen.append((relay.meter.counts(), relay.delivered))
        [failure] = await carrying
    assert not client.open
    return client.got, relay.meter.counts(), relay.delivered, seen, repr(failure)


@st.composite
def reads(draw):
    texts = st.text(max_size=4) | st.sampled_from(['"}\n\ndata: {', "%b\r\n"])
    oddities = st.none() | st.none() | st.none() | st.sampled_from(ODDITIES)
    pieces = [b""]
    for count in range(1, draw(st.integers(2, 12))):
        data = frame(count, draw(texts), draw(oddities))
        # An event can be cut by HTTP's chunks, and a chunk by the reads.
        cut = draw(st.sampled_from([0, 0, 0, 0, 0, 5, -2]))
        data = b"".join(chunk(part) for part in (data[:cut], data[cut:]) if part)
        cut = draw(st.sampled_from([0, 0, 0, 0, 1, 4, 40, -1, -2, None]))
        pieces[-1] += data[:cut]
        pieces += [] if cut is None else [data[cut:]]
    return [piece for piece in pieces if piece]


def both_ways(reads, joins=False, room=10**6, kind=OpenAiDialect):
    short = asyncio.run(relayed(reads, joins, room, kind))
    with patch.object(text_run.TextRun, "resume", return_value=False):
        return short, asyncio.run(relayed(reads, joins, room, kind))


@settings(max_examples=300)
@given(
    reads(),
    st.booleans(),
    st.sampled_from([10**6, 10**6, 9, 0, None]),
    st.sampled_from([OpenAiDialect, Numbered]),
)
def test_both_ways_give_the_same_bytes_counts_and_failure(reads, joins, room, kind):
    short, long = both_ways(reads, joins, room, kind)
    assert short == long


def opened(*reads):
    """The first frame opens the short way."""
    return [chunk(frame(1, "a")), chunk(frame(2, "b")), *reads]


@pytest.mark.parametrize("oddity", ODDITIES, ids=str)
def test_nothing_but_text_is_overlooked(oddity):
    short, long = both_ways(opened(chunk(frame(3, "c")), chunk(frame(4, "d", oddity))))
    assert short == long


@pytest.mark.parametrize("after", [b"", chunk(frame(4, "d"))], ids=["alone", "with another"])
def test_a_chunk_of_another_length_than_it_states_is_not_taken(after):
    assert read_plain(b"10\r\n%b\r\n%b" % (frame(3, "c"), after)) is None


@pytest.mark.parametrize("room", [10**6, None], ids=["own socket", "through the server"])
def test_text_after_the_first_token_takes_the_short_way(room):
    reads = opened(chunk(frame(3, "c")) + chunk(frame(4, "d")), chunk(frame(5, "e")))
    with patch.object(ChunkReader, "feed", autospec=True, side_effect=ChunkReader.feed) as feed:
        sent, counts, delivered, *_ = asyncio.run(relayed(reads, True, room, OpenAiDialect))
    # The first, and the end.
    assert feed.call_count == 2
    events = [json.loads(line[5:]) for line in sent.splitlines() if line.startswith(b"data:")]
    assert [event["choices"][0]["delta"]["content"] for event in events] == ["a", "b", "cd", "e"]
    assert (counts.prompt, counts.completion, delivered) == (7, 5, 5)
