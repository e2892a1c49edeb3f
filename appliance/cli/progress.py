"""Progress on standard error: one line that changes on a terminal, and plain lines elsewhere."""

import contextlib
import re
import shutil
import sys
import time
from typing import Self

from appliance.cli.common import cell

_REPEAT_SECONDS = 10.0
_DETAILS = re.compile(r"[\d.,#]+|(?<=fetching )\S+")


class ProgressLine:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._on_terminal = sys.stderr.isatty()
        self._step = ""
        self._printed = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        line = f"[{now - self._began:4.0f} s] {cell(text)}"
        if self._on_terminal:
            _write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
            return
        # A log gets each new step at once, and a step whose details move now and then.
        step = _DETAILS.sub("", text)
        if step != self._step or now - self._printed >= _REPEAT_SECONDS:
            self._step, self._printed = step, now
            _write(f"{line}\n")

    def clear(self) -> None:
        if self._on_terminal:
            _write("\r\x1b[K")

    def say(self, text: str) -> None:
        """A line that stays."""
        self.clear()
        _write(f"{cell(text)}\n")


def _write(text: str) -> None:
    # A terminal that has gone away must not keep the box from stopping in order.
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()
