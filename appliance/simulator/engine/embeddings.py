"""`/v1/embeddings`, as vLLM answers it for an encoder: no prefix cache, and no output tokens."""

import base64
import math
import secrets
import struct
import time
from collections import Counter
from functools import cache
from random import Random
from typing import Literal

from appliance.simulator.engine.frames import Choice, Document, Frames
from appliance.simulator.engine.refusals import Refusal
from appliance.simulator.engine.requests import Sampling

DIMENSIONS = 384
_DIRECTIONS_A_TOKEN = 24


class EmbeddingRequest(Sampling, kw_only=True):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    @property
    def alternatives(self) -> None:
        return None


def check_embedding(request: EmbeddingRequest, model: str) -> None:
    if request.dimensions is not None:
        raise Refusal(f'Model "{model}" does not support matryoshka representation.')
    request.stream = False


@cache
def _directions(token: int) -> list[tuple[int, float]]:
    chance = Random(token)
    return [(chance.randrange(DIMENSIONS), chance.gauss()) for _ in range(_DIRECTIONS_A_TOKEN)]


def embed(tokens: list[int]) -> list[float]:
    """Of length 1. Texts that share words lie close, so that a search over them makes sense."""
    vector = [0.0] * DIMENSIONS
    for token, times in Counter(tokens).items():
        for axis, weight in _directions(token):
            vector[axis] += times * weight
    length = math.hypot(*vector)
    return [value / length for value in vector]


class EmbeddingFrames(Frames):
    id_prefix = "embd"
    chunk_object = "list"
    packed = False
    wrong = False

    def whole(self) -> Document:
        tokens = sum(len(choice.sequence.prompt) for choice in self._choices)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        return {
            "id": f"embd-{secrets.token_hex(8)}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            "data": [
                {"index": choice.index, "object": "embedding", "embedding": self._vector(choice)}
                for choice in self._choices
            ],
            "usage": usage | {"completion_tokens_details": None},
        }

    def _vector(self, choice: Choice) -> object:
        vector = embed(choice.sequence.prompt)
        packed = struct.pack(f"<{DIMENSIONS}f", *(reversed(vector) if self.wrong else vector))
        if self.packed:
            return base64.b64encode(packed).decode()
        return struct.unpack(f"<{DIMENSIONS}f", packed)

    def _progress(self, choice: Choice) -> Document | None:
        raise AssertionError("embeddings are never streamed")

    def _text_chunk(self, choice: Choice, text: object) -> Document:
        raise AssertionError("embeddings are never streamed")

    def _closing_usage(self) -> Document:
        raise AssertionError("embeddings are never streamed")
