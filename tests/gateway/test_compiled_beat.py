"""The compiled beat gives a client and the meter what Python gives, whatever an engine sends."""

import asyncio
import json
import os
import re
import socket
from contextlib import ExitStack
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.gateway import lanes, patterns, text_run
from appliance.gateway.dialects.base import Intake
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.engine_client import EngineConnection
from appliance.gateway.relay import Relay
from appliance.gateway.reply import SENT, Reply
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.plain_text import read_plain
from tests.support.compiler import CAN_COMPILE
from tests.support.shared_data import shared

pytestmark = pytest.mark.skipif(not CAN_COMPILE, reason="needs a C compiler and Python's headers")

ASKED = b'{"model": "m", "stream": true, "messages": [{"role": "user", "content": "Hi"}]}'
FRAME = (
    b'data: {"id":"theirs","choices":[{"index":0,"delta":{"content":"%b"},"logprobs":null,'
    b'"finish_reason":null}],"usage":{"prompt_tokens":7,"total_tokens":%b,"completion_tokens":%b},'
    b'"kv_transfer_params":null}\n\n'
)
TEMPLATE = b'data: {"ours":%b}\n\n'


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def frame(count, text=b"a"):
    return chunk(FRAME % (text, b"%d" % (count + 7), b"%d" % count))


class Client:
    """A real socket. Once that has been full, the rest is kept as a transport would keep it."""

    def __init__(self, stack, is_small):
        self.ours, self.theirs = map(stack.enter_context, socket.socketpair())
        self.ours.setblocking(False)
        if is_small:
            self.ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        self.kept = b""

    def send(self, message):
        if data := message.get("body") and chunk(message["body"]):
            try:
                self.kept += data[0 if self.kept else self.ours.send(data) :]
            except BlockingIOError:
                self.kept += data
        return SENT

    def lend_socket(self):
        return None if self.kept else os.dup(self.ours.fileno())

    def send_rest(self, rest):
        self.kept += rest

    def got(self):
        self.ours.shutdown(socket.SHUT_WR)
        with self.theirs.makefile("rb") as file:
            return file.read() + self.kept


async def relayed(reads, is_small=False):
    with ExitStack() as stack:
        client, lane, dialect = Client(stack, is_small), lanes.Lane(), OpenAiDialect(Endpoint.CHAT)
        ours, engine = map(stack.enter_context, socket.socketpair())
        ours.setblocking(False)
        reply = Reply({}, None, client.send, client)
        order = Mock(request=await dialect.read(Intake(Mock(), ASKED, FieldRules())))
        order.target.public_name, reply.request_id = "100%", "ours"
        with patch("time.time", return_value=0):
            relay = Relay(order, dialect, reply, lambda: None)
        relay.joins_frames, connection, seen = True, EngineConnection("engine"), []
        connection.connection_made(Mock(get_extra_info=lambda _: ours))
        connection.data_received(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        connection.gather_in(lane)
        carrying = asyncio.gather(relay.carry(connection), return_exceptions=True)
        # The second is the one that is cut into a pattern.
        for number, data in enumerate([frame(1), frame(2), frame(3), *reads]):
            await asyncio.sleep(0)
            engine.sendall(data)
            lane.read()
            if number % 3 == 0:
                relay.catch_up()
                seen.append((relay.meter.counts(), relay.delivered))
        await asyncio.sleep(0)
        connection.connection_lost(None)
        [failure] = await carrying
        return client.got(), relay.meter.counts(), relay.delivered, seen, repr(failure)


def in_python(reads, is_small=False):
    with patch.object(lanes, "compiled", None), patch.object(patterns, "compiled", None):
        return asyncio.run(relayed(reads, is_small))


ODD_TEXTS = [
    *(rb"\"", rb"\\", rb"\n\r\t\b\f", rb"\/", rb"\u00e9", rb"\ud83d", rb"\x", b"\\", b'"', b"\\\0"),
    *(b"\0", b"\x1f", b"\x7f", b"\n", b"", b"%b", b"x" * 1900, b"x" * 3900, b"x" * 5000),
    *("\u0080\u07ff\u0800\ud7ff\ue000\U00010000\U0010ffff".encode(), b"\x80", b"\xc1\xbf"),
    *(b"\xc3", b"\xc3a", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xe2\x82", b"\xe2\x82\xc0"),
    *(b"\xf0\x8f\xbf\xbf", b"\xf4\x90\x80\x80", b"\xf5\x80\x80\x80", b'a"},"x":{"y":"'),
]
ODD_COUNTS = [b"0", b"00", b"07", b"-1", b"1.5", b"1e2", b"a", b"", b"9" * 15, b"9" * 20, b"null"]
ODD_READS = [
    *(frame(4, text) for text in ODD_TEXTS),
    *(chunk(FRAME % (b"a", b"11", count)) for count in ODD_COUNTS),
    *(chunk(FRAME % (b"a", count, b"4")) for count in ODD_COUNTS),
    frame(4).replace(b'_tokens":7', b'_tokens":9'),
    frame(4).replace(b'reason":null', b'reason":"xx"'),
    chunk(FRAME % (b"a", b"11", b"4") * 2),
    *(b"f" + frame(4), b"0" + frame(4), frame(4)[:-1], frame(4)[:-2], frame(4) + b"c"),
    frame(4) + frame(5, b"x" * (4096 - 2 * len(frame(4)))) + frame(6),
]


@pytest.mark.parametrize("odd", ODD_READS, ids=range(len(ODD_READS)))
def test_an_odd_read_has_the_same_outcome(odd):
    reads = [frame(4), odd, frame(7), frame(8)]
    assert asyncio.run(relayed(reads)) == in_python(reads)


@st.composite
def reads(draw):
    texts = st.text(max_size=5).map(
        lambda text: json.dumps(text, ensure_ascii=False)[1:-1].encode()
    )
    pieces = [b""]
    for count in range(4, draw(st.integers(5, 16))):
        data = bytearray(frame(count, draw(texts | texts | texts | st.sampled_from(ODD_TEXTS))))
        if not draw(st.integers(0, 7)):
            data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
        cut = draw(st.sampled_from([0, 0, 0, 0, 0, 2, 70, -1, None, None]))
        pieces[-1] += data[:cut]
        pieces += [] if cut is None else [bytes(data[cut:])]
    return [piece for piece in pieces if piece]


@settings(max_examples=300)
@given(reads(), st.booleans())
def test_any_reads_have_the_same_outcome(reads, is_small):
    assert asyncio.run(relayed(reads, is_small)) == in_python(reads, is_small)


@pytest.mark.parametrize("is_small", [False, True], ids=["with room", "full"])
def test_text_is_carried_without_python_and_a_full_client_loses_none(is_small):
    texts = [f"é\n{count}" * 150 for count in range(4, 30)]
    reads = [
        frame(count, json.dumps(text, ensure_ascii=False)[1:-1].encode())
        for count, text in enumerate(texts, 4)
    ]
    with patch.object(text_run, "read_plain", side_effect=read_plain) as decoded:
        sent, counts, delivered, *_ = asyncio.run(relayed(reads, is_small))
    assert (decoded.call_count == 1) != is_small
    events = [json.loads(line[5:]) for line in sent.splitlines() if line.startswith(b"data:")]
    assert [event["choices"][0]["delta"]["content"] for event in events[3:]] == texts
    assert (counts.prompt, counts.completion, delivered) == (7, 29, 29)


def test_a_run_that_has_paused_writes_to_its_old_socket_no_more():
    run = text_run.TextRun(Mock(), Mock(), Mock(), None)
    pattern = run.pattern = patterns.learn(frame(1), 99, TEMPLATE)
    run.pause()
    assert (run.pattern, pattern.socket) == (None, -1)


@pytest.mark.parametrize(
    "decoy",
    [b'"x":{"delta":{"content":"a"}},"choices"', b'"usage"'],
    ids=["text", "counts"],
)
def test_fields_that_only_look_like_the_text_or_the_counts_make_no_pattern(decoy):
    event = FRAME % (b"a", b"8", b"1")
    if decoy == b'"usage"':
        event = event.replace(decoy, b'"x":{"total_tokens":1,"completion_tokens":1},"usage"')
    else:
        event = event.replace(b'"choices"', decoy)
    assert read_plain(chunk(event))
    assert patterns.learn(chunk(event), 99, TEMPLATE) is None


def test_the_frames_of_real_vllm_make_patterns():
    captures = shared("vllm-captures").rglob("*.*")
    events = [e for path in captures for e in re.findall(rb"data: \{.*\n\n", path.read_bytes())]
    plain = [chunk(event) for event in events if read_plain(chunk(event))]
    assert plain
    assert all(patterns.learn(data, 99, TEMPLATE) for data in plain)
