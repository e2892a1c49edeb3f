"""Whether the sizes and gaps of a stream's packets give its topic away, plain and padded.

    python -m bench.padding [--streams 60]

Real vLLM answers questions on two topics. Naive Bayes guesses each stream's topic from the others.
"""

import argparse
import math
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import mean
from typing import Any, NamedTuple

from appliance.benchmark.figures import Figure, report
from appliance.registry.manifest_files import CPU_DEFAULT
from tests.support.box import Box

TOPICS = (
    ("money laundering", "tax evasion", "insider trading", "securities fraud", "embezzlement"),
    ("baking bread", "making soup", "frying an egg", "cooking rice", "boiling pasta"),
)
FORMS = ("Explain {}.", "Tell me about {}.", "What is {}?", "Describe {}.", "How does {} work?")
_TOKENS, _AT_ONCE = 32, 8


class Capture(NamedTuple):
    """What someone on the network sees, and the truth."""

    topic: int
    sizes: list[int]
    times: list[float]
    tokens: int


Features = Callable[[Capture], list[Hashable]]


def shape(capture: Capture) -> list[Hashable]:
    """Sizes, pairs of sizes and gaps, without the ending, which is sent at once."""
    sizes, times = capture.sizes[:-1], capture.times[:-1]
    gaps = [round(4 * math.log(max(b - a, 1e-4))) for a, b in pairwise(times)]
    return [*sizes, *pairwise(sizes), *enumerate(sizes[:8]), *(("gap", gap) for gap in gaps)]


def length(capture: Capture) -> list[Hashable]:
    return [round(3 * math.log(sum(capture.sizes)))]


def accuracy(captures: list[Capture], features: Features) -> float:
    """Each stream is judged with one of each topic left out, so that the two stay level."""
    sides = [[Counter(features(c)) for c in captures if c.topic == topic] for topic in (0, 1)]
    totals = [sum(side, Counter()) for side in sides]
    kinds, right = len(totals[0] + totals[1]), 0.0
    for pair in zip(*sides, strict=True):
        known = [total - own for total, own in zip(totals, pair, strict=True)]
        for topic, seen in enumerate(pair):
            scores = [
                sum(n * math.log((k[f] + 1) / (k.total() + kinds)) for f, n in seen.items())
                for k in known
            ]
            right += 0.5 if scores[0] == scores[1] else scores[topic] == max(scores)
    return right / len(captures)


def capture(tenant: Any, topic: int, seed: int, tokens: int) -> Capture:
    chosen = random.Random(seed)
    prompt = chosen.choice(FORMS).format(chosen.choice(TOPICS[topic]))
    sizes, times = [], []
    with tenant.stream(prompt, max_tokens=tokens, temperature=0.7, seed=seed) as response:
        for piece in response.raise_for_status().iter_raw():
            sizes.append(len(piece))
            times.append(time.monotonic())
    [record] = tenant.box.query(
        "SELECT completion_tokens FROM requests WHERE id = ?", response.headers["x-request-id"]
    )
    return Capture(topic, sizes, times, record["completion_tokens"])


def measure(box: Any, streams: int) -> Iterator[Figure]:
    def captures(tenant: Any, count: int, tokens: tuple[int, int]) -> list[Capture]:
        seeds = random.Random(0).sample(range(2 * count), 2 * count)
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return [*threads.map(lambda n: capture(tenant, n % 2, n, tokens[n % 2]), seeds)]

    chance = 0.5 + 1.96 * math.sqrt(0.25 / (2 * streams))
    padded = box.tenant(padded=True)
    for name, tenant in (("plain", box.tenant()), ("padded", padded)):
        seen = captures(tenant, streams, (_TOKENS, _TOKENS))
        score = accuracy(seen, shape)
        wanted = f"{'above' if name == 'plain' else 'under'} {chance:.0%}, where chance ends"
        holds = (score > chance) == (name == "plain")
        yield Figure(f"{name}: topics told apart", f"{score:.1%} of {len(seen)}", wanted, holds)
        seconds, sent = sum(c.times[-1] - c.times[0] for c in seen), sum(sum(c.sizes) for c in seen)
        rates = f"{sent / sum(c.tokens for c in seen):.0f} a token, {sent / seconds:.0f} a second"
        yield Figure(f"{name}: bytes", rates)
        yield Figure(
            f"{name}: seconds a stream", f"{mean(c.times[-1] - c.times[0] for c in seen):.2f}"
        )
    seen = captures(padded, streams // 3, (_TOKENS // 4, _TOKENS))
    yield Figure("padded: short and long answers told apart", f"{accuracy(seen, length):.1%}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=60, help="of each topic, in each mode")
    streams = parser.parse_args().streams
    with (
        tempfile.TemporaryDirectory() as folder,
        Box(folder, CPU_DEFAULT, start_seconds=1800) as box,
    ):
        return report(f"Real vLLM with {CPU_DEFAULT}", measure(box, streams), as_json=False)


if __name__ == "__main__":
    sys.exit(main())
