"""The usage folder: where each file lies, and how it gets there whole and readable by the group.

    views.sql                                   the views, for plain DuckDB
    progress.json                               how far the export has come
    SOURCE/day=2031-01-06/000000004711.parquet  named by its first `seq`
    SOURCE/all.parquet                          a small table, whole

A row stays under one name, and no name is ever removed. So a glob is always right.
"""

import contextlib
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from appliance.clock import Micros
from appliance.host.private_files import sync

# Holds an empty file, since a glob that matches nothing is an error to DuckDB.
NO_DAY = "1970-01-01"
FILE_NAME = re.compile(
    r"views\.sql|progress\.json|[a-z_]+/(all|day=[0-9]{4}-[0-9]{2}-[0-9]{2}/[0-9]+)\.parquet"
)


class Progress(msgspec.Struct, kw_only=True):
    """Written after the files, which may be ahead of it. Without it, the export starts again."""

    # The last `seq` that is exported of each log, and the id of that request.
    seqs: dict[str, int] = {}
    last_request_id: str | None = None
    # What each small table was like when it was last written.
    marks: dict[str, str] = {}
    # Files that compaction has yet to finish, and when each last changed.
    loose: dict[str, Micros] = {}


@dataclass(frozen=True)
class UsageFolder:
    root: Path

    @property
    def views(self) -> Path:
        return self.root / "views.sql"

    @property
    def progress(self) -> Path:
        return self.root / "progress.json"

    def whole(self, source: str) -> Path:
        return self.root / source / "all.parquet"

    def part(self, source: str, day: str, first_seq: int = 0) -> Path:
        return self.root / source / f"day={day}" / f"{first_seq:012d}.parquet"

    def parts(self, source: str, day: str) -> list[Path]:
        return sorted(self.part(source, day).parent.glob("[0-9]*.parquet"))

    def days(self, source: str) -> list[str]:
        folders = (self.root / source).glob("day=*")
        return sorted({folder.name.removeprefix("day=") for folder in folders} - {NO_DAY})

    def files(self) -> list[Path]:
        """Ours alone, in the order in which to copy a live folder: the progress first."""
        found = [self.progress, self.views, *sorted(self.root.glob("*/**/*.parquet"))]
        return [path for path in found if FILE_NAME.fullmatch(self.name(path)) and path.is_file()]

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def read_progress(self) -> Progress:
        try:
            return msgspec.json.decode(self.progress.read_bytes(), type=Progress)
        except (FileNotFoundError, msgspec.DecodeError):
            return Progress()

    def publish(self, path: Path, pieces: Mapping[int, bytes]) -> None:
        """Bytes by their offset. Call it with the export's lock. On return, it is on the disk."""
        self._make(path.parent)
        draft = self.root / ".draft"
        draft.unlink(missing_ok=True)
        root = os.open(self.root, os.O_RDONLY)
        try:
            # Nameless while it is written, so that a copy of the folder does not trip over it.
            try:
                descriptor, named = os.open(self.root, os.O_TMPFILE | os.O_WRONLY, 0o640), False
            except OSError:
                descriptor, named = os.open(draft, os.O_CREAT | os.O_WRONLY, 0o640), True
            with os.fdopen(descriptor, "wb") as file:
                for offset, piece in sorted(pieces.items()):
                    file.seek(offset)
                    file.write(piece)
                file.flush()
                share(descriptor, os.fstat(root).st_gid)
                os.fsync(descriptor)
                if not named:
                    os.link(f"/proc/self/fd/{descriptor}", draft.name, dst_dir_fd=root)
                draft.replace(path)
        finally:
            os.close(root)
        sync(path.parent)

    def _make(self, folder: Path) -> None:
        if folder.is_dir():
            return
        if folder != self.root:
            self._make(folder.parent)
        folder.mkdir(mode=0o750)
        share(folder, self.root.stat().st_gid)
        sync(folder.parent)


def share(target: Path | int, group: int) -> None:
    """Lets the group read it, whatever the umask."""
    found = os.stat(target)  # noqa: PTH116
    if found.st_gid != group:
        with contextlib.suppress(PermissionError):
            os.chown(target, -1, group)
    wanted = 0o750 if stat.S_ISDIR(found.st_mode) else 0o640
    # Only where it must, since this clears a folder's set-group bit.
    if found.st_mode & 0o777 != wanted:
        os.chmod(target, wanted)  # noqa: PTH101
