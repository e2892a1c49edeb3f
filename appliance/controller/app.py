"""The admin API."""

import logging
from typing import Any

import msgspec
from litestar import Litestar, Request, Response
from litestar.datastructures import MutableScopeHeaders, State
from litestar.di import Provide
from litestar.exceptions import HTTPException
from litestar.types import Message, Scope

from appliance.client.failures import LAGGING_HEADER, Failure, FailureBody, to_wire
from appliance.controller import (
    adapter_routes,
    alert_routes,
    batch_routes,
    books_routes,
    credit_routes,
    fleet_routes,
    gate_routes,
    gpu_routes,
    import_routes,
    isolation_routes,
    key_routes,
    maintenance_routes,
    model_routes,
    operator_routes,
    price_routes,
    request_routes,
    rollout_routes,
    screen_routes,
    slo_routes,
    tenant_routes,
    usage_routes,
    webhook_routes,
)
from appliance.controller.access import guard, provide_call
from appliance.controller.backend import Backend
from appliance.controller.openapi import show_openapi
from appliance.errors import Invalid, TokenboothError
from appliance.protocol import json_text

log = logging.getLogger(__name__)

ROUTES = [
    *tenant_routes.ROUTES,
    *key_routes.ROUTES,
    *credit_routes.ROUTES,
    *books_routes.ROUTES,
    *import_routes.ROUTES,
    *webhook_routes.ROUTES,
    *price_routes.ROUTES,
    *operator_routes.ROUTES,
    *fleet_routes.ROUTES,
    *gpu_routes.ROUTES,
    *adapter_routes.ROUTES,
    *model_routes.ROUTES,
    *gate_routes.ROUTES,
    *rollout_routes.ROUTES,
    *isolation_routes.ROUTES,
    *batch_routes.ROUTES,
    *usage_routes.ROUTES,
    *slo_routes.ROUTES,
    *alert_routes.ROUTES,
    *screen_routes.ROUTES,
    *request_routes.ROUTES,
    *maintenance_routes.ROUTES,
    show_openapi,
]


def create_app(backend: Backend) -> Litestar:
    return Litestar(
        ROUTES,
        guards=[guard],
        dependencies={"call": Provide(provide_call)},
        state=State({"backend": backend}),
        exception_handlers={Exception: _render_failure},
        before_request=_check_body,
        before_send=[_mark_lag],
        logging_config=None,
        openapi_config=None,
    )


async def _check_body(request: Request[Any, Any, Any]) -> None:
    """Litestar converts leniently: it would take an `amount_nano` of 5.00 for five billionths."""
    expected = request.route_handler.parsed_fn_signature.parameters.get("data")
    if expected is not None:
        body = await request.body()
        try:
            msgspec.json.decode(body or b"null", type=expected.annotation)
        except json_text.NOT_JSON as error:
            if json_text.is_half_a_pair(body, error):
                raise Invalid(json_text.HALF_A_PAIR) from error
            raise Invalid(f"The body is not the JSON that this route takes: {error}.") from error


def _render_failure(request: Request[Any, Any, Any], error: Exception) -> Response[FailureBody]:
    if isinstance(error, HTTPException) and error.status_code < 500:
        code = "not_found" if error.status_code == 404 else "invalid"
        return Response(FailureBody(Failure(code, _explain(error))), status_code=error.status_code)
    if not isinstance(error, TokenboothError):
        log.error("a %s call failed", request.method, exc_info=error)
        error = TokenboothError("The controller had an internal error. Its log has the place.")
    status, body = to_wire(error)
    challenge = {"www-authenticate": "Bearer"} if status == 401 else {}
    return Response(body, status_code=status, headers=challenge)


def _explain(error: HTTPException) -> str:
    if error.status_code in (404, 405):
        return "The admin API has no such route. Check the method and the path."
    if not isinstance(error.extra, list):
        return f"The request is not valid: {error.detail}."
    faults = "; ".join(f"{fault.get('key')}: {fault.get('message')}" for fault in error.extra)
    return f"The request is not valid. {faults}."


async def _mark_lag(message: Message, scope: Scope) -> None:
    call = scope["state"].get("call")
    if message["type"] == "http.response.start" and call and call.gateway_lagging:
        MutableScopeHeaders.from_message(message)[LAGGING_HEADER] = "1"
