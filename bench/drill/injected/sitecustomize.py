"""Python runs this first in each process of a drilled box, since its folder is on their path.

It adds an offset, which the drill can change at any time, to that process's wall clock.
"""

import mmap
import os
import time


def _shift_wall_clock(offset_file: str) -> None:
    with open(offset_file, "rb") as file:  # noqa: PTH123 - pathlib would slow every start
        offset_ns = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + offset_ns[0]
    time.time = lambda: (true_ns() + offset_ns[0]) / 1e9


if named := os.environ.get("DRILL_CLOCK_OFFSET_FILE"):
    _shift_wall_clock(named)
