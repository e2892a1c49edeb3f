"""How one request is judged, and the sums of many. Pure."""

from operator import add, attrgetter
from typing import NamedTuple, Self

from msgspec import Struct, field

from appliance.clock import SECOND, Micros
from appliance.observe.slo.histogram import Histogram
from appliance.observe.slo.views import Indicators, Objectives, Sli

SHED_CODES = ("pool_saturated", "pool_cold", "pool_busy")
SLIS: tuple[Sli, ...] = ("availability", "first_token", "per_token")
# The first-token objective covers this many uncached prompt tokens, and an allowance the rest.
PLAIN_PROMPT_TOKENS = 2000


class Record(NamedTuple):
    """The columns of `requests` that service levels are made of."""

    settled_at: Micros
    pool_id: int
    tier: str = "shared"
    outcome: str = "completed"
    status: int = 200
    error_code: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost_nano: int = 0
    queue_us: Micros | None = None
    first_token_us: Micros | None = None
    duration_us: Micros | None = None

    @property
    def per_token_us(self) -> Micros | None:
        first, whole, gaps = self.first_token_us, self.duration_us, self.completion_tokens - 1
        if self.outcome != "completed" or first is None or whole is None or gaps < 1:
            return None
        return max(0, whole - first) // gaps

    def first_token_limit(self, objectives: Objectives) -> float:
        beyond = max(0, self.prompt_tokens - self.cached_tokens - PLAIN_PROMPT_TOKENS)
        allowance = objectives.prefill_seconds_per_1k * beyond / 1000
        return (objectives.first_token_seconds + allowance) * SECOND


class Events(NamedTuple):
    bad: int
    total: int


class Counts(Struct, gc=False):
    # Each request is one of these seven. `lost` and `planned` are presumed: the requests that
    # would have come while the gateway was down, or in maintenance. `rejected` is a 4xx.
    served: int = 0
    failed: int = 0
    shed: int = 0
    lost: int = 0
    planned: int = 0
    aborted: int = 0
    rejected: int = 0
    # Served within both latency objectives.
    good: int = 0
    first_tokens: int = 0
    slow_first_tokens: int = 0
    decodes: int = 0
    slow_decodes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost_nano: int = 0
    preemptions: int = 0
    # For how long some engine's KV cache was nearly full, and the gateway not serving.
    kv_full_us: Micros = 0
    down_us: Micros = 0

    @property
    def requests(self) -> int:
        return self.served + self.failed + self.shed + self.aborted + self.rejected

    def events(self, sli: Sli, *, with_planned: bool = False) -> Events:
        """Maintenance spends the budget, and is no reason to wake anybody."""
        if sli == "first_token":
            return Events(self.slow_first_tokens, self.first_tokens)
        if sli == "per_token":
            return Events(self.slow_decodes, self.decodes)
        bad = self.failed + self.shed + self.lost + (self.planned if with_planned else 0)
        return Events(bad, bad + self.served)


COUNT_NAMES = Counts.__struct_fields__
counts_of = attrgetter(*COUNT_NAMES)


class Tally(Counts, gc=False):
    first_token: Histogram = field(default_factory=Histogram)
    per_token: Histogram = field(default_factory=Histogram)
    queue_wait: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)

    @property
    def histograms(self) -> tuple[Histogram, ...]:
        return self.first_token, self.per_token, self.queue_wait, self.duration

    def add(self, other: "Tally") -> Self:
        sums = map(add, counts_of(self), counts_of(other))
        for name, total in zip(COUNT_NAMES, sums, strict=True):
            setattr(self, name, total)
        for mine, theirs in zip(self.histograms, other.histograms, strict=True):
            mine.add(theirs)
        return self

    def take(self, record: Record, objectives: Objectives) -> None:
        self.prompt_tokens += record.prompt_tokens
        self.cached_tokens += record.cached_tokens
        self.output_tokens += record.completion_tokens
        self.cost_nano += record.cost_nano
        if record.queue_us is not None:
            self.queue_wait.observe(record.queue_us)
        slow = self._take_first_token(record, objectives) | self._take_decode(record, objectives)
        if record.outcome == "completed":
            self.served += 1
            self.good += not slow
            if record.duration_us is not None:
                self.duration.observe(record.duration_us)
        elif record.outcome == "client_left":
            self.aborted += 1
        elif record.error_code in SHED_CODES:
            self.shed += 1
        elif record.status >= 500:
            self.failed += 1
        else:
            self.rejected += 1

    def _take_first_token(self, record: Record, objectives: Objectives) -> bool:
        limit, waited = record.first_token_limit(objectives), record.first_token_us
        # Whoever gave up after the limit has had a slow first token. Left out, they would make
        # the worst overload look fast.
        gave_up = waited is None and record.outcome in ("client_left", "deadline")
        if gave_up and (record.duration_us or 0) > limit:
            waited = record.duration_us
        if waited is None:
            return False
        self.first_token.observe(waited)
        self.first_tokens += 1
        self.slow_first_tokens += waited > limit
        return waited > limit

    def _take_decode(self, record: Record, objectives: Objectives) -> bool:
        if (per_token := record.per_token_us) is None:
            return False
        slow = per_token > objectives.per_token_seconds * SECOND
        self.per_token.observe(per_token)
        self.decodes += 1
        self.slow_decodes += slow
        return slow

    def indicators(self, seconds: float) -> Indicators:
        bad, total = self.events("availability", with_planned=True)
        return Indicators(
            requests=self.requests,
            unavailable=bad,
            shed=self.shed,
            availability=share(total - bad, total),
            shed_rate=share(self.shed, self.requests),
            abort_rate=share(self.aborted, self.requests),
            goodput=share(self.good, total),
            prefix_hit_rate=share(self.cached_tokens, self.prompt_tokens),
            first_token=self.first_token.percentiles(),
            per_token=self.per_token.percentiles(),
            queue_wait=self.queue_wait.percentiles(),
            prompt_tokens_per_second=self.prompt_tokens / seconds,
            output_tokens_per_second=self.output_tokens / seconds,
        )


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
