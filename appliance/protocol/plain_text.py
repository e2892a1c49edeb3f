"""Reads the frames that most of a chat's answer is made of, straight from HTTP's chunks."""

from typing import Literal

import msgspec
from msgspec import Struct


class _Delta(Struct, forbid_unknown_fields=True, gc=False):
    content: str


class _Choice(Struct, gc=False):
    index: Literal[0]
    delta: _Delta
    logprobs: None = None
    finish_reason: None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: None = None


class PlainChunk(Struct, gc=False):
    """A chat's chunk that holds more text, and nothing else that a `Chunk` would show."""

    choices: tuple[_Choice]
    usage: _Usage
    error: None = None


_decode = msgspec.json.Decoder(PlainChunk).decode


def read_plain(data: bytes) -> list[PlainChunk] | None:
    """None unless `data` is whole HTTP chunks, each of which is one such event."""
    chunks, pieces = [], data.split(b"\r\n")
    if pieces.pop():
        return None
    try:
        while pieces:
            event, size = pieces.pop(), pieces.pop()
            if b"%x" % len(event) != size or event[:5] != b"data:" or event[-3:] != b"}\n\n":
                return None
            chunks.append(_decode(event[5:]))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, IndexError):
        return None
    chunks.reverse()
    return chunks
