"""Looks inside a field's value for reserved names, and at how deep it goes."""

from collections.abc import Container
from typing import Any

from appliance.protocol import field_policy
from appliance.protocol.errors import ApiError, api_error, quoted

# Under these keys lie a client's own schemas and data, where any name is just a name.
OWN_DATA = frozenset(
    {"parameters", "schema", "value", "input_schema", "parsed", "parsed_arguments", "arguments"}
    | {"annotations", "_meta", "metadata", "structuredContent", "structured_content", "attributes"}
    | {"examples", "input_examples", "output_schema", "outputSchema", "env"}
)
# Labels that are never forwarded. Clients often file them under everyday words.
_LABELS = frozenset({"metadata", "client_metadata"})
_COMMONEST = frozenset({"role", "content", "type", "text", "include_usage"}) - field_policy.RESERVED


def reserved_field(name: str) -> ApiError:
    message = f"The field {quoted(name)} is reserved for the gateway. Remove it."
    return api_error("reserved_field", message, name[:80])


def check_inside(field: str, value: object, own_data: Container[str] = OWN_DATA) -> None:
    """Raises for a reserved name at any depth outside `own_data`, and for too deep a value."""
    is_reserved = field_policy.is_engines_own if field in _LABELS else field_policy.is_reserved
    named: list[Any] = [value]
    free: list[Any] = []
    for _ in range(field_policy.MAX_DEPTH):
        free = free and [inner for outer in free for inner in _containers_in(outer)]
        outers, named = named, []
        for outer in outers:
            if type(outer) is not dict:
                named += _containers_in(outer)
                continue
            for key, inner in outer.items():
                if key not in _COMMONEST and is_reserved(key):
                    raise reserved_field(f"{field}.{key}")
                if type(inner) is dict or type(inner) is list:
                    (free if key in own_data else named).append(inner)
        if not (named or free):
            return
    message = f"{quoted(field)} is nested more than {field_policy.MAX_DEPTH} deep."
    raise api_error("invalid_value", message, field[:80])


def _containers_in(outer: object) -> list[Any]:
    items = outer.values() if type(outer) is dict else outer if type(outer) is list else ()
    return [item for item in items if type(item) is dict or type(item) is list]
