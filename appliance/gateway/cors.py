"""Lets scripts on other sites call the API. A box that names no site never runs this."""

from collections.abc import Sequence
from typing import Any

from litestar.types import ASGIApp, Receive, Scope, Send

from appliance.gateway.headers import Headers, id_headers
from appliance.gateway.request_ids import new_request_id

_PREFLIGHT: Headers = [
    (b"access-control-allow-methods", b"GET, HEAD, POST, DELETE"),
    # The longest that Chromium honours.
    (b"access-control-max-age", b"7200"),
]


class Cors:
    """Around the router, so that errors and raw routes are covered. Cookies are never allowed."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        self._app = app
        self._origins = frozenset(origin.encode() for origin in origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = dict(scope["headers"])
        allowed = b"*" if b"*" in self._origins else sent.get(b"origin")
        added: Headers = [(b"vary", b"Origin")]
        if allowed not in self._origins:
            allowed = None
        if allowed:
            added.append((b"access-control-allow-origin", allowed))
            if scope.get("method") == "OPTIONS" and b"access-control-request-method" in sent:
                await _answer_preflight(send, sent, added)
                return

        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                own = [*message["headers"]]
                names = b", ".join(dict.fromkeys(name for name, _ in own))
                exposed = [(b"access-control-expose-headers", names)] if allowed else []
                message = {**message, "headers": own + added + exposed}
            await send(message)

        await self._app(scope, receive, send_with_headers)


async def _answer_preflight(send: Any, sent: dict[bytes, bytes], added: Headers) -> None:
    headers = id_headers(new_request_id(), sent) + added + _PREFLIGHT
    # Libraries add headers of their own, and none reaches an engine.
    if asked := sent.get(b"access-control-request-headers"):
        headers.append((b"access-control-allow-headers", asked))
    await send({"type": "http.response.start", "status": 204, "headers": headers})
    await send({"type": "http.response.body", "body": b""})
