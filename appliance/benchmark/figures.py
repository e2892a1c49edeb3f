"""Figures beside their targets, and the exit status that they earn."""

import json
import os
import signal
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: str
    # Left out for a figure that is only there to compare with.
    target: str | None = None
    holds: bool | None = None


def report(title: str, figures: Iterable[Figure], *, as_json: bool) -> int:
    """Prints each figure as it comes. Gives 1 if any misses its target."""
    # Being told to stop must unwind, or the servers that `figures` uses would be left running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    seen = []
    if not as_json:
        print(title, flush=True)
    for figure in figures:
        seen.append(figure)
        if not as_json:
            verdict = {True: "holds", False: "MISSES", None: ""}[figure.holds]
            target = f" (target: {figure.target})" if figure.target else ""
            print(f"{verdict:>6}  {figure.name}: {figure.value}{target}", flush=True)
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    if as_json:
        rows = [figure._asdict() for figure in seen]
        print(json.dumps({"title": title, "figures": rows, "cores": cores, "load_average": load}))
    else:
        print(f"{cores} cores, load average {load:.1f}")
    return int(any(figure.holds is False for figure in seen))


def quantile(values: Sequence[float], share: float) -> float:
    """Not a number when there are no values, so that any target on it misses."""
    return sorted(values)[int(share * len(values))] if values else float("nan")
