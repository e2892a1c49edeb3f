"""How a feature joins a worker's app."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from litestar import asgi
from litestar.handlers import ASGIRouteHandler
from litestar.types import ASGIApp, ControllerRouterHandler, Receive, Scope, Send

from appliance.gateway.dialects.base import Dialect
from appliance.gateway.reply import Reply
from appliance.gateway.responses import WRONG_METHOD
from appliance.gateway.worker import Worker


class Part(NamedTuple):
    routes: Sequence[ControllerRouterHandler] = ()
    # Entered once the worker has its catalog, and left before it stops.
    lifespan: Sequence[AbstractAsyncContextManager[None]] = ()


def inference_route(worker: Worker, path: str, dialect: Callable[[], Dialect]) -> ASGIRouteHandler:
    """Raw ASGI, because this is the path that every token takes. See `with_shortcut`."""
    worker.dialects[path] = dialect

    @asgi(path, copy_scope=False)
    async def infer(scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(dict(scope["headers"]), receive, send)
        if scope.get("method") == "POST":
            await worker.serve(dialect(), reply)
        else:
            reply.headers.append((b"allow", b"POST"))
            await dialect().fail(reply, WRONG_METHOD)

    return infer


def with_shortcut(app: ASGIApp, worker: Worker) -> ASGIApp:
    """Takes inference past the router, whose wrapper around `send` would wake a task for every
    frame. A browser's request goes the long way, for its CORS headers."""

    def route(scope: Any, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("method") == "POST" and (dialect := worker.dialects.get(scope["path"])):
            headers = dict(scope["headers"])
            if b"origin" not in headers:
                return worker.serve(dialect(), Reply(headers, receive, send))
        return app(scope, receive, send)

    return route
