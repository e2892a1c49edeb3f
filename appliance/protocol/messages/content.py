"""Reads `system` and `messages` into the steps of a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from appliance.protocol.errors import api_error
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

Content = str | list[Json]

# Claude Code's first system line. It changes between requests, and would spoil the prefix cache.
_ATTRIBUTION = "x-anthropic-billing-header"
_ROLE_OF = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    # Both are a system message's.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Json | None = None

    def __post_init__(self) -> None:
        if self.content is None and not (self.role == "system" and self.output_config):
            raise ValueError("Object missing required field `content`")


class _Text(Struct):
    text: str


class _Source(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: Content | None = None


class _Sourced(Struct):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Struct):
    content: list[_Text]
    source: str = ""
    title: str = ""


class _ToolReference(Struct):
    tool_name: str


class _Thinking(Struct):
    thinking: str = ""


class _ToolUse(Struct):
    id: str
    name: Name
    input: dict[str, Any] = {}


class _ToolResult(Struct):
    tool_use_id: str
    content: Content = []
    is_error: bool = False
    status: str = "completed"


def read_steps(system: Content, messages: list[Message], dropped: list[str]) -> list[Step]:
    steps: list[Step] = [Said("system", _without_attribution(_pieces(system, "system")))]
    last_user = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    for place, message in enumerate(messages):
        if message.output_config:
            dropped.append("messages.output_config")
        is_passing = message.role == "system" and message.clear_at == "next_user_message"
        if not (is_passing and place < last_user):
            steps += _steps(message, f"messages[{place}].content", dropped)
    return steps


def _steps(message: Message, where: str, dropped: list[str]) -> list[Step]:
    """A turn's words follow its results, which must come straight after their calls."""
    role, content = message.role, [] if message.content is None else message.content
    steps: list[Step] = []
    pieces: list[Piece] = [content] if isinstance(content, str) else []
    for place, block in enumerate(() if isinstance(content, str) else content):
        at = f"{where}[{place}]"
        kind = type_of(block, at)
        if _ROLE_OF.get(kind, role) != role:
            problem = f"'{at}' is a {kind} block, which belongs in a turn of the {_ROLE_OF[kind]}."
            raise api_error("invalid_value", problem, at)
        if kind in _ROLE_OF:
            steps.append(_step(kind, block, at))
        elif kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
            dropped.append(f"messages:{kind}")
        else:
            pieces += _block_pieces(block, at)
    if role == "system":
        pieces = _without_attribution(pieces)
    return [*steps, Said(role, pieces)] if pieces or not steps else steps


def _step(kind: str, block: Json, where: str) -> Step:
    if kind == "thinking":
        return Thought(read_as(_Thinking, block, where).thinking)
    if kind == "tool_use":
        use = read_as(_ToolUse, block, where)
        return Call(use.id, use.name, msgspec.json.encode(use.input).decode())
    result = read_as(_ToolResult, block, where)
    pieces = _pieces(result.content, f"{where}.content")
    # The chat form has no mark for a failure, and the model must know of it.
    failed = result.is_error or result.status == "failed"
    return Result(result.tool_use_id, ["Error:", *pieces] if failed else pieces)


def _pieces(content: Content, where: str) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    blocks = (_block_pieces(block, f"{where}[{place}]") for place, block in enumerate(content))
    return [piece for pieces in blocks for piece in pieces]


def _block_pieces(block: Json, where: str) -> Iterator[Piece]:
    match kind := type_of(block, where):
        case "text":
            yield read_as(_Text, block, where).text
        case "image":
            source = read_as(_Sourced, block, where).source
            url = source.data and f"data:{source.media_type};base64,{source.data}"
            yield inline_image(url or source.url, f"{where}.source")
        case "document":
            document = read_as(_Sourced, block, where)
            source = document.source
            if source.type not in ("text", "content"):
                advice = "Models here read no PDFs or files. Send the document's text."
                raise unsupported_type(source.type, f"{where}.source", advice)
            yield from filter(None, (document.title, document.context))
            yield from _pieces(source.data or source.content or [], f"{where}.source.content")
        case "search_result":
            found = read_as(_SearchResult, block, where)
            yield from filter(None, (found.title, found.source, *(t.text for t in found.content)))
        case "tool_reference":
            yield f"The tool {read_as(_ToolReference, block, where).tool_name} is available."
        case _:
            raise unsupported_type(kind, where, "Send text, images, thinking and tool use.")


def _without_attribution(pieces: list[Piece]) -> list[Piece]:
    kept = (
        piece.partition("\n")[2].lstrip("\n")
        if isinstance(piece, str) and piece.startswith(_ATTRIBUTION)
        else piece
        for piece in pieces
    )
    return [piece for piece in kept if piece]
