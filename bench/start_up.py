"""How long commands take beside `python -c pass`: `python -m bench.start_up`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from appliance.benchmark.figures import Figure, report
from tests.support.box import Box

_TURNS = 21


def _seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def measure(folder: Path) -> Iterator[Figure]:
    tokenbooth = str(Path(sys.executable).with_name("tokenbooth"))
    with Box(folder, "--simulate", 8) as box:
        for word, most in (("--help", 6), ("status", 12)):
            pair = [sys.executable, "-c", "pass"], [tokenbooth, "--home", str(box.home.root), word]
            turns = [[*map(_seconds, pair)] for _ in range(_TURNS)]
            bare, ours = (1000 * median(times) for times in zip(*turns, strict=True))
            value = f"{ours:.0f} ms, python {bare:.0f} ms, ratio {ours / bare:.1f}"
            yield Figure(f"tokenbooth {word}", value, f"≤ {most}", ours / bare <= most)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report("Start-up", measure(Path(scratch)), as_json=False))
