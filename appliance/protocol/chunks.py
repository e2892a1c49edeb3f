"""An engine's stream, decoded into the fields that a tenant may see. The rest never goes on."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from appliance.protocol.field_policy import Endpoint

# On both endpoints, lists with an entry a token. Entries are many, and are left undecoded.
Logprobs = dict[str, list[msgspec.Raw] | None]


class FunctionDelta(Struct, omit_defaults=True, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCallDelta(Struct, omit_defaults=True, gc=False):
    index: int
    id: str | None = None
    type: str | None = None
    function: FunctionDelta | None = None


class Delta(Struct, kw_only=True, omit_defaults=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    # Set last of all: some clients read only this name.
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class ChatChoice(Struct, gc=False):
    index: int
    delta: Delta
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class TextChoice(Struct, gc=False):
    index: int
    text: str
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class OutputDetails(Struct, gc=False):
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: OutputDetails | None = None


class EngineError(Struct, gc=False):
    """Without its message, which can quote the request."""

    code: int | str | None = None
    param: str | None = None


Choice = TypeVar("Choice", ChatChoice, TextChoice)


class Chunk(Struct, Generic[Choice], gc=False):
    choices: tuple[Choice, ...] = ()
    usage: Usage | None = None
    error: EngineError | None = None


AnyChoice = ChatChoice | TextChoice
AnyChunk = Chunk[ChatChoice] | Chunk[TextChoice]

_DECODERS: dict[Endpoint, msgspec.json.Decoder[Any]] = {
    Endpoint.CHAT: msgspec.json.Decoder(Chunk[ChatChoice]),
    Endpoint.TEXT: msgspec.json.Decoder(Chunk[TextChoice]),
}
_LONGEST_FRAME = 64 * 2**20


class _Stopped(Struct):
    stop_reason: str | int | None = None


class _Stop(Struct):
    choices: tuple[_Stopped, ...] = ()


_decode_stop = msgspec.json.Decoder(_Stop).decode


def with_both_lists(logprobs: Mapping[str, list[msgspec.Raw] | None] | None) -> Logprobs | None:
    """Of a chat. OpenAI's spec requires both, and vLLM gives only the first."""
    return None if logprobs is None else {"content": None, "refusal": None, **logprobs}


def empty_choice(endpoint: Endpoint, index: int) -> AnyChoice:
    return ChatChoice(index, Delta()) if endpoint is Endpoint.CHAT else TextChoice(index, "")


class BrokenStream(Exception):
    """The engine sent something that is not a stream of this endpoint."""


class ChunkReader:
    """Takes server-sent events in pieces of any size."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._decode = _DECODERS.get(endpoint, _DECODERS[Endpoint.TEXT]).decode
        self.reset()

    def reset(self) -> None:
        self._unfinished = b""
        self.done = False
        # The stop string that ended a choice.
        self.stop_string: str | None = None

    def feed(self, data: bytes) -> list[AnyChunk]:
        frames = (self._unfinished + data).split(b"\n\n")
        self._unfinished = frames.pop()
        if len(self._unfinished) > _LONGEST_FRAME:
            raise BrokenStream
        chunks = []
        try:
            for frame in frames:
                if frame[:5] != b"data:":
                    continue
                if frame == b"data: [DONE]":
                    self.done = True
                    break
                chunks.append(chunk := self._decode(frame[5:]))
                if chunk.choices and chunk.choices[0].finish_reason == "stop":
                    reason = _decode_stop(frame[5:]).choices[0].stop_reason
                    self.stop_string = reason if isinstance(reason, str) else None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise BrokenStream from None
        return chunks


def error_in_body(body: bytes) -> EngineError:
    try:
        error: EngineError | None = _DECODERS[Endpoint.CHAT].decode(body).error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        error = None
    return error or EngineError()
