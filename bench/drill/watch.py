"""What is read off the box while it runs: memory, descriptors, the write-ahead log, and logs."""

import contextlib
import os
import re
import time
from collections import Counter
from pathlib import Path

from appliance.isolation.traces import Search
from bench.drill.books import Sample
from bench.drill.schedule import Timetable
from bench.drill.stage import Stage

_MEMORY = re.compile(r"^(?:RssAnon|VmSwap):\s+(\d+) kB", re.MULTILINE)
_LOGGED_ERROR = re.compile(rb"^\S+ (\w+ (?:ERROR|CRITICAL) .*)", re.MULTILINE)
_SAMPLE_SECONDS = 2
# More often than a log is rotated away, or a batch's files come and go.
_SEARCH_SECONDS = 45
# The simulated model's own words, which nearly every answer has.
_ANSWERS = ("traveller", "harbour")


class Watch:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._home = stage, stage.box.home
        self.samples: list[Sample] = []
        # Seconds in, and bytes.
        self.wal_sizes: list[tuple[float, int]] = []
        answers = {f"an answer's word {number}": word for number, word in enumerate(_ANSWERS)}
        self.search = Search({"the marker": stage.marker, **answers})

    def run(self, times: Timetable) -> None:
        search_due = 0.0
        while (at := times.elapsed) < times.seconds:
            self._sample(at)
            if at > search_due:
                search_due = at + _SEARCH_SECONDS
                # Not the store: closing a file would drop the lock that a fault holds on it.
                for folder in (self._home.logs, self._home.batch_files):
                    self.search.folder(folder)
            if self._stage.stopping.wait(_SAMPLE_SECONDS - time.monotonic() % _SAMPLE_SECONDS):
                return

    def search_everything(self) -> None:
        """Once the box has stopped. The simulated models' vocabulary has every word."""
        self.search.folder(self._home.root, skip=[self._home.root / "simulated"])
        self.search.file(self._stage.box.errors)

    @property
    def unsearched(self) -> list[str]:
        """A killed export can leave half a file in `run/`. Its bytes were searched all the same."""
        return [path for path in self.search.unreadable if self._home.run not in Path(path).parents]

    def logged_errors(self) -> Counter[str]:
        """Those still in the logs, with numbers left out."""
        logs = b"\n".join(path.read_bytes() for path in self._home.logs.glob("*.log"))
        lines = (line.decode(errors="replace") for line in _LOGGED_ERROR.findall(logs))
        return Counter(re.sub(r"[0-9a-f-]{24,}|\d+", "N", line)[:160] for line in lines)

    def _sample(self, at: float) -> None:
        for pid, kind in self._stage.processes().items():
            with contextlib.suppress(OSError):
                if kibibytes := _MEMORY.findall(Path(f"/proc/{pid}/status").read_text()):
                    descriptors = len(os.listdir(f"/proc/{pid}/fd"))  # noqa: PTH208
                    memory = 1024 * sum(map(int, kibibytes))
                    self.samples.append(Sample(at, kind, pid, memory, descriptors))
        with contextlib.suppress(FileNotFoundError):
            self.wal_sizes.append((at, Path(f"{self._home.store}-wal").stat().st_size))
