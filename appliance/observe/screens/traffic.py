"""The last minutes' traffic by pool and tenant, from the request records and open requests.

It works only when asked, and then reads only the records that are new since it was last asked.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from appliance.clock import MINUTE, SECOND, Micros
from appliance.store.database import Store

STEP = 5 * SECOND
STEPS = 180
_MINUTE_STEPS = MINUTE // STEP
# Open requests are checkpointed once a second, so the last moments are not all in yet.
_SETTLING = SECOND
# After a long absence it reads back this far, and what lies before is unknown.
_MOST_RECORDS = 30_000
_KEYS_REMEMBERED = 100_000
# A latency is kept to within 2.5%.
_BINS_AN_E = 20

_NEW_RECORDS = """
    SELECT tenant_id, key_id, pool_id, engine_id, admitted_at, settled_at, prompt_tokens,
        cached_tokens, completion_tokens, first_token_us, duration_us, batch_id IS NOT NULL
    FROM requests WHERE seq > ? ORDER BY seq"""
_OPEN = """
    SELECT tenant_id, key_id, pool_id, admitted_at, coalesce(queue_us, 0),
        iif(engine_id IS NULL, 0, coalesce(prompt_tokens, counted_prompt_tokens)), completion_tokens
    FROM open_requests WHERE tenant_id != 0"""


class MinuteUse(Struct):
    requests: int = 0
    tokens: float = 0


class Latency(Struct, frozen=True):
    """Seconds, one value a step. None where no request gave one."""

    median: list[float | None]
    p99: list[float | None]


@dataclass
class _Step:
    # By pool.
    output: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    first_token: defaultdict[int, Counter[int]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    per_token: defaultdict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    # By pool and engine.
    prompt: Counter[tuple[int, int]] = field(default_factory=Counter)
    cached: Counter[tuple[int, int]] = field(default_factory=Counter)
    tenants: defaultdict[int, MinuteUse] = field(default_factory=lambda: defaultdict(MinuteUse))


class Traffic:
    """Kept between calls, which come from several threads: use it only inside `with traffic:`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen_seq = 0
        self._known_from: Micros = 0
        self._settled: defaultdict[int, _Step] = defaultdict(_Step)
        self._open: defaultdict[int, _Step] = defaultdict(_Step)
        self._window = range(0)
        self._key_used_at: dict[str, Micros] = {}

    def __enter__(self) -> "Traffic":
        self._lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def catch_up(self, store: Store, now: Micros) -> None:
        end = (now - _SETTLING) // STEP
        self._window = range(end - STEPS, end)
        self._read_records(store)
        self._open.clear()
        for tenant, key, pool, at, queued, prompt, output in store.execute(_OPEN).fetchall():
            self._note_use(key, at)
            self._count(self._open, tenant, pool, at, prompt, output, (at + queued, now))
        for number in list(self._settled):
            if number < self._window.start:
                del self._settled[number]
            elif number < end - _MINUTE_STEPS:
                self._settled[number].tenants.clear()

    def tokens_a_second(self, pool: int | None = None, steps: int = STEPS) -> list[float | None]:
        """Output tokens, oldest step first."""

        def rate(number: int) -> float:
            outputs = [step.output for step in self._steps([number])]
            tokens = sum(sum(o.values()) if pool is None else o.get(pool, 0) for o in outputs)
            return round(tokens * SECOND / STEP, 1)

        return [rate(n) if n * STEP >= self._known_from else None for n in self._window[-steps:]]

    def last_minute(self) -> dict[int, MinuteUse]:
        """By tenant. Tokens are the prompts' and the output's."""
        uses: defaultdict[int, MinuteUse] = defaultdict(MinuteUse)
        for step in self._steps(self._window[-_MINUTE_STEPS:]):
            for tenant, use in step.tenants.items():
                uses[tenant].requests += use.requests
                uses[tenant].tokens += use.tokens
        return dict(uses)

    def hit_rates(self) -> tuple[dict[int, float], dict[int, float]]:
        """The last minute's cached share of prompt tokens: by pool, and by engine."""
        prompt: tuple[Counter[int], Counter[int]] = Counter(), Counter()
        cached: tuple[Counter[int], Counter[int]] = Counter(), Counter()
        for step in self._steps(self._window[-_MINUTE_STEPS:]):
            for place, tokens in step.prompt.items():
                for level, number in enumerate(place):
                    prompt[level][number] += tokens
                    cached[level][number] += step.cached[place]
        pools, engines = (
            {number: hits[number] / tokens for number, tokens in asked.items() if tokens}
            for asked, hits in zip(prompt, cached, strict=True)
        )
        return pools, engines

    def latencies(self, pool: int) -> tuple[Latency, Latency]:
        """To the first token, and for each later one, by the step in which requests ended."""
        steps = [self._settled.get(number) or _Step() for number in self._window]
        return (
            _latency([step.first_token.get(pool) for step in steps]),
            _latency([step.per_token.get(pool) for step in steps]),
        )

    def key_used_at(self, key_id: str) -> Micros | None:
        return self._key_used_at.get(key_id)

    def _read_records(self, store: Store) -> None:
        newest = store.value("SELECT coalesce(max(seq), 0) FROM requests")
        skipping = newest - self._seen_seq > _MOST_RECORDS
        if skipping or len(self._key_used_at) > _KEYS_REMEMBERED:
            self._key_used_at.clear()
        records = store.execute(_NEW_RECORDS, [max(self._seen_seq, newest - _MOST_RECORDS)])
        for row in records.fetchall():
            tenant, key, pool, engine, at, ended, prompt, cached, output, first, took, batch = row
            if skipping:
                self._known_from, skipping = ended, False
            self._note_use(key, at)
            if tenant == 0 or ended // STEP < self._window.start:
                continue
            self._count(self._settled, tenant, pool, at, prompt, output, (at + (first or 0), ended))
            step = self._settled[ended // STEP]
            step.prompt[pool, engine or 0] += prompt
            step.cached[pool, engine or 0] += cached
            if first is not None and not batch:
                step.first_token[pool][_bin(first)] += 1
                if output > 1 and took is not None:
                    step.per_token[pool][_bin((took - first) / (output - 1))] += 1
        self._seen_seq = max(self._seen_seq, newest)

    def _note_use(self, key: str, at: Micros) -> None:
        self._key_used_at[key] = max(at, self._key_used_at.get(key, 0))

    def _count(
        self,
        steps: defaultdict[int, _Step],
        tenant: int,
        pool: int,
        admitted_at: Micros,
        prompt: int,
        output: int,
        span: tuple[Micros, Micros],
    ) -> None:
        """The output is spread over its span, so that a long stream is no spike at its end."""
        use = steps[admitted_at // STEP].tenants[tenant]
        use.requests += 1
        use.tokens += prompt
        began, ended = min(span[0], span[1] - 1), span[1]
        for number in range(max(began // STEP, self._window.start), (ended - 1) // STEP + 1):
            overlap = min(ended, (number + 1) * STEP) - max(began, number * STEP)
            tokens = output * overlap / (ended - began)
            steps[number].output[pool] += tokens
            steps[number].tenants[tenant].tokens += tokens

    def _steps(self, numbers: Sequence[int]) -> Iterator[_Step]:
        for steps in (self._settled, self._open):
            yield from (steps[number] for number in numbers if number in steps)


def _bin(micros: float) -> int:
    return round(math.log(max(micros, 1)) * _BINS_AN_E)


def _latency(histograms: list[Counter[int] | None]) -> Latency:
    median, p99 = (
        [_quantile(h, share) if h else None for h in histograms] for share in (0.5, 0.99)
    )
    return Latency(median, p99)


def _quantile(histogram: Counter[int], share: float) -> float:
    above = histogram.total() * (1 - share)
    for number in sorted(histogram, reverse=True):
        above -= histogram[number]
        if above < 0:
            break
    return round(math.exp(number / _BINS_AN_E) / SECOND, 5)
