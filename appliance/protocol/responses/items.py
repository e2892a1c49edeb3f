"""Reads the items of `input` into the steps of a conversation."""

from typing import Literal, NamedTuple

from msgspec import Struct

from appliance.protocol.responses.tools import Toolbox, custom_arguments
from appliance.protocol.shapes import Name
from appliance.protocol.translation.history import (
    Call,
    Piece,
    Result,
    Said,
    Step,
    Thought,
    inline_image,
)
from appliance.protocol.translation.reading import Json, read_as, type_of, unsupported_type

_HOSTED_ENDINGS = ("_call", "_output", "_list_tools", "_approval_request", "_approval_response")


class Reference(NamedTuple):
    id: str
    where: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json] = []


class _Text(Struct):
    text: str


class _Refusal(Struct):
    refusal: str


class _Image(Struct):
    image_url: str | None = None


class _Reasoning(Struct):
    content: list[_Text] = []
    summary: list[_Text] = []


class _FunctionCall(Struct):
    call_id: str
    name: Name
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct):
    call_id: str
    name: Name
    input: str
    namespace: str | None = None


class _Output(Struct):
    call_id: str = ""
    output: str | list[Json] = []


class _Id(Struct):
    id: str


class _MoreTools(Struct):
    tools: list[Json]


def read_items(
    sent: str | list[Json], tools: Toolbox, dropped: list[str]
) -> list[Step | Reference]:
    if isinstance(sent, str):
        return [Said("user", [sent])]
    steps = (_step(item, f"input[{place}]", tools, dropped) for place, item in enumerate(sent))
    return [step for step in steps if step is not None]


def _step(item: Json, where: str, tools: Toolbox, dropped: list[str]) -> Step | Reference | None:
    only_an_id = item.get("id") and item.get("role") is None
    match kind := type_of(item, where, "item_reference" if only_an_id else "message"):
        case "message":
            message = read_as(_Message, item, where)
            return Said(message.role, _pieces(message.content, f"{where}.content"))
        case "reasoning":
            reasoning = read_as(_Reasoning, item, where)
            text = "\n".join(part.text for part in reasoning.content or reasoning.summary)
            return Thought(text) if text else None
        case "function_call":
            call = read_as(_FunctionCall, item, where)
            return Call(call.call_id, call.name, call.arguments, call.namespace or None)
        case "custom_tool_call":
            custom = read_as(_CustomCall, item, where)
            arguments = custom_arguments(custom.input)
            return Call(custom.call_id, custom.name, arguments, custom.namespace or None)
        case "function_call_output" | "custom_tool_call_output":
            output = read_as(_Output, item, where)
            return Result(output.call_id, _pieces(output.output, f"{where}.output"))
        case "item_reference":
            return Reference(read_as(_Id, item, where).id, where)
        case "additional_tools" | "tool_search_output":
            tools.add(read_as(_MoreTools, item, where).tools, f"{where}.tools")
        case _ if kind.endswith(_HOSTED_ENDINGS):
            dropped.append(f"input:{kind}")
        case _:
            raise unsupported_type(kind, where, "Send messages, reasoning and function calls.")
    return None


def _pieces(content: str | list[Json], where: str) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return [_piece(part, f"{where}[{place}]") for place, part in enumerate(content)]


def _piece(part: Json, where: str) -> Piece:
    match kind := type_of(part, where):
        case "input_text" | "output_text" | "text":
            return read_as(_Text, part, where).text
        case "refusal":
            return read_as(_Refusal, part, where).refusal
        case "input_image":
            return inline_image(read_as(_Image, part, where).image_url, f"{where}.image_url")
    raise unsupported_type(kind, where, "Send input_text or input_image.")
