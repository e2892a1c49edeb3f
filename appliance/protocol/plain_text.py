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


_END = b"}\n\n\r\n"
_decode = msgspec.json.Decoder(PlainChunk).decode


def read_plain(data: bytes) -> list[PlainChunk] | None:
    """None unless `data` is whole HTTP chunks, each of which is one such event."""
    size, _, rest = data.partition(b"\r\ndata:")
    try:
        if b"%x" % (len(rest) + 3) == size and rest[-5:] == _END:
            return [_decode(rest)]
        *pieces, unfinished = data.split(b"\r\n")
        events = pieces[1::2]
        if unfinished or pieces[::2] != [b"%x" % len(event) for event in events]:
            return None
        if all(event[:5] == b"data:" and event[-3:] == _END[:3] for event in events):
            return [_decode(event[5:]) for event in events]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    return None
