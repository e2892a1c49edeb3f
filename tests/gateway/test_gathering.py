import asyncio
import json
import os
import socket
from contextlib import ExitStack
from unittest.mock import AsyncMock, Mock

import pytest
import uvloop

from appliance.admission.limiter import Allowance
from appliance.benchmark import mock_engine as mock
from appliance.benchmark.loads import Load, Subject
from appliance.benchmark.scratch import MODEL, scratch_gateway
from appliance.benchmark.servers import mock_engine
from appliance.billing.charges import Charge
from appliance.gateway import messages
from appliance.gateway.dialects.base import Intake
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.engine_client import ConnectionCut, EngineConnection, Engines
from appliance.gateway.errands import CapturedReply
from appliance.gateway.exchange import Exchange, Post
from appliance.gateway.gathering import Gatherer, interval_for, window_for
from appliance.gateway.lanes import MOST_READ, Lane
from appliance.gateway.pacing import Pace
from appliance.host.settings import Settings
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def test_the_window_follows_the_load_up_to_its_setting():
    assert [window_for(rate, 0.05) for rate in (0, 999, 1000, 3000, 10**6)] == [
        *(0, 0, 0.025, 0.05, 0.05)
    ]
    assert window_for(10**6, 0) == 0


def test_an_interval_holds_no_token_for_longer_than_the_window():
    gaps = (0.005, 0.012, 0.02, 0.03, 0.046, 1)
    assert [interval_for(gap, 0.05) for gap in gaps] == [1, 4, 3, 2, 1, 1]
    assert [interval_for(0.02, window) for window in (0, 0.025)] == [1, 2]


def pace_of(engine, streams):
    """Each makes 50 tokens in a second."""
    pace = Pace()
    pace.add(engine, streams, 50 * streams, 1)
    return pace


def test_two_frames_that_came_close_tell_nothing_of_the_pace():
    pace = Pace()
    pace.add("engine", 1, 1, 0.0001)
    assert (pace.gaps(), pace.tokens_a_second()) == ({}, 0)


def test_a_look_in_a_burst_widens_the_window_and_never_narrows_it():
    async def run():
        gatherer = Gatherer(0.05)
        gatherer.foresee(pace_of("engine", 99))
        assert (gatherer.window, gatherer.interval("engine")) == (0.05, 3)
        gatherer.foresee(Pace())
        assert (gatherer.window, gatherer.interval("engine")) == (0.05, 3)
        gatherer.follow(Pace())
        assert (gatherer.window, gatherer.interval("engine")) == (0, 1)

    uvloop.run(run())


async def relayed(address, pace, **fields):
    """What the engine was asked, what the client got, and what the desk was told."""
    asked = []

    class Engine(mock._Connection):
        def _begin(self, request):
            asked.append(request)
            super()._begin(request)

    server = await asyncio.get_running_loop().create_unix_server(lambda: Engine(1), address)
    desk, gatherer, dialect = AsyncMock(), Gatherer(0.05), OpenAiDialect(Endpoint.CHAT)
    dispatched = messages.Dispatched(
        id="", address=address, priority=0, max_tokens=10, lowered_by=None, allowance=Allowance()
    )
    desk.ask.side_effect, desk.finish.return_value = [dispatched], Charge()
    gatherer.follow(pace)
    said = [{"role": "user", "content": "Hello."}]
    body = json.dumps({"model": "m", "messages": said, "stream": True, "seed": 1, **fields})
    order = Mock(salt="s", prompt_tokens=1, lowered_by=None)
    order.target.configure_mock(engine_name="m", public_name="m", rollout_id=None)
    order.holder.tenant.padded = False
    order.request = await dialect.read(Intake(order.holder, body.encode(), FieldRules()))
    reply, post = CapturedReply(b""), Post(desk, Engines(), gatherer, Mock(), Mock(), Settings())
    async with server:
        await Exchange(order, dialect, reply, post, 0, 60).run()
    events = [json.loads(line[6:]) for line in reply.body.splitlines() if b"{" in line]
    text = "".join(each["delta"].get("content", "") for e in events for each in e["choices"])
    return asked[0], text, desk.finish.call_args.args, events


TOOLS = {"tools": [{"type": "function", "function": {"name": "look"}}]}


@pytest.mark.parametrize(
    ("engine", "streams", "fields", "interval"),
    [("ours", 99, {}, 3), ("ours", 9, {}, None), ("ours", 99, TOOLS, None), ("far", 99, {}, None)],
    ids=["busy", "quiet", "with tools", "an engine of unknown pace"],
)
def test_a_busy_worker_asks_for_fewer_frames(home, engine, streams, fields, interval):
    pace = pace_of(str(home.sockets / engine), streams)
    asked, text, (finish, _), _ = uvloop.run(relayed(str(home.sockets / "ours"), pace, **fields))
    assert asked.get("stream_interval") == interval
    assert text == mock.expected_text(10)
    assert (finish.ending.outcome, finish.counts.completion) == ("completed", 10)


@pytest.mark.parametrize(("streams", "patience"), [(99, 0.025), (9, 0)], ids=["busy", "quiet"])
def test_an_ending_that_waits_for_others_holds_no_text(home, streams, patience):
    address = str(home.sockets / "ours")
    *_, (_, waited), events = uvloop.run(relayed(address, pace_of(address, streams), seed=20))
    *_, last = (choice for event in events for choice in event["choices"])
    assert (waited, last["finish_reason"]) == (patience, "length")
    assert bool(last["delta"]) == (not patience)


def test_the_body_of_a_refusal_is_not_taken_for_a_stream():
    async def run():
        connection = EngineConnection("engine")
        connection.connection_made(Mock())
        connection.listener, changed = Mock(), connection.change()
        connection.data_received(b"HTTP/1.1 400 No\r\ncontent-length: 9\r\n\r\n{")
        return connection.listener.called, changed.done(), connection.take()

    assert uvloop.run(run()) == (False, True, b"{")


def read_once(*sent, hangs_up=False):
    """The reader of each socket, after one beat. The first one fails."""
    lane, readers = Lane(), [Mock(pattern=None, **{"on_read.return_value": None}) for _ in sent]
    readers[0].on_read.side_effect = [ValueError, None]
    with ExitStack() as stack:
        for data, reader in zip(sent, readers, strict=True):
            ours, engine = map(stack.enter_context, socket.socketpair())
            lane.add(ours.fileno(), reader)
            engine.sendall(data)
            if hangs_up:
                engine.close()
        lane.read()
    return readers


def test_a_stream_that_fails_is_ended_and_costs_the_others_nothing():
    failed, other = read_once(b"a", b"b")
    assert [call.args[0] for call in failed.on_read.call_args_list] == [b"a", b""]
    assert [call.args[0] for call in other.on_read.call_args_list] == [b"b"]


def test_a_socket_that_one_read_does_not_empty_goes_back_to_the_event_loop():
    _, little, much = read_once(b"a", b"b", bytes(MOST_READ + 1))
    _, ended = read_once(b"a", b"b", hangs_up=True)
    assert [each.leave_lane.call_count for each in (little, much, ended)] == [0, 1, 1]


@pytest.mark.parametrize("ending", [b"0\r\n\r\n", b""])
def test_a_gathered_connection_is_read_only_on_the_beat_and_leaves_its_lane(home, ending):
    async def run():
        accepted, lane, path = asyncio.Queue(), Lane(), str(home.sockets / "engine")
        await asyncio.start_unix_server(lambda _, writer: accepted.put_nowait(writer), path)
        connection = await Engines().connect(path)
        engine = await accepted.get()
        connection.gather_in(lane)
        engine.write(HEAD + b"1\r\na\r\n1\r\nb\r\n")
        for _ in range(5):
            await asyncio.sleep(0)
        assert connection.take() == b""
        lane.read()
        assert connection.take() == b"ab"
        os.write(engine.get_extra_info("socket").fileno(), ending)
        if not ending:
            engine.close()
            await engine.wait_closed()
        lane.read()
        assert (connection.lane, connection.reusable) == (None, bool(ending))
        if not ending:
            with pytest.raises(ConnectionCut):
                connection.take()

    uvloop.run(run())


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "gathers"), [("", True), ("window_ms = 0", False)])
def test_a_busy_worker_gathers_and_bills_every_token(tmp_path, home, settings, gathers):
    with (
        mock_engine(home.sockets) as engine,
        scratch_gateway(tmp_path / "gateway", engine.socket, settings) as gateway,
    ):
        subject = Subject(gateway.port, gateway.pid, gateway.key, MODEL)
        [lone] = subject.drive(Load(1, 1, tokens=10))
        busy = subject.drive(Load(100, 100, tokens=400, fields={"seed": 5}))
        assert len(subject.whole) == subject.sent
        assert gateway.billed_tokens() == dict(subject.whole)
    # One event for the role, one for each token, and one for the usage.
    assert len(lone.events()) == 12
    assert any(len(answer.events()) < 402 for answer in busy) == gathers
    assert {answer.events()[1]["choices"][0]["delta"]["content"] for answer in busy} == {" t1"}
