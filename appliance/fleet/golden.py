"""The golden prompt: every engine of a model version must continue it as the first one did.

Two sound GPUs round differently, so a near tie between two tokens can fall either way, and all that
follows then differs. An answer is wrong only when it parts from the record where there was no tie.
An embedding is wrong when it points another way.
"""

import math
from collections.abc import Sequence

import msgspec

from appliance.fleet.engine_client import Choice
from appliance.fleet.pool_rows import Pool, as_json
from appliance.store.database import Store

PROMPT = "The days of the week, in order, are Monday, Tuesday, Wednesday,"
TOKENS = 8
ALTERNATIVES = 5
# In nats. bfloat16 moves a logit of 16 to 32 in steps of 0.125.
_NEAR_TIE = 0.5
_LEAST_COSINE = 0.995


class Step(msgspec.Struct, frozen=True):
    token: str
    # The tokens that were all but as likely.
    close: tuple[str, ...] = ()
    vector: tuple[float, ...] | msgspec.UnsetType = msgspec.UNSET


def steps_of(choice: Choice) -> list[Step]:
    if choice.vector:
        return [Step("", vector=tuple(round(value, 6) for value in choice.vector))]
    if choice.logprobs is None:
        return [Step(choice.text)]
    pairs = zip(choice.logprobs.tokens, choice.logprobs.top_logprobs, strict=False)
    return [Step(token, _near_the_best(top or {})) for token, top in pairs]


def agrees(recorded: Sequence[Step], answer: Sequence[Step]) -> bool:
    for old, new in zip(recorded, answer, strict=False):
        if isinstance(old.vector, tuple) and isinstance(new.vector, tuple):
            return cosine(old.vector, new.vector) >= _LEAST_COSINE
        if old.token != new.token:
            return new.token in old.close and old.token in new.close
    return len(recorded) == len(answer)


def cosine(one: Sequence[float], other: Sequence[float]) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    if not lengths or len(one) != len(other):
        return 0.0
    return sum(a * b for a, b in zip(one, other, strict=True)) / lengths


def recorded_or_first(store: Store, pool: Pool, answer: Sequence[Step]) -> list[Step]:
    """The record, which becomes this answer when there is none."""
    key = [pool.model_id, pool.device]
    with store.write():
        store.execute(
            "INSERT OR IGNORE INTO golden_answers VALUES (?, ?, ?)", [*key, as_json(answer)]
        )
        text = store.value(
            "SELECT answer FROM golden_answers WHERE (model_id, device) = (?, ?)", key
        )
    return msgspec.json.decode(text, type=list[Step])


def forget(store: Store, pool: Pool) -> None:
    key = [pool.model_id, pool.device]
    store.execute("DELETE FROM golden_answers WHERE (model_id, device) = (?, ?)", key)


def _near_the_best(logprobs: dict[str, float]) -> tuple[str, ...]:
    best = max(logprobs.values(), default=0.0)
    return tuple(token for token, logprob in logprobs.items() if best - logprob <= _NEAR_TIE)
