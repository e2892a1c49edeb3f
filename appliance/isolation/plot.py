"""Where each sample goes in a report's plot: a row of dots for each kind, on one time axis."""

import math
import statistics
from typing import NamedTuple

from appliance.isolation.report import Timing

LEFT, RIGHT, ROW_HEIGHT = 190, 740, 54
_SPREAD = 34
_GOLDEN_RATIO = 0.6180339887
_MOST_TICKS = 8


class Row(NamedTuple):
    kind: str
    label: str
    y: float
    dots: list[tuple[float, float]]
    median_x: float


class Plot(NamedTuple):
    rows: list[Row]
    # Each one's place and milliseconds.
    ticks: list[tuple[float, float]]
    bottom: float


def lay_out(timing: Timing) -> Plot | None:
    """The axis is logarithmic, so that a few slow answers do not squeeze the rest."""
    kinds = {
        ("same", "Repeated, same group"): timing.same.first_token_ms,
        ("cross", "Repeated, other group"): timing.cross.first_token_ms,
        ("fresh", "New prompt"): timing.fresh.first_token_ms,
    }
    if not all(kinds.values()):
        return None
    low = min(min(times) for times in kinds.values()) / 1.1
    high = max(max(times) for times in kinds.values()) * 1.1

    def place(ms: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(ms / low) / math.log(high / low), 1)

    rows = []
    for number, ((kind, label), times) in enumerate(kinds.items()):
        y = ROW_HEIGHT * (number + 0.5)
        dots = [
            (place(ms), round(y + _SPREAD * (order * _GOLDEN_RATIO % 1 - 0.5), 1))
            for order, ms in enumerate(times)
        ]
        rows.append(Row(kind, label, y, dots, place(statistics.median(times))))
    return Plot(rows, [(place(ms), ms) for ms in _ticks(low, high)], ROW_HEIGHT * len(rows))


def _ticks(low: float, high: float) -> list[float]:
    """The finest round numbers of which there are not too many."""
    powers = [10.0**p for p in range(math.floor(math.log10(low)), math.ceil(math.log10(high)))]
    finest = [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8]
    for steps in (finest, [1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1]):
        ticks = [step * power for power in powers for step in steps if low <= step * power <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks
