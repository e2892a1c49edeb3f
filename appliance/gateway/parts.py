"""How a feature joins a worker's app."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from litestar import asgi
from litestar.handlers import ASGIRouteHandler
from litestar.types import ASGIApp, ControllerRouterHandler, Receive, Scope, Send

from appliance.gateway.dialects.base import Dialect
from appliance.gateway.reply import DIRECT, Direct, Reply
from appliance.gateway.responses import WRONG_METHOD
from appliance.gateway.worker import Worker

Serve = Callable[[Dialect, Reply], Awaitable[None]]


class Part(NamedTuple):
    routes: Sequence[ControllerRouterHandler] = ()
    # Entered once the worker has its catalog, and left before it stops.
    lifespan: Sequence[AbstractAsyncContextManager[None]] = ()


def inference_route(
    worker: Worker, path: str, dialect: Callable[[], Dialect], serve: Serve | None = None
) -> ASGIRouteHandler:
    """Raw ASGI, because this is the path that every token takes. See `with_shortcut`."""
    answer = serve or worker.serve

    def begin(
        method: str,
        headers: Mapping[bytes, bytes],
        receive: Receive,
        send: Send,
        direct: Direct | None = None,
    ) -> Awaitable[None]:
        spoken, reply = dialect(), Reply(headers, receive, send, direct)
        if spoken.id_header:
            reply.headers.append((spoken.id_header, reply.request_id.encode()))
        if method == "POST":
            return answer(spoken, reply)
        reply.headers.append((b"allow", b"POST"))
        return spoken.fail(reply, WRONG_METHOD)

    @asgi(path, copy_scope=False)
    async def infer(scope: Scope, receive: Receive, send: Send) -> None:
        await begin(str(scope.get("method")), dict(scope["headers"]), receive, send)

    worker.shortcuts[path] = begin
    return infer


def with_shortcut(app: ASGIApp, worker: Worker) -> ASGIApp:
    """Takes inference past the router, whose wrapper around `send` would wake a task for every
    frame. A browser's request goes the long way, for its CORS headers."""

    def route(scope: Any, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("method") == "POST" and (begin := worker.shortcuts.get(scope["path"])):
            headers = dict(scope["headers"])
            if b"origin" not in headers:
                return begin("POST", headers, receive, send, scope.get(DIRECT))
        return app(scope, receive, send)

    return route
