"""The worker's own HTTP/1.1 server, on real sockets, with small apps behind it."""

import asyncio
import gc
import http.client
import json
import os
import resource
import signal
import socket
import struct
import weakref
from contextlib import ExitStack, asynccontextmanager

import pytest
import uvloop

from appliance.benchmark import client as load_client
from appliance.benchmark.scratch import MODEL, scratch_gateway
from appliance.benchmark.servers import mock_engine
from appliance.gateway.front import front as fronts
from appliance.gateway.front.front import Front
from appliance.gateway.reply import DIRECT, is_sent

GET = b"GET /a HTTP/1.1\r\nhost: x\r\n\r\n"
START = {"type": "http.response.start", "status": 200, "headers": []}


def post(body, *headers):
    return b"POST / HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (
        b"".join(header + b"\r\n" for header in headers),
        len(body),
        body,
    )


def piece(body, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


async def echo(scope, receive, send):
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
    said = {name: scope[name] for name in ("method", "path")}
    said |= {"query": scope["query_string"].decode(), "body": body.decode()}
    said["headers"] = {name.decode(): value.decode() for name, value in scope["headers"]}
    await send(START)
    await send(piece(json.dumps(said).encode(), more=False))


async def streaming(scope, receive, send):
    await send(START)
    for body in (b"one", b"", b"two"):
        await send(piece(body))
    await send(piece(b"", more=False))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def head(self):
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        return int(first.split()[1]), dict(line.split(": ", 1) for line in lines)

    async def answer(self):
        status, headers = await self.head()
        return status, json.loads(await self.reader.readexactly(int(headers["content-length"])))

    async def is_closed(self):
        try:
            return await self.reader.read() == b""
        except ConnectionResetError:
            return True


@asynccontextmanager
async def serving(app, granian_socket="nowhere"):
    clients = []

    async def connect():
        clients.append(Client(*await asyncio.open_connection(*front.server)))
        return clients[-1]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        front = Front(listener, granian_socket)
        await front.open(app)
        async with asyncio.timeout(60):
            yield front, connect
            for client in clients:
                client.writer.transport.abort()
            await front.close()


def with_client(app, talk):
    async def run():
        async with serving(app) as (_, connect):
            return await talk(await connect())

    return uvloop.run(run())


CHUNKED = b"transfer-encoding: chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\n"
JAVA = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
SPELLINGS = {
    "stated": b"POST /a%20b?c=%20 HTTP/1.1\r\nContent-Length:  5 \r\n\r\nhello",
    "chunked": b"POST /a%20b?c=%20 HTTP/1.1\r\n" + CHUNKED + b"\r\n",
    "trailer": b"POST /a%20b?c=%20 HTTP/1.1\r\n" + CHUNKED + b"authorization: late\r\n\r\n",
    "absolute": b"POST http://x/a%20b?c=%20 HTTP/1.1\r\ncontent-length: 5\r\n\r\nhello\r\n",
    "upgrade": b"POST /a%20b?c=%20 HTTP/1.1\r\n" + JAVA + b"content-length: 5\r\n\r\nhello",
    "chunked upgrade": b"POST /a%20b?c=%20 HTTP/1.1\r\n" + JAVA + CHUNKED + b"\r\n",
    "1.0": b"POST /a%20b?c=%20 HTTP/1.0\r\nconnection:keep-alive\r\ncontent-length: 5\r\n\r\nhello",
}


@pytest.mark.parametrize("step", [1, 7, 10**6])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_request_is_read_however_it_is_spelled_and_cut(spelling, step):
    async def talk(client):
        sent = SPELLINGS[spelling] * 2 + GET
        for start in range(0, len(sent), step):
            client.send(sent[start : start + step])
            await asyncio.sleep(0)
        return [(await client.answer())[1] for _ in range(3)]

    *posted, got = with_client(echo, talk)
    for said in posted:
        assert (said["path"], said["query"], said["body"]) == ("/a b", "c=%20", "hello")
        assert said["headers"].get("content-length", "5") == "5"
        assert "authorization" not in said["headers"]
    assert got == {"method": "GET", "path": "/a", "query": "", "body": "", "headers": {"host": "x"}}


UNREADABLE = {
    "TLS": (b"\x16\x03\x01\x02\x00\x01", 400),
    "two lengths": (post(b"ab", b"content-length: 1"), 400),
    "length and chunks": (b"POST / HTTP/1.1\r\ncontent-length: 5\r\n" + CHUNKED + b"\r\n", 400),
    "bad chunk": (b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", 400),
    "space before colon": (post(b"", b"a : b"), 400),
    "1.0 in chunks": (b"POST / HTTP/1.0\r\n" + CHUNKED + b"\r\n", 400),
    "version": (b"GET / HTTP/2.0\r\n\r\n", 400),
    "many headers": (post(b"", *[b"a: b"] * 100), 431),
    "large header": (post(b"", b"a: " + b"b" * 420_000), 431),
    "endless header": (b"GET / HTTP/1.1\r\na: " + b"b" * 418_000, 431),
}


@pytest.mark.parametrize("fault", UNREADABLE)
def test_what_is_not_http_is_refused_after_the_answers_that_are_owed(fault):
    sent, status = UNREADABLE[fault]

    async def talk(client):
        client.send(GET + sent * (status != 431))
        assert (await client.answer())[0] == 200
        if status == 431:
            # It is the bytes after the last whole request that are counted.
            client.send(sent)
        return await client.answer(), await client.is_closed()

    (got, said), closed = with_client(echo, talk)
    assert (got, said["error"]["code"], closed) == (status, "invalid_value", True)


def test_requests_that_are_sent_ahead_are_bounded():
    async def talk(client):
        client.send(GET * 200)
        return [(await client.answer())[0] for _ in range(129)], await client.is_closed()

    assert with_client(echo, talk) == ([200] * 128 + [400], True)


@pytest.mark.parametrize(
    ("asked", "framing", "body"),
    [
        (b"GET / HTTP/1.1", "chunked", b"3\r\none\r\n3\r\ntwo\r\n0\r\n\r\n"),
        (b"GET / HTTP/1.0", None, b"onetwo"),
        (b"HEAD / HTTP/1.1", None, b""),
    ],
)
def test_a_stream_is_framed_as_its_client_can_take_it(asked, framing, body):
    async def talk(client):
        client.send(asked + b"\r\nconnection: close\r\n\r\n")
        return (await client.head())[1], await client.reader.read()

    headers, got = with_client(streaming, talk)
    assert (headers.get("transfer-encoding"), headers["connection"], got) == (
        framing,
        "close",
        body,
    )
    assert headers["date"].endswith(" GMT")


def test_a_client_that_waits_is_asked_for_its_body_only_if_that_is_wanted():
    head = post(b"hello", b"Expect: 100-Continue")[:-5]

    async def wanted(client):
        client.send(head)
        assert (await client.head())[0] == 100
        client.send(b"hello")
        return (await client.answer())[1]["body"]

    async def unwanted(client):
        client.send(head)
        status, headers = await client.head()
        await client.reader.read()
        return status, headers["connection"]

    assert with_client(echo, wanted) == "hello"
    assert with_client(streaming, unwanted) == (200, "close")


@pytest.mark.parametrize(
    "headers",
    [[(b"a", b"b\r\nset-cookie: c")], [(b"a", b"b\nc")], None],
    ids=["CRLF", "LF", "no answer"],
)
def test_an_app_that_fails_before_its_answer_gives_a_500(headers):
    async def app(scope, receive, send):
        if headers:
            await send({**START, "headers": headers})
            await send(piece(b"", more=False))

    async def talk(client):
        client.send(GET)
        return await client.answer(), await client.is_closed()

    (status, said), closed = with_client(app, talk)
    assert (status, said["error"]["code"], closed) == (500, "internal_error", True)


@pytest.mark.parametrize("last", [None, b"", b"too long"])
def test_an_answer_that_goes_wrong_midway_is_cut_off(last):
    async def app(scope, receive, send):
        await send({**START, "headers": [(b"content-length", b"5")]})
        await send(piece(b"one"))
        if last is not None:
            await send(piece(last, more=False))

    async def talk(client):
        client.send(GET * 2)
        await client.head()
        return await client.reader.read()

    assert with_client(app, talk) == b"one"


@pytest.mark.parametrize("resets", [False, True])
def test_an_app_hears_of_a_client_that_leaves_and_nothing_is_kept(resets):
    heard, connections = [], []

    async def app(scope, receive, send):
        await receive()
        scope[DIRECT].on_leave = lambda: heard.append("called")
        heard.append("waiting")
        heard.append((await receive())["type"])
        await send(START)
        await send(piece(b"late"))

    async def run():
        async with serving(app) as (front, connect):
            client = await connect()
            client.send(GET)
            await until(lambda: heard)
            connections.extend(map(weakref.ref, front._connections))
            if resets:
                linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                client.writer.get_extra_info("socket").setsockopt(*linger)
            client.writer.close()
            await until(lambda: connections[0]() is None)

    gc.disable()
    try:
        uvloop.run(run())
    finally:
        gc.enable()
    assert heard == ["waiting", "called", "http.disconnect"]


def test_a_body_that_is_not_taken_is_not_read():
    go, sizes = asyncio.Event(), []

    async def app(scope, receive, send):
        await go.wait()
        while (message := await receive())["more_body"]:
            sizes.append(len(message["body"]))
        sizes.append(len(message["body"]))
        await streaming(scope, receive, send)

    async def talk(client):
        client.send(post(bytes(2**25)))
        for _ in range(200):
            await asyncio.sleep(0)
        go.set()
        return await client.head()

    assert with_client(app, talk)[0] == 200
    assert sum(sizes) == 2**25
    assert max(sizes) < 2**19


def test_a_client_that_does_not_read_holds_its_answer_up_and_loses_nothing():
    blocks, lent = [], []

    async def app(scope, receive, send):
        await send(START)
        while is_sent(sending := send(piece(bytes(2**16)))) and len(blocks) < 1000:
            blocks.append(True)
        lent.append(scope[DIRECT].lend_socket())
        await sending
        await send(piece(b"", more=False))

    async def talk(client):
        client.send(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")
        return (await client.reader.read()).count(0)

    assert with_client(app, talk) == 2**16 * (len(blocks) + 1)
    assert len(blocks) < 1000
    # A chunk that was written straight to the socket would overtake what waits.
    assert lent == [None]


def test_a_lent_socket_never_comes_to_mean_another_client():
    lent = []

    async def app(scope, receive, send):
        await receive()
        await send(START)
        await send(piece(b"a"))
        lent.append(scope[DIRECT].lend_socket())
        await receive()

    async def run():
        async with serving(app) as (front, connect):
            first = await connect()
            first.send(GET)
            await first.head()
            inode = os.fstat(lent[0]).st_ino
            first.writer.close()
            await until(lambda: not front.tasks)
            second = await connect()
            second.send(GET)
            await second.head()
            assert os.fstat(lent[0]).st_ino == inode != os.fstat(lent[1]).st_ino

    uvloop.run(run())
    for descriptor in lent:
        os.close(descriptor)


def test_no_socket_is_lent_when_files_run_short(monkeypatch):
    lent = []

    async def app(scope, receive, send):
        await send(START)
        await send(piece(b"a"))
        lent.append(scope[DIRECT].lend_socket())

    async def talk(client):
        client.send(GET)
        await client.head()

    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 8))
    with_client(app, talk)
    assert lent == [None]


def held(release):
    async def app(scope, receive, send):
        await release.wait()
        await echo(scope, receive, send)

    return app


def test_only_a_connection_without_a_request_is_closed_for_waiting(monkeypatch):
    async def run():
        release = asyncio.Event()
        async with serving(held(release)) as (front, connect):
            working, silent, slow = [await connect() for _ in range(3)]
            slow.send(GET[:9])
            working.send(GET)
            await until(lambda: front.tasks)
            monkeypatch.setattr(fronts, "_WAIT_SECONDS", 0)
            assert [await silent.is_closed(), await slow.is_closed()] == [True, True]
            release.set()
            assert (await working.answer())[0] == 200
            assert await working.is_closed()

    monkeypatch.setattr(fronts, "_SWEEP_SECONDS", 0.01)
    uvloop.run(run())


def test_at_the_limit_an_idle_connection_gives_way_and_a_working_one_does_not(monkeypatch):
    async def run():
        release = asyncio.Event()
        async with serving(held(release)) as (front, connect):
            working, idle = await connect(), await connect()
            working.send(GET)
            await until(lambda: front.tasks)
            new = await connect()
            assert await idle.is_closed()
            new.send(GET)
            await until(lambda: len(front.tasks) == 2)
            assert await (await connect()).is_closed()
            release.set()
            assert [(await each.answer())[0] for each in (working, new)] == [200, 200]

    monkeypatch.setattr(fronts, "CONNECTIONS_A_WORKER", 2)
    monkeypatch.setattr(fronts, "_WAIT_SECONDS", 3600)
    uvloop.run(run())


def test_connections_that_wait_are_accepted_many_at_a_time():
    async def run():
        async with serving(echo) as (front, _):
            with ExitStack() as stack:
                for _ in range(50):
                    stack.enter_context(socket.create_connection(front.server))
                turns = 0
                while len(front._connections) < 50:
                    await asyncio.sleep(0)
                    turns += 1
                return turns

    assert uvloop.run(run()) < 10


def test_a_listener_that_a_predecessor_shares_never_blocks():
    with socket.create_server(("127.0.0.1", 0)) as theirs:
        theirs.setblocking(False)
        with socket.socket(fileno=os.dup(theirs.fileno())) as inherited:
            Front(inherited, "nowhere")
            inherited.dup().close()
            assert not os.get_blocking(theirs.fileno())


def test_closing_waits_for_the_answers_that_have_begun():
    async def run():
        release = asyncio.Event()
        async with serving(held(release)) as (front, connect):
            idle, working = await connect(), await connect()
            working.send(GET)
            await until(lambda: front.tasks)
            closing = asyncio.create_task(front.close())
            assert await idle.is_closed()
            assert not closing.done()
            release.set()
            assert (await working.head())[1]["connection"] == "close"
            await closing

    uvloop.run(run())


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def test_http2_is_passed_on_whole_in_both_directions(home):
    sent = PREFACE + os.urandom(2**23)

    async def mirror(reader, writer):
        writer.write(await reader.readexactly(len(sent)))
        writer.close()

    async def run():
        server = await asyncio.start_unix_server(mirror, path := str(home.sockets / "h2"))
        async with server, serving(echo, path) as (_, connect):
            client = await connect()
            client.send(sent[:3])
            await asyncio.sleep(0)
            client.send(sent[3:])
            return await client.reader.read()

    assert uvloop.run(run()) == sent


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ("GET /health/live?name=é HTTP/1.1\r\nhost: x\r\n\r\n".encode(), 200),
        (b"GET http://my_gateway/health/live HTTP/1.1\r\nhost: x\r\n\r\n", 200),
        (b"GET /health/live HTTP/1.1\nhost: x\n\n", 200),
        (b"GET /health/live HTTP/1.1\r\ncontent-length: 0\r\ncontent-length: 0\r\n\r\n", 200),
        (b"BREW /health/live HTTP/1.1\r\nhost: x\r\n\r\n", 405),
        (b"GET /health/live HTTP/1.1\r\na : b\r\n\r\n", 400),
    ],
    ids=["UTF-8", "underscore", "LF", "length twice", "method", "nonsense"],
)
def test_a_box_leaves_what_llhttp_refuses_to_granian(box, sent, status):
    with socket.create_connection(("127.0.0.1", box.port), timeout=60) as connection:
        statuses = []
        for request in (b"GET /health/live HTTP/1.1\r\n\r\n", sent):
            connection.sendall(request)
            answer = http.client.HTTPResponse(connection)
            answer.begin()
            answer.read()
            statuses.append(answer.status)
    assert statuses == [200, status]


@pytest.mark.slow
def test_at_a_stop_an_idle_connection_is_closed_while_granian_still_has_one(tmp_path, home):
    with (
        mock_engine(home.sockets) as engine,
        scratch_gateway(tmp_path / "gateway", engine.socket, "drain_seconds = 3600") as gateway,
        socket.create_connection(("127.0.0.1", gateway.port), timeout=20) as idle,
        socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as piped,
    ):
        said = [{"role": "user", "content": "Hi"}]
        body = {"model": MODEL, "messages": said, "stream": True, "max_tokens": 9999}
        piped.sendall(load_client.post("/v1/chat/completions?é", gateway.key, body))
        assert piped.recv(12) == b"HTTP/1.1 200"
        idle.sendall(b"HEAD /health/live HTTP/1.1\r\n\r\n")
        assert idle.recv(4096).startswith(b"HTTP/1.1 200")
        os.kill(gateway.pid, signal.SIGTERM)
        assert idle.recv(1) == b""


def test_a_box_answers_http2_without_tls(box):
    def frame(kind, flags, stream, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    # In HPACK: GET, http, the path and the authority.
    headers = frame(1, 5, 1, b"\x82\x86\x04\x0c/health/live\x01\x01x")
    with socket.create_connection(("127.0.0.1", box.port), timeout=60) as connection:
        connection.sendall(PREFACE + frame(4, 0, 0) + headers)
        got = b""
        while b'{"status":"live"}' not in got:
            got += (more := connection.recv(4096))
            assert more
