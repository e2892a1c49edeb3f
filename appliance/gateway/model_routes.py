"""The models that the caller can use. To it, others do not exist."""

from litestar import Response, get
from litestar.params import FromPath

from appliance.gateway.responses import AnyRequest, holder_of, respond, worker_of
from appliance.gateway.storefront.listings import card, listing_of, listings_for


@get("/v1/models")
async def list_models(request: AnyRequest) -> Response[bytes]:
    worker = worker_of(request)
    listings = listings_for(worker.catalog, holder_of(request))
    cards = [card(listing, worker.settings) for listing in listings]
    return respond(request, {"object": "list", "data": cards})


@get("/v1/models/{name:path}")
async def show_model(request: AnyRequest, name: FromPath[str]) -> Response[bytes]:
    worker = worker_of(request)
    listing = listing_of(worker.catalog, holder_of(request), name.removeprefix("/"))
    return respond(request, card(listing, worker.settings))


ROUTES = [list_models, show_model]
