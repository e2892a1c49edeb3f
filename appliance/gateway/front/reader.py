"""Turns what a client sends into calls. llhttp decides where each begins and ends."""

from collections import deque
from typing import Any
from urllib.parse import unquote

import httptools

from appliance.gateway.front.call import Call, Wire
from appliance.gateway.headers import Headers

# Both are Granian's too.
_MOST_HEAD_BYTES, _MOST_HEADERS = 408 * 1024, 100
# Of requests that a client sends before it has its answers.
_MOST_AHEAD = 128
_FRAMING = (b"content-length", b"transfer-encoding")
NOT_HTTP = 400, "This is not valid HTTP/1.1. Check the request's line, headers and framing."
_TOO_LARGE = 431, f"Send at most {_MOST_HEADERS} headers, and {_MOST_HEAD_BYTES} bytes of them."
_TOO_FAR_AHEAD = 400, f"Send at most {_MOST_AHEAD} requests ahead on one connection."


class Unreadable(Exception):
    """Its arguments are a status and a message."""


class Reader:
    __slots__ = (
        "_call",
        "_headers",
        "_parser",
        "_shared",
        "_since_progress",
        "_size",
        "_target",
        "_wire",
        "calls",
        "is_in_message",
    )

    def __init__(self, wire: Wire, shared: dict[str, Any]) -> None:
        """`shared` is what the scopes of one connection have in common."""
        self._wire = wire
        self._shared = shared
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._size, self._since_progress = b"", 0, 0
        self._headers: Headers = []
        # Whose body is being read.
        self._call: Call | None = None
        # Those whose head has come, and which nobody has taken yet.
        self.calls: deque[Call] = deque()
        self.is_in_message = False

    def feed(self, data: bytes) -> None:
        """Raises `Unreadable`."""
        self._since_progress += len(data)
        try:
            while data:
                data = self._feed_up_to_upgrade(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            raise Unreadable(*cause.args if isinstance(cause, Unreadable) else NOT_HTTP) from None
        # The parser gathers a header, or a trailer, before it shows any of it.
        if self._since_progress > _MOST_HEAD_BYTES:
            raise Unreadable(*_TOO_LARGE)

    def close(self) -> None:
        """These refer back to us, and the collector seldom runs."""
        del self._parser, self._wire
        self._call = None
        self.calls.clear()

    def _feed_up_to_upgrade(self, data: bytes) -> bytes:
        """Java's client offers HTTP/2 with each request. llhttp takes it that we accept, and skips
        the body, so a new parser is told of just that body."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            assert self._call is not None
            headers = self._call.scope["headers"]
            framing = b"".join(b"%b: %b\r\n" % pair for pair in headers if pair[0] in _FRAMING)
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n" % framing)
            return data[upgrade.args[0] :]
        return b""

    def on_message_begin(self) -> None:
        self.is_in_message = True

    def on_url(self, piece: bytes) -> None:
        if self._call is None:
            self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        """Trailers come here too, and are dropped."""
        if self._call is None:
            self._headers.append((name.lower(), value.rstrip(b" \t")))
            self._size += len(value)
            if len(self._headers) > _MOST_HEADERS:
                raise Unreadable(*_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self._call is not None:
            return
        parser, target, headers = self._parser, self._target, self._headers
        if self._size + len(target) > _MOST_HEAD_BYTES:
            raise Unreadable(*_TOO_LARGE)
        self._target, self._headers, self._size, self._since_progress = b"", [], 0, 0
        version, named = parser.get_http_version(), dict(headers)
        if version != "1.1" and (version != "1.0" or b"transfer-encoding" in named):
            raise Unreadable(*NOT_HTTP)
        if len(self.calls) >= _MOST_AHEAD:
            raise Unreadable(*_TOO_FAR_AHEAD)
        if target[:1] == b"/" and b"#" not in target:
            path, _, query = target.partition(b"?")
        else:
            url = httptools.parse_url(target)
            path, query = url.path or b"/", url.query or b""
        text = path.decode(errors="replace")
        scope = {
            **self._shared,
            "http_version": version,
            "method": parser.get_method().decode(),
            "path": unquote(text) if "%" in text else text,
            "raw_path": path,
            "query_string": query,
            "headers": headers,
            "state": {},
        }
        call = self._call = Call(self._wire, scope, keeps_alive=parser.should_keep_alive())
        if b"expect" in named:
            call.awaits_continue = named[b"expect"].lower() == b"100-continue" and version == "1.1"
        self.calls.append(call)

    def on_body(self, piece: bytes) -> None:
        assert self._call is not None
        self._since_progress = 0
        self._call.add(piece)

    def on_message_complete(self) -> None:
        assert self._call is not None
        if not self._parser.should_upgrade():
            self._call.end_body()
            self._call, self._since_progress, self.is_in_message = None, 0, False
