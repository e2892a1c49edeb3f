"""An engine that costs almost nothing: `python -m appliance.benchmark.mock_engine SOCKET PORT 1`.

It answers with numbered tokens: the first at once, the rest 20 ms apart, or `seed` ms if that is
given. It honours `stream_interval`, whose least value is the last argument, and reports cached
tokens by salt as vLLM does.
"""

import asyncio
import sys
import time
import uuid
from functools import partial
from typing import Any, cast

import httptools
import msgspec
import uvloop

GAP_MS = 20

_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_OPENING = b'{"id":"chatcmpl-%b","object":"chat.completion%b","created":%d,"model":"%b",'
_REST = b'"choices":%b,"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d%b}}'
_CACHED = b',"prompt_tokens_details":{"cached_tokens":%d}'
_CHOICE = b'[{"index":0,%b,"logprobs":null,"finish_reason":%b,"token_ids":null}]'
_ROLE = _CHOICE % (b'"delta":{"role":"assistant","content":""}', b"null")
_BLOCK = 16
_MOST_REMEMBERED = 100_000
_seen: set[tuple[object, str]] = set()


def expected_text(tokens: int, first: int = 1) -> str:
    return "".join([f" t{n}" for n in range(first, tokens + 1)])


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _cached_tokens(salt: object, prompt: str, tokens: int) -> int:
    if (key := (salt, prompt[:256])) in _seen:
        return (tokens - 1) // _BLOCK * _BLOCK
    if len(_seen) > _MOST_REMEMBERED:
        _seen.clear()
    _seen.add(key)
    return 0


class _Connection(asyncio.Protocol):
    def __init__(self, least_interval: int) -> None:
        self._least_interval = least_interval
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._body: list[bytes] = []
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        body, self._body = b"".join(self._body), []
        if body:
            self._begin(msgspec.json.decode(body))
        else:
            self._transport.write(_WHOLE % (2, b"{}"))

    def _begin(self, request: dict[str, Any]) -> None:
        self._is_chat, self._streams = "messages" in request, request.get("stream", False)
        texts = [message.get("content") or "" for message in request.get("messages", ())]
        prompt = " ".join(texts) or str(request["prompt"])
        self._prompt = prompt.count(" ") + 1
        self._cached = _CACHED % _cached_tokens(request.get("cache_salt"), prompt, self._prompt)
        self._wanted = request.get("max_tokens") or request["max_completion_tokens"]
        self._interval = max(request.get("stream_interval", 1), self._least_interval)
        self._gap, self._sent = request.get("seed", GAP_MS) / 1000, 0
        kind = b".chunk" if self._streams else b""
        model = request["model"].encode()
        self._opening = _OPENING % (uuid.uuid4().hex.encode(), kind, time.time(), model)
        if self._streams:
            self._transport.write(_STREAM)
            if self._is_chat:
                self._emit(_ROLE, self._cached)
            self._step(self._loop.time(), 1)
        else:
            self._loop.call_later(self._gap * (self._wanted - 1), self._answer_whole)

    def _json(self, choices: bytes, cached: bytes) -> bytes:
        prompt, sent = self._prompt, self._sent
        return self._opening + _REST % (choices, prompt, prompt + sent, sent, cached)

    def _emit(self, choices: bytes, cached: bytes = b"") -> None:
        self._transport.write(_chunk(b"data: %b\n\n" % self._json(choices, cached)))

    def _answer_whole(self) -> None:
        self._sent, text = self._wanted, expected_text(self._wanted).encode()
        said = b'"message":{"role":"assistant","content":"%b"}' if self._is_chat else b'"text":"%b"'
        body = self._json(_CHOICE % (said % text, b'"length"'), self._cached)
        if not self._transport.is_closing():
            self._transport.write(_WHOLE % (len(body), body))

    def _step(self, due: float, tokens: int) -> None:
        if self._transport.is_closing():
            return
        if not self._paused:
            text = expected_text(self._sent + tokens, self._sent + 1).encode()
            self._sent += tokens
            said = b'"delta":{"content":"%b"}' if self._is_chat else b'"text":"%b"'
            finish = b'"length"' if self._sent == self._wanted else b"null"
            self._emit(_CHOICE % (said % text, finish))
        if tokens := min(self._interval, self._wanted - self._sent):
            # A late step slips instead of bursting, so that frames stay apart.
            due = max(due + tokens * self._gap, self._loop.time() + self._gap / 2)
            self._loop.call_at(due, self._step, due, tokens)
        else:
            self._emit(b"[]", self._cached)
            self._transport.write(_chunk(b"data: [DONE]\n\n") + _chunk(b""))


async def _serve(socket: str, port: str, least_interval: str) -> None:
    loop, connect = asyncio.get_running_loop(), partial(_Connection, int(least_interval))
    await loop.create_server(connect, "127.0.0.1", int(port), backlog=4096)
    await (await loop.create_unix_server(connect, socket, backlog=4096)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
