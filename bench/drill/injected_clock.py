"""A wall clock for the box alone. The host's is never touched, and the product has no such seam."""

import os
import struct
from pathlib import Path

import appliance


class InjectedClock:
    def __init__(self, offset_file: Path) -> None:
        self._file = offset_file
        offset_file.write_bytes(bytes(8))

    @property
    def environment(self) -> dict[str, str]:
        """A Python process that is started with these follows this clock."""
        folders = Path(__file__).parent / "injected", Path(appliance.__file__).parents[1]
        return {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "DRILL_CLOCK_OFFSET_FILE": str(self._file),
        }

    def set_ahead(self, seconds: float) -> None:
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", round(seconds * 1e9)))
