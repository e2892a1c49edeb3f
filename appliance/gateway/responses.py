"""Answers of the ordinary Litestar routes, which are all but the inference ones."""

import logging
from functools import partial
from typing import Any

import msgspec
from litestar import Request, Response
from litestar.exceptions import HTTPException, MethodNotAllowedException, NotFoundException
from msgspec import structs

from appliance.gateway.access import Holder, authenticate
from appliance.gateway.bodies import BodyRoom
from appliance.gateway.headers import Headers, id_headers
from appliance.gateway.reply import Reply
from appliance.gateway.request_ids import new_request_id
from appliance.gateway.worker import Worker
from appliance.gateway.wrong_paths import why_not_found
from appliance.protocol.errors import INTERNAL_ERROR, ApiError, Fault
from appliance.protocol.messages.answer import error_body as anthropic_error

log = logging.getLogger(__name__)

AnyRequest = Request[Any, Any, Any]

WRONG_METHOD = Fault("method_not_allowed", "This route does not take that method.")


def worker_of(request: AnyRequest) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


def holder_of(request: AnyRequest) -> Holder:
    return authenticate(worker_of(request).catalog, dict(request.scope["headers"]))


async def body_of(request: AnyRequest, most_bytes: int) -> bytes:
    """As inference routes read theirs: inflated, and without a byte-order mark."""
    settings = worker_of(request).settings
    room = BodyRoom(structs.replace(settings.gateway, max_body_bytes=most_bytes))
    reply = Reply(dict(request.scope["headers"]), request.receive, request.send)
    return await room.read(reply, 0, settings.deadlines.body_seconds)


async def with_request_id(response: Response[Any]) -> Response[Any]:
    """For answers that `respond` did not make: files, and Litestar's own to OPTIONS."""
    if "x-request-id" not in response.headers:
        response.headers["x-request-id"] = new_request_id()
    return response


def respond(request: AnyRequest, content: object, status: int = 200) -> Response[bytes]:
    return _response(request, new_request_id(), status, msgspec.json.encode(content), [])


def respond_to_error(request: AnyRequest, error: Exception) -> Response[bytes]:
    request_id = new_request_id()
    status = error.status_code if isinstance(error, HTTPException) else 500
    if isinstance(error, ApiError):
        fault = error.fault
    elif status == 404:
        fault = Fault("not_found", why_not_found(request.scope["path"], partial(_exists, request)))
    elif status == 405:
        fault = WRONG_METHOD
    elif status < 500:
        fault = Fault("invalid_value", "The request is not valid for this route.")
    else:
        log.error("Request %s failed.", request_id, exc_info=error)
        fault = INTERNAL_ERROR
    headers = fault.headers()
    if isinstance(error, MethodNotAllowedException):
        headers += [(k.lower().encode(), v.encode()) for k, v in (error.headers or {}).items()]
    is_anthropic = request.scope["path"].endswith(("/messages", "/messages/count_tokens"))
    body = anthropic_error(fault, request_id) if is_anthropic else fault.body(request_id)
    return _response(request, request_id, fault.status, body, headers)


def _exists(request: AnyRequest, path: str) -> bool:
    try:
        request.app.asgi_router.handle_routing(path=path, method="OPTIONS")
    except (NotFoundException, MethodNotAllowedException):
        return False
    return True


def _response(
    request: AnyRequest, request_id: str, status: int, body: bytes, more: Headers
) -> Response[bytes]:
    headers = id_headers(request_id, dict(request.scope["headers"])) + more
    return Response(
        body,
        status_code=status,
        media_type="application/json",
        headers={name.decode(): value.decode() for name, value in headers},
    )
