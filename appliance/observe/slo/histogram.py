"""Latency histograms on one fixed scale, so that any two can be added up."""

from bisect import bisect_left
from itertools import accumulate

from msgspec import Struct

from appliance.clock import SECOND, Micros
from appliance.observe.slo.views import Percentiles

_STEPS = (100, 110, 125, 140, 160, 180, 200, 225, 250, 280)
_STEPS_ABOVE = (315, 360, 400, 450, 500, 560, 630, 700, 800, 900)
# Upper bounds, from 0.1 ms to 2.5 hours. Stored histograms name them by place: never change them.
BOUNDS: tuple[Micros, ...] = tuple(
    step * 10**decade for decade in range(8) for step in (*_STEPS, *_STEPS_ABOVE)
)


class Histogram(Struct, array_like=True, gc=False):
    counts: dict[int, int] = {}
    sum_us: Micros = 0

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    def observe(self, value: Micros) -> None:
        place = min(bisect_left(BOUNDS, value), len(BOUNDS) - 1)
        self.counts[place] = self.counts.get(place, 0) + 1
        self.sum_us += value

    def add(self, other: "Histogram") -> None:
        counts = self.counts
        for place, count in other.counts.items():
            counts[place] = counts.get(place, 0) + count
        self.sum_us += other.sum_us

    def up_to(self, bound: Micros) -> int:
        """Exact where `bound` is one of `BOUNDS`."""
        return sum(count for place, count in self.counts.items() if BOUNDS[place] <= bound)

    def percentiles(self) -> Percentiles | None:
        if not self.counts:
            return None
        places = sorted(self.counts)
        ranks = list(accumulate(self.counts[place] for place in places))

        def at(share: float) -> float:
            rank = share * ranks[-1]
            nth = bisect_left(ranks, rank)
            place = places[nth]
            low, high = BOUNDS[place - 1] if place else 0, BOUNDS[place]
            return round(high - (high - low) * (ranks[nth] - rank) / self.counts[place]) / SECOND

        return Percentiles(p50=at(0.5), p95=at(0.95), p99=at(0.99))
