"""Builds the document from the table of operations and the field policy, and serves it."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
from litestar import Response, get

from appliance import __version__
from appliance.gateway.responses import AnyRequest, respond, worker_of
from appliance.gateway.storefront.openapi.answers import Error, Json
from appliance.gateway.storefront.openapi.operations import EVENTS, JSON, OPERATIONS, Operation
from appliance.protocol.errors import KINDS
from appliance.protocol.fields import FieldReader

_ABOUT = (
    "Request bodies may be gzipped. A top-level field that is not listed is refused, unless the "
    "account is lenient. Answers can hold more fields than are listed. Amounts named *_nano are "
    "whole billionths of the provider's currency."
)
_REQUEST_ID = {
    "X-Request-Id": {"description": "The id that is billed.", "schema": {"type": "string"}}
}
_KEYS: list[Json] = [{"bearer": []}, {"apiKey": []}]
_SECURITY = {"required": _KEYS, "optional": [*_KEYS, {}], "none": []}


@get(["/openapi.json", "/v1/openapi.json"])
async def openapi(request: AnyRequest) -> Response[bytes]:
    settings = worker_of(request).settings
    return respond(request, document(settings.storefront.name, settings.gateway.ignored_fields))


@cache
def document(name: str, also_ignored: tuple[str, ...]) -> msgspec.Raw:
    writer = _Writer(also_ignored)
    paths: dict[str, Json] = {}
    for tag, operations in OPERATIONS.items():
        for route, operation in operations.items():
            method, path = route.lower().split()
            paths.setdefault(path, {})[method] = writer.operation(tag, route, operation)
    whole = {
        "openapi": "3.1.0",
        "info": {"title": f"{name} API", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": writer.components,
            "responses": {"Error": writer.error()},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }
    # JSON Schema's patterns have no \A and \Z.
    encoded = msgspec.json.encode(whole)
    return msgspec.Raw(encoded.replace(rb'"\\A', b'"^').replace(rb'\\Z"', b'$"'))


class _Writer:
    def __init__(self, also_ignored: tuple[str, ...]) -> None:
        self._also_ignored = also_ignored
        # In one go, so that shapes of the same name are told apart.
        kinds = [Error, *_all_types()]
        schemas, self.components = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        self._schemas = dict(zip(kinds, schemas, strict=True))

    def operation(self, tag: str, route: str, operation: Operation) -> Json:
        answer = operation.answer
        content = {answer: {}} if isinstance(answer, str) else self._as_json(answer)
        if operation.streams:
            content[EVENTS] = {"schema": {"type": "string"}}
        success = {"description": "The answer.", "headers": _REQUEST_ID, "content": content}
        written: Json = {
            "operationId": "_".join(re.findall(r"[a-z0-9]+", route.lower())),
            "summary": operation.summary,
            "tags": [tag],
            "security": _SECURITY[operation.key],
            "parameters": [*self._parameters(route, operation)],
            "responses": {
                str(operation.status): success,
                "default": {"$ref": "#/components/responses/Error"},
            },
        }
        if operation.body is not None:
            content = {operation.body_type: {"schema": self._body(operation.body)}}
            written["requestBody"] = {"required": True, "content": content}
        return written

    def error(self) -> Json:
        statuses = sorted({kind.status for kind in KINDS.values()})
        lines = [
            f"- {status}: {', '.join(code for code in KINDS if KINDS[code].status == status)}"
            for status in statuses
        ]
        about = "\n".join(["A refusal or a failure. The values of `code`, by status:", "", *lines])
        return {"description": about, "headers": _REQUEST_ID, "content": self._as_json(Error)}

    def _as_json(self, kind: Any) -> Json:
        return {JSON: {"schema": self._schemas[kind]}}

    def _parameters(self, route: str, operation: Operation) -> Iterator[Json]:
        for name in re.findall(r"\{(\w+)\}", route):
            yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name, kind in operation.query.items():
            required = name in operation.required_query
            yield {"name": name, "in": "query", "required": required, "schema": self._schemas[kind]}

    def _body(self, body: Any) -> Json:
        if not isinstance(body, FieldReader):
            return self._schemas[body]
        ignored = sorted({*body.ignored, *self._also_ignored})
        return {
            "type": "object",
            "properties": {
                **{name: {"description": "Accepted, and not forwarded."} for name in ignored},
                **{name: self._schemas[kind] for name, kind in _fields(body).items()},
            },
            "required": body.required,
            # A null is as good as no field.
            "additionalProperties": {"type": "null"},
        }


def _fields(reader: FieldReader) -> Json:
    return {
        name: kind if name in reader.required else kind | None
        for name, kind in reader.types.items()
    }


def _all_types() -> Iterator[Any]:
    for operations in OPERATIONS.values():
        for operation in operations.values():
            yield from operation.query.values()
            if not isinstance(operation.answer, str):
                yield operation.answer
            if isinstance(operation.body, FieldReader):
                yield from _fields(operation.body).values()
            elif operation.body is not None:
                yield operation.body
