"""The page for tenants: plain files, and the catalog that it shows before it has a key."""

import hashlib
from functools import cache
from pathlib import Path

from litestar import Response, get, route
from litestar.params import FromPath

from appliance.gateway.responses import AnyRequest, respond, worker_of
from appliance.gateway.storefront.listings import card, public_listings
from appliance.protocol.errors import api_error

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'"),
    *("connect-src 'self'", "base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"),
    # The browser itself then refuses to parse any string as HTML.
    *("require-trusted-types-for 'script'", "trusted-types 'none'"),
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    """Read together, so that an upgrade on disk cannot mix two releases in one page."""
    folder = Path(__file__).with_name("page")
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in _TYPES}


@route("/", http_method=["GET", "HEAD"])
async def front_page(request: AnyRequest) -> Response[bytes]:
    if worker_of(request).settings.storefront.page:
        return _file(request, "index.html")
    # Claude Code probes this path before its first request.
    return respond(request, {"api": "/v1", "openapi": "/openapi.json"})


@get("/page/{name:str}")
async def page_file(request: AnyRequest, name: FromPath[str]) -> Response[bytes]:
    _require_page(request)
    if name not in _files():
        raise api_error("not_found", "The page has no such file.")
    return _file(request, name)


@get("/v1/catalog")
async def catalog(request: AnyRequest) -> Response[bytes]:
    _require_page(request)
    worker = worker_of(request)
    told = worker.settings.storefront
    cards = [card(listing, worker.settings) for listing in public_listings(worker.catalog)]
    return respond(request, {"name": told.name, "contact": told.contact, "data": cards})


def _require_page(request: AnyRequest) -> None:
    if not worker_of(request).settings.storefront.page:
        message = "This provider has no public page. With a key, GET /v1/models lists its models."
        raise api_error("not_found", message)


def _file(request: AnyRequest, name: str) -> Response[bytes]:
    content = _files()[name]
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(b"", status_code=304, headers=headers)
    return Response(content, media_type=_TYPES[Path(name).suffix], headers=headers)


ROUTES = [front_page, page_file, catalog]
