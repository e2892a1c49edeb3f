"""A conversation as a flat list of steps, and the chat messages that they make."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from appliance.protocol.errors import api_error
from appliance.protocol.shapes import ImageUrl
from appliance.protocol.translation.reading import Json


class Image(Struct, array_like=True, gc=False):
    url: str


Piece = str | Image


class Said(Struct, array_like=True, tag=0):
    role: str
    pieces: list[Piece]


class Thought(Struct, array_like=True, tag=1, gc=False):
    text: str


class Call(Struct, array_like=True, tag=2, gc=False):
    id: str
    name: str
    arguments: str
    namespace: str | None = None


class Result(Struct, array_like=True, tag=3):
    call_id: str
    pieces: list[Piece]


Step = Said | Thought | Call | Result

_INSTRUCTING = ("system", "developer")


def inline_image(url: str | None, where: str) -> Image:
    if url is None or not ImageUrl(url).is_inline:
        message = f"'{where}' must hold a PNG, JPEG, WebP or GIF in base64. Nothing is fetched."
        raise api_error("unsupported_feature", message, where)
    return Image(url)


def chat_messages(
    steps: Iterable[Step], name_of: Callable[[Call], str] = lambda call: call.name
) -> list[Json]:
    messages: list[Json] = []
    # Templates show images only in a user's turn, so a tool's follow the run of results.
    shown: list[Piece] = []
    for step in steps:
        if shown and not isinstance(step, Result):
            messages.append({"role": "user", "content": shown})
            shown = []
        match step:
            case Result():
                texts = [piece for piece in step.pieces if isinstance(piece, str)]
                shown += [piece for piece in step.pieces if isinstance(piece, Image)]
                messages.append({"role": "tool", "tool_call_id": step.call_id, "content": texts})
            case Thought():
                _assistant(messages).setdefault("reasoning", []).append(step.text)
            case Call():
                function = {"name": name_of(step), "arguments": step.arguments}
                call = {"id": step.id, "type": "function", "function": function}
                _assistant(messages).setdefault("tool_calls", []).append(call)
            case Said(role="assistant"):
                _assistant(messages)["content"] += step.pieces
            case Said():
                _add_turn(messages, step)
    if shown:
        messages.append({"role": "user", "content": shown})
    return [_finished(message) for message in messages]


def _assistant(messages: list[Json]) -> Json:
    """An answer's thoughts, words and calls are one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _add_turn(messages: list[Json], said: Said) -> None:
    """Opening instructions become one message. Later ones stay put, and so spare the cache."""
    if said.role in _INSTRUCTING and not said.pieces:
        return
    if said.role in _INSTRUCTING and not messages:
        messages.append({"role": "system", "content": [*said.pieces]})
    elif said.role in _INSTRUCTING and len(messages) == 1 and messages[0]["role"] == "system":
        messages[0]["content"] += said.pieces
    else:
        messages.append({"role": said.role, "content": said.pieces})


def _finished(message: Json) -> Json:
    pieces: list[Piece] = message["content"]
    if not pieces:
        message["content"] = None if "tool_calls" in message else ""
    elif len(pieces) == 1 and isinstance(pieces[0], str):
        message["content"] = pieces[0]
    else:
        message["content"] = [_part(piece) for piece in pieces]
    if "reasoning" in message:
        message["reasoning"] = "\n".join(message["reasoning"])
    return message


def _part(piece: Piece) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {"type": "image_url", "image_url": {"url": piece.url}}
