"""The admin API's OpenAPI document, made from its routes at the first call.

Litestar's own would show another shape of error, and not that unknown fields are refused.
"""

import asyncio
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
from litestar import Litestar, Request, get
from litestar.handlers import HTTPRouteHandler
from litestar.routes import HTTPRoute
from litestar.typing import FieldDefinition

from appliance import __version__
from appliance.client.failures import FailureBody
from appliance.controller.access import READ, roles_of

Json = dict[str, Any]

_ABOUT = (
    "Bodies are strict: an unknown field is refused, and so is an integer written as 5.0. "
    "Amounts named *_nano are whole billionths of the box's currency. "
    "`x-roles` lists the roles that may call an operation."
)


class _Operation(NamedTuple):
    method: str
    path: str
    handler: HTTPRouteHandler

    @property
    def parameters(self) -> list[FieldDefinition]:
        taken = self.handler.parsed_fn_signature.parameters.values()
        return [each for each in taken if each.name not in ("call", "data", "request")]

    @property
    def body(self) -> FieldDefinition | None:
        return self.handler.parsed_fn_signature.parameters.get("data")

    @property
    def answer(self) -> Any:
        return self.handler.parsed_fn_signature.return_type.annotation


@get("/openapi.json", opt=READ)
async def show_openapi(request: Request[Any, Any, Any]) -> Json:
    return await asyncio.to_thread(document, request.app)


@cache
def document(app: Litestar) -> Json:
    operations = list(_operations(app))
    # In one go, so that shapes of the same name are told apart.
    kinds = [FailureBody, *(kind for each in operations for kind in _types(each))]
    listed, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, listed, strict=True))
    paths: dict[str, Json] = {}
    for each in operations:
        paths.setdefault(each.path, {})[each.method] = _described(each, schemas)
    failure = {"description": "A refusal or a failure.", **_content(schemas[FailureBody])}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenbooth admin API", "version": __version__, "description": _ABOUT},
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {"Failure": failure},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operations(app: Litestar) -> Iterator[_Operation]:
    for route in app.routes:
        if isinstance(route, HTTPRoute):
            for handler in route.route_handlers:
                for method in handler.http_methods - {"OPTIONS"}:
                    yield _Operation(method.lower(), route.path_format, handler)


def _types(operation: _Operation) -> Iterator[Any]:
    yield operation.answer
    yield from (parameter.annotation for parameter in operation.parameters)
    if operation.body:
        yield operation.body.annotation


def _described(operation: _Operation, schemas: dict[Any, Json]) -> Json:
    handler = operation.handler
    group = handler.fn.__module__.rpartition(".")[2].removesuffix("_routes")
    answer = {} if handler.status_code == 204 else _content(schemas[operation.answer])
    described = {
        "operationId": f"{group}_{handler.handler_name}",
        "summary": handler.handler_name.replace("_", " ").capitalize(),
        "tags": [group],
        "x-roles": roles_of(handler),
        "parameters": [_parameter(each, operation.path, schemas) for each in operation.parameters],
        "responses": {
            str(handler.status_code): {"description": "The answer.", **answer},
            "default": {"$ref": "#/components/responses/Failure"},
        },
    }
    if body := operation.body:
        required = not body.has_default
        described["requestBody"] = {"required": required, **_content(schemas[body.annotation])}
    return described


def _parameter(parameter: FieldDefinition, path: str, schemas: dict[Any, Json]) -> Json:
    # A URL has no null: such a parameter is left out.
    options = schemas[parameter.annotation].get("anyOf", [schemas[parameter.annotation]])
    [schema] = [option for option in options if option.get("type") != "null"]
    facts = {
        "minimum": getattr(parameter.kwarg_definition, "ge", None),
        "maximum": getattr(parameter.kwarg_definition, "le", None),
        "default": parameter.default if parameter.has_default else None,
    }
    return {
        "name": parameter.name,
        "in": "path" if f"{{{parameter.name}}}" in path else "query",
        "required": not parameter.has_default,
        "schema": schema | {name: fact for name, fact in facts.items() if fact is not None},
    }


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}
