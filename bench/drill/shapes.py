"""The load's shape: public traces, scaled down, or a seeded likeness where they are absent."""

from collections.abc import Iterator
from itertools import count, cycle, pairwise
from pathlib import Path
from random import Random
from statistics import mean
from typing import NamedTuple

from appliance.simulator.traces import TraceRequest, read_trace

_ARRIVALS = "AzureLLMInferenceTrace_conv.csv"
_CONVERSATIONS = "mooncake_conversation_trace.jsonl"
_MOST_BLOCKS = 12
_OUTPUT_DIVISOR = 24
# One answer in this many keeps its length, so that some streams outlive a checkpoint or a restart.
_LONG_EVERY, _LONGEST_ANSWER = 100, 600
_GENERATED = 12_000


class Shape(NamedTuple):
    # Until the next request, in units of the mean gap.
    gap: float
    # Requests of one conversation start alike.
    conversation: int
    blocks: tuple[int, ...]
    output_tokens: int


def shapes(traces: Path, seed: int) -> tuple[str, Iterator[Shape]]:
    """Where they come from, and an endless run of them."""
    if (traces / _ARRIVALS).exists() and (traces / _CONVERSATIONS).exists():
        arrivals, turns = read_trace(traces / _ARRIVALS), read_trace(traces / _CONVERSATIONS)
        return f"{_ARRIVALS} and {_CONVERSATIONS}", _laps(arrivals, turns)
    made = _generate(Random(seed))
    return "a generated trace", _laps(made, made)


def _laps(arrivals: list[TraceRequest], turns: list[TraceRequest]) -> Iterator[Shape]:
    gaps = [later.at - earlier.at for earlier, later in pairwise(arrivals)]
    usual = mean(gaps)
    next_gap = cycle(gap / usual for gap in gaps).__next__
    numbers: dict[tuple[int, ...], int] = {}
    for lap in count():
        for place, turn in enumerate(turns):
            # In the trace nearly every prompt has the same first block.
            number = numbers.setdefault(turn.blocks[:2], len(numbers))
            divisor = _OUTPUT_DIVISOR if place % _LONG_EVERY else 1
            output = min(max(turn.output_tokens // divisor, 1), _LONGEST_ANSWER)
            yield Shape(next_gap(), lap * len(turns) + number, turn.blocks[:_MOST_BLOCKS], output)


def _generate(random: Random) -> list[TraceRequest]:
    made: list[TraceRequest] = []
    at, new_block = 0.0, count(1).__next__
    for _ in range(_GENERATED):
        at += random.gammavariate(0.6, 1)
        earlier = random.choice(made[-300:]).blocks if made and random.random() < 0.35 else (0,)
        blocks = (*earlier, *(new_block() for _ in range(random.randint(1, 8))))
        made.append(TraceRequest(at, 512 * len(blocks), int(random.lognormvariate(5.5, 1)), blocks))
    return made
