"""An answer that needs no body reaches a client that sends all of one before it reads."""

import asyncio
import http.client
import json
import socket
from unittest.mock import AsyncMock

import pytest

from appliance.host import lingering

# More than the kernel's buffers take, and under the gateway's limit.
BODY = bytes(12 * 2**20)


def answer(connection, method, path, body, headers):
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize("headers", [{}, {"connection": "close"}], ids=["kept", "closed"])
@pytest.mark.parametrize("chunked", [False, True], ids=["stated", "chunked"])
@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/v1/chat/completions", 401),
        ("POST", "/v1/nowhere", 404),
        ("GET", "/openapi.json", 200),
    ],
)
def test_the_gateways_answer_arrives_whole(box, method, path, status, chunked, headers):
    connection = http.client.HTTPConnection("127.0.0.1", box.port, timeout=120)
    for _ in range(2):
        assert answer(connection, method, path, [BODY] if chunked else BODY, headers)[0] == status
    connection.close()


def test_a_body_over_the_limit_gets_its_413(box):
    connection = http.client.HTTPConnection("127.0.0.1", box.port, timeout=120)
    _, said = answer(connection, "POST", "/v1/chat/completions", BODY * 3, box.tenant().headers)
    connection.close()
    assert said["error"]["code"] == "body_too_large"


def test_the_admin_apis_answer_arrives_whole(box):
    connection = http.client.HTTPConnection("box")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(120)
        connection.sock.connect(str(box.home.admin_socket))
        assert answer(connection, "POST", "/nowhere", BODY, {})[0] == 404


def discard(receive, *headers):
    async def app(*_):
        pass

    chunked = (b"transfer-encoding", b"chunked")
    scope = {"type": "http", "http_version": "1.1", "headers": [chunked, *headers]}
    asyncio.run(asyncio.wait_for(lingering.lingering(app)(scope, receive, None), 60))


def test_a_body_that_was_never_asked_for_is_not_waited_for():
    receive = AsyncMock(return_value={})
    discard(receive, (b"expect", b"100-continue"))
    receive.assert_not_called()


def test_an_endless_body_is_given_up(monkeypatch):
    monkeypatch.setattr(lingering, "_MOST_BYTES", 1000)
    pieces = [{"body": bytes(100), "more_body": True}] * 50

    async def receive():
        return pieces.pop()

    discard(receive)
    assert len(pieces) == 40


def test_a_body_that_never_comes_is_given_up(monkeypatch):
    monkeypatch.setattr(lingering, "_MOST_SECONDS", 0)
    asked = []

    async def receive():
        asked.append(True)
        await asyncio.Event().wait()

    discard(receive)
    assert asked == [True]
