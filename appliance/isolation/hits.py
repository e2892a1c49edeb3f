"""The one experiment behind the gate, an engine's proof and the canary: a new prompt, the same
again, and the same under another salt."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USUAL_BLOCK = 16

Result = Literal["passed", "inconclusive", "leak"]

_SENTENCE = "The road follows the river past the old bridge. "
# With any tokenizer, it has at least this many.
_SENTENCE_TOKENS = 10
# A prompt is never wholly a hit, and speculation can drop one more block.
_BLOCKS = 3


class Hit(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None


Hits = Mapping[str, Sequence[Hit]]


def new_text(tokens: int) -> str:
    """Of about that length, and in no cache."""
    return f"{secrets.token_hex(4)} " + _SENTENCE * math.ceil(tokens / _SENTENCE_TOKENS)


def text_for_a_hit(block_tokens: int, context_length: int) -> str:
    return new_text(min(_BLOCKS * block_tokens, context_length // 2))


def routes(can_chat: bool) -> list[str]:
    """Those of an engine that the gateway sends prompts to. Other dialects become chat."""
    return [COMPLETIONS, CHAT] if can_chat else [COMPLETIONS]


def prompt_on(route: str, text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}


def judge(hits: Hits) -> tuple[Result, str]:
    """Both salts must be new, or a template's own words would be a hit. A leak on one route
    outweighs a doubt on another."""
    for route, (first, _, stranger) in hits.items():
        if leaked := stranger.cached_tokens or first.cached_tokens:
            return "leak", (
                f"On {route}, {leaked:,} tokens cached under one salt were a hit under another, "
                "so a tenant could tell what others have sent."
            )
    for route, (_, again, _) in hits.items():
        if not again.cached_tokens:
            doubt = f"On {route} even the same salt got no hit, so isolation cannot be shown."
            return "inconclusive", doubt
    return "passed", f"Only the same salt hits the cache, on {' and '.join(hits)}."
