import asyncio
import os

import pytest
import uvloop

from appliance.benchmark.loads import Load, Subject
from appliance.benchmark.scratch import MODEL, scratch_gateway
from appliance.benchmark.servers import mock_engine
from appliance.gateway.engine_client import ConnectionCut, Engines
from appliance.gateway.gathering import Lane, window_for

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def test_the_window_follows_the_load_up_to_its_setting():
    assert [window_for(rate, 0.05) for rate in (0, 999, 1000, 3000, 10**6)] == [
        *(0, 0, 0.025, 0.05, 0.05)
    ]
    assert window_for(10**6, 0) == 0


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
