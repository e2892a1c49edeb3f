"""The public app of one worker."""

from functools import partial

from litestar import Litestar, Response, route
from litestar.datastructures import State

from appliance.gateway import (
    account_routes,
    batch_routes,
    canary,
    feedback_routes,
    key_routes,
    model_routes,
)
from appliance.gateway.cors import Cors
from appliance.gateway.dialects import anthropic, responses
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.parts import inference_route
from appliance.gateway.responses import (
    AnyRequest,
    respond,
    respond_to_error,
    with_request_id,
    worker_of,
)
from appliance.gateway.store_pool import StorePool
from appliance.gateway.storefront import marketplace_routes, page_routes
from appliance.gateway.storefront.openapi.document import openapi
from appliance.gateway.worker import Worker
from appliance.protocol.errors import api_error
from appliance.protocol.field_policy import Endpoint


@route("/health/live", http_method=["GET", "HEAD"])
async def live(request: AnyRequest) -> Response[bytes]:
    return respond(request, {"status": "live"})


@route("/health/ready", http_method=["GET", "HEAD"])
async def ready(request: AnyRequest) -> Response[bytes]:
    if not worker_of(request).is_ready:
        raise api_error("pool_cold", "No pool can serve yet.")
    return respond(request, {"status": "ready"})


def create_app(worker: Worker) -> Litestar:
    parts = [feature.part(worker) for feature in (responses, anthropic, batch_routes, canary)]
    app = Litestar(
        [
            *(inference_route(worker, e.value, partial(OpenAiDialect, e)) for e in Endpoint),
            *(route for part in parts for route in part.routes),
            live,
            ready,
            openapi,
            *model_routes.ROUTES,
            *account_routes.ROUTES,
            *key_routes.ROUTES,
            *feedback_routes.ROUTES,
            *marketplace_routes.ROUTES,
            *page_routes.ROUTES,
        ],
        state=State({"worker": worker, "store_pool": StorePool(worker.home)}),
        lifespan=[worker.running(), *(span for part in parts for span in part.lifespan)],
        exception_handlers={Exception: respond_to_error},
        after_request=with_request_id,
        logging_config=None,
        openapi_config=None,
    )
    if origins := worker.settings.storefront.cors_origins:
        app.asgi_handler = Cors(app.asgi_handler, origins)
    return app
