"""Puts what a request names, by `previous_response_id` or `item_reference`, into its history."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from appliance.protocol.errors import ApiError, api_error, quoted
from appliance.protocol.responses.ids import Address, item_address, response_address
from appliance.protocol.responses.items import Reference
from appliance.protocol.responses.request import ResponsesRequest
from appliance.protocol.translation.history import Step

# Encoded steps, by the id that names them.
Recalled = Mapping[str, list[bytes]]

_decode = msgspec.msgpack.Decoder(Step).decode


class Wanted(NamedTuple):
    id: str
    where: str
    # None: it is no id of ours.
    address: Address | None


def wanted_by(asked: ResponsesRequest) -> list[Wanted]:
    wanted = [Wanted(item.id, item.where, item_address(item.id)) for item in asked.references]
    if previous := asked.previous_id:
        wanted.insert(0, Wanted(previous, "previous_response_id", response_address(previous)))
    return wanted


def missing(wanted: Wanted, *, memory_is_off: bool = False) -> ApiError:
    """In the same words whether it is another's, has expired or never was."""
    why = (
        "this account's settings keep no responses for this request"
        if memory_is_off
        else "responses are kept for a while only, for the key that made them"
    )
    message = (
        f"The stored item {quoted(wanted.id)} of '{wanted.where}' was not found: {why}. "
        "Resend the whole history in 'input'. With the Vercel AI SDK, set store: false."
    )
    return api_error("stored_item_not_found", message, wanted.where)


def history(asked: ResponsesRequest, recalled: Recalled) -> list[Step]:
    steps: list[Step] = [*map(_decode, recalled[asked.previous_id])] if asked.previous_id else []
    _refuse_repeats(asked.references)
    for item in asked.items:
        steps += map(_decode, recalled[item.id]) if isinstance(item, Reference) else [item]
    return steps


def _refuse_repeats(references: list[Reference]) -> None:
    """Or a small body could name one answer until it is the largest that a worker takes."""
    first_named: dict[Address | None, str] = {}
    for item in references:
        if (first := first_named.setdefault(item_address(item.id), item.where)) != item.where:
            message = f"'{item.where}' names the same item as '{first}'. Remove one."
            raise api_error("invalid_value", message, item.where)


def encoded(steps: Iterable[Step]) -> list[bytes]:
    return [msgspec.msgpack.encode(step) for step in steps]
