"""Searches for what must leave no trace: in files, in any text, and in processes' arguments."""

import base64
import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

_CHUNK_BYTES = 2**20
_ROWS = 2048
_API_KEY = re.compile(rb"sk-tb-[0-9a-f]{64}")
# With this table a run of hex digits is found by `bytes.find`, many times faster than by a pattern.
_HEX_AS_ONES = bytes(byte in b"0123456789abcdef" for byte in range(256))
_SALT_LENGTH = 64


class Trace(Struct, frozen=True, order=True):
    """Names what was found, and never repeats it."""

    what: str
    where: str


class Search:
    """Looks for each marker, for any of the salts, and for anything shaped like an API key.

    A marker that is `bytes` is also looked for in hex, in base64 and as Python prints it.
    """

    def __init__(
        self,
        markers: Mapping[str, str | bytes],
        salts: Collection[str] = (),
        *,
        any_api_key: bool = True,
    ) -> None:
        self._needles = [(name, n) for name, marker in markers.items() for n in _spellings(marker)]
        self._salts = {salt.encode() for salt in salts}
        self._any_api_key = any_api_key
        self._overlap = max([2 * _SALT_LENGTH, *(len(needle) for _, needle in self._needles)])
        self._found: set[Trace] = set()
        self.places = self.bytes_read = 0
        self.unreadable: list[str] = []

    @property
    def traces(self) -> list[Trace]:
        return sorted(self._found)

    def text(self, where: str, text: str | bytes) -> None:
        self._scan(where, [text.encode(errors="replace") if isinstance(text, str) else text])

    def file(self, path: Path) -> None:
        """Compression would hide a marker, so Parquet and gzip are also read as what they hold."""
        try:
            with path.open("rb") as file:
                self._scan(str(path), iter(partial(file.read, _CHUNK_BYTES), b""))
            if path.suffix == ".gz":
                with gzip.open(path) as packed:
                    self._scan(str(path), iter(partial(packed.read, _CHUNK_BYTES), b""))
            elif path.suffix == ".parquet":
                self._scan(str(path), _parquet_rows(path))
        except (OSError, EOFError, zlib.error):
            if path.exists():
                self.unreadable.append(str(path))

    def folder(self, root: Path, skip: Collection[Path] = ()) -> None:
        """Not from a process that has a store open in there: closing a file drops its locks."""

        def refused(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                self.unreadable.append(str(error.filename))

        for parent, folders, names in os.walk(root, onerror=refused):
            folders[:] = [name for name in folders if Path(parent, name) not in skip]
            for path in (Path(parent, name) for name in names):
                if path not in skip and path.is_file():
                    self.file(path)

    def processes(self, home: Path) -> int:
        """The arguments of those that name the home, and of their descendants. Gives how many."""
        arguments, parents = {}, {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                parent = (entry / "stat").read_bytes().rpartition(b") ")[2].split()[1]
                arguments[int(entry.name)] = (entry / "cmdline").read_bytes()
                parents[int(entry.name)] = int(parent)
        naming = re.compile(re.escape(os.fsencode(home)) + rb"[/\0]")
        ours = {pid for pid, words in arguments.items() if naming.search(words)}
        while children := {pid for pid, parent in parents.items() if parent in ours} - ours:
            ours |= children
        for pid in ours:
            self.text(f"the arguments of process {pid}", arguments[pid])
        return len(ours)

    def _scan(self, where: str, chunks: Iterable[bytes]) -> None:
        self.places += 1
        window = b""
        for chunk in chunks:
            self.bytes_read += len(chunk)
            window = window[-self._overlap :] + chunk
            self._found.update(Trace(what, where) for what in self._in(window))

    def _in(self, window: bytes) -> Iterator[str]:
        yield from (name for name, needle in self._needles if needle in window)
        if self._any_api_key and _API_KEY.search(window):
            yield "an API key"
        if self._salts and not self._salts.isdisjoint(_salt_shaped(window)):
            yield "a salt"


def _spellings(marker: str | bytes) -> set[bytes]:
    if isinstance(marker, str):
        return {marker.encode()}
    encoded = (
        encode(marker).rstrip(b"=") for encode in (base64.b64encode, base64.urlsafe_b64encode)
    )
    return {marker, marker.hex().encode(), repr(marker)[2:-1].encode(), *encoded}


def _salt_shaped(window: bytes) -> Iterator[bytes]:
    """At every offset, since in a database a salt can touch other digits."""
    digits, run = window.translate(_HEX_AS_ONES), b"\1" * _SALT_LENGTH
    start = digits.find(run)
    while start >= 0:
        yield window[start : start + _SALT_LENGTH]
        start = digits.find(run, start + 1)


def _parquet_rows(path: Path) -> Iterator[bytes]:
    import duckdb

    try:
        with duckdb.connect() as db:
            db.execute("SELECT row::VARCHAR FROM read_parquet(?) AS row", [str(path)])
            while rows := db.fetchmany(_ROWS):
                yield "\n".join(text for (text,) in rows).encode()
    except duckdb.Error as error:
        raise OSError(f"{path} is not Parquet") from error
