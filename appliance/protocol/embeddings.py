"""An engine's answer to `/v1/embeddings`, which is not a stream, and ours."""

from typing import Literal

import msgspec

from appliance.protocol.chunks import BrokenStream
from appliance.protocol.usage import Billed


class Embedding(msgspec.Struct, kw_only=True, gc=False):
    object: Literal["embedding"] = "embedding"
    index: int
    # Floats or base64, left as the engine wrote them.
    embedding: msgspec.Raw


class _Usage(msgspec.Struct):
    prompt_tokens: int


class Embedded(msgspec.Struct):
    data: list[Embedding]
    usage: _Usage


_decode = msgspec.json.Decoder(Embedded).decode


def read_embedded(body: bytes, inputs: int) -> Embedded:
    try:
        embedded = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BrokenStream from None
    if [each.index for each in embedded.data] != [*range(inputs)]:
        raise BrokenStream
    return embedded


def embeddings_answer(model: str, data: object, billed: Billed) -> bytes:
    usage = {
        "prompt_tokens": billed.prompt_tokens,
        "total_tokens": billed.prompt_tokens,
        "cost": billed.cost,
        "cost_nano": billed.cost_nano,
    }
    return msgspec.json.encode({"object": "list", "data": data, "model": model, "usage": usage})
