"""Reads the parts of a body, so that an error names the client's own field."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from appliance.protocol import field_policy
from appliance.protocol.errors import ApiError, Fault, api_error, quoted
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import invalid_value

Json = dict[str, Any]
Shape = TypeVar("Shape")

CHAT_TYPES = field_policy.TYPED[Endpoint.CHAT]
# Chat's own, which any dialect may send and which go on as they are.
SAMPLING = {
    name: CHAT_TYPES[name]
    for name in (
        "model",
        "stream",
        "stream_options",
        "prompt_cache_key",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "seed",
        "chat_template_kwargs",
    )
}


def read_as(shape: type[Shape], sent: Json, where: str) -> Shape:
    """A null is the same as an absent key."""
    try:
        return msgspec.convert({k: v for k, v in sent.items() if v is not None}, shape)
    except msgspec.ValidationError as error:
        raise invalid_value(where, error) from None


def type_of(sent: Json, where: str, otherwise: str | None = None) -> str:
    kind = sent.get("type") or otherwise
    if not isinstance(kind, str):
        raise api_error("invalid_value", f"'{where}.type' must be a string.", f"{where}.type")
    return kind


def unsupported_type(kind: str, where: str, advice: str) -> ApiError:
    message = f"'{where}' has the type {quoted(kind)}, which is not supported here. {advice}"
    return api_error("unsupported_feature", message, where)


def forced_hosted_tool() -> ApiError:
    message = (
        "'tool_choice' forces a hosted tool, and this server runs none. "
        "Offer a function of your own, or set 'tool_choice' to auto."
    )
    return api_error("unsupported_feature", message, "tool_choice")


def renamed(fault: Fault, names: Mapping[str, str]) -> Fault:
    """A fault of the chat form, in the words of the dialect that `names` maps its fields to."""
    field = re.split(r"[.\[]", fault.param or "")[0]
    if field not in names:
        return fault
    message = re.sub(rf"'{field}\b[\w.\[\]]*'", f"'{names[field]}'", fault.message)
    return structs.replace(fault, message=message, param=names[field])
