"""A Parquet file that can be replaced under its readers.

A reader takes a file's size, later its footer, and later still opens it again for the data. So
each new version keeps, at the same offsets, every byte that a reader of the last `GRACE` may ask
for, and is never shorter. New row groups go into whatever room that leaves, and what nobody needs
is a hole, which takes no disk. The footer's numbers are those of parquet.thrift.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec

from appliance.analytics import thrift
from appliance.clock import MINUTE, Micros
from appliance.errors import Unavailable

# The longest that a reader may take from a file's footer to the last of its data.
GRACE: Micros = 15 * MINUTE

_MAGIC = b"PAR1"
# So that few versions need to grow, and keep a footer for it.
_HEADROOM = 64 * 1024
_NOTES_KEY = b"tokenbooth"
# Fields of FileMetaData.
_SCHEMA, _FILE_ROWS, _GROUPS, _KEY_VALUES = 2, 3, 4, 5
# Of RowGroup.
_CHUNKS, _ROWS, _GROUP_OFFSET, _ORDINAL = 1, 3, 5, 7
# Of ColumnChunk. Page indexes and Bloom filters lie outside a row group, and are dropped.
_CHUNK_OFFSET, _DETAILS, _PAGE_INDEXES = 2, 3, (4, 5, 6, 7)
# Of ColumnMetaData.
_SIZE, _PAGE_OFFSETS, _BLOOM_FILTER = 7, (9, 10, 11), (14, 15)


class DamagedFile(Unavailable):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged ({cause}). Put it back from a backup.")


class Notes(msgspec.Struct, frozen=True):
    # The highest `seq` that was ever in the file.
    last_seq: int = 0
    # Bytes that only earlier versions need: start, end, and since when.
    retired: tuple[tuple[int, int, Micros], ...] = ()


@dataclass(frozen=True)
class RowGroup:
    fields: thrift.Fields
    start: int
    end: int

    @classmethod
    def of(cls, fields: thrift.Fields) -> Self:
        spans = []
        for chunk in fields[_CHUNKS][1][1]:
            details = chunk[_DETAILS][1]
            start = min(details[n][1] for n in _PAGE_OFFSETS if n in details and details[n][1])
            spans.append((start, start + details[_SIZE][1]))
        return cls(fields, min(start for start, _ in spans), max(end for _, end in spans))

    @property
    def rows(self) -> int:
        return int(self.fields[_ROWS][1])

    def moved_to(self, start: int) -> "RowGroup":
        fields, by = copy.deepcopy(self.fields), start - self.start
        _shift(fields, (_GROUP_OFFSET,), by)
        fields.pop(_ORDINAL, None)
        for chunk in fields[_CHUNKS][1][1]:
            _shift(chunk, (_CHUNK_OFFSET,), by)
            _shift(chunk[_DETAILS][1], _PAGE_OFFSETS, by)
            for number in _PAGE_INDEXES:
                chunk.pop(number, None)
            for number in _BLOOM_FILTER:
                chunk[_DETAILS][1].pop(number, None)
        return RowGroup(fields, start, self.end + by)


@dataclass(frozen=True)
class ParquetFile:
    content: bytes
    footer: thrift.Fields
    groups: list[RowGroup]
    notes: Notes

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes()
        if not (content.startswith(_MAGIC) and content.endswith(_MAGIC)):
            raise DamagedFile(path, "it is not whole")
        try:
            footer = thrift.decode(content[_footer_start(content) : -8])
            groups = [RowGroup.of(fields) for fields in footer[_GROUPS][1][1]]
            pairs = footer[_KEY_VALUES][1][1] if _KEY_VALUES in footer else []
            text = next((pair[2][1] for pair in pairs if pair[1][1] == _NOTES_KEY), b"{}")
            return cls(content, footer, groups, msgspec.json.decode(text, type=Notes))
        except (ValueError, LookupError, TypeError, msgspec.DecodeError) as error:
            raise DamagedFile(path, "its footer cannot be read") from error

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)

    @property
    def is_packed(self) -> bool:
        return len(self.groups) <= 1 and not self.notes.retired

    @property
    def footer_span(self) -> tuple[int, int]:
        return _footer_start(self.content), len(self.content)

    def without_rows(self) -> Self:
        return replace(self, groups=[])

    def has_schema_of(self, other: "ParquetFile") -> bool:
        return self.footer[_SCHEMA] == other.footer[_SCHEMA]


def next_version(
    old: ParquetFile | None, keep: int, new: ParquetFile, now: Micros, last_seq: int = 0
) -> dict[int, bytes]:
    """The first `keep` row groups of `old` and then those of `new`, as bytes by their offset."""
    if old is None:
        pieces, footer, end = _arrange(b"", [], Notes(last_seq), new)
        return pieces | {end: footer}
    if keep and not old.has_schema_of(new):
        raise ValueError("row groups of two schemas cannot share a file")
    retired = [span for span in old.notes.retired if now - span[2] < GRACE]
    retired += [(group.start, group.end, now) for group in old.groups[keep:]]
    notes = Notes(max(last_seq, old.notes.last_seq), tuple(retired))
    pieces, footer, end = _arrange(old.content, old.groups[:keep], notes, new)
    if end + len(footer) <= len(old.content):
        return pieces | {len(old.content) - len(footer): footer}
    # It must grow, and whoever has its old size will look for a footer there.
    notes = Notes(notes.last_seq, (*retired, (*old.footer_span, now)))
    pieces, footer, end = _arrange(old.content, old.groups[:keep], notes, new)
    return pieces | {end + _HEADROOM: footer}


def _arrange(
    content: bytes, kept: list[RowGroup], notes: Notes, new: ParquetFile
) -> tuple[dict[int, bytes], bytes, int]:
    """The pieces before the footer, the footer, and where the pieces end."""
    groups = list(kept)
    taken = [(group.start, group.end) for group in kept] + [span[:2] for span in notes.retired]
    pieces = {0: _MAGIC} | {start: content[start:end] for start, end in taken}
    for group in new.groups:
        placed = group.moved_to(_first_room(taken, group.end - group.start))
        pieces[placed.start] = new.content[group.start : group.end]
        taken.append((placed.start, placed.end))
        groups.append(placed)
    pair = {1: (thrift.BINARY, _NOTES_KEY), 2: (thrift.BINARY, msgspec.json.encode(notes))}
    footer = thrift.encode(
        new.footer
        | {
            _FILE_ROWS: (thrift.I64, sum(group.rows for group in groups)),
            _GROUPS: (thrift.LIST, (thrift.STRUCT, [group.fields for group in groups])),
            _KEY_VALUES: (thrift.LIST, (thrift.STRUCT, [pair])),
        }
    )
    footer += len(footer).to_bytes(4, "little") + _MAGIC
    return pieces, footer, max((end for _, end in taken), default=len(_MAGIC))


def _footer_start(content: bytes) -> int:
    return len(content) - 8 - int.from_bytes(content[-8:-4], "little")


def _first_room(taken: list[tuple[int, int]], size: int) -> int:
    at = len(_MAGIC)
    for start, end in sorted(taken):
        if start - at >= size:
            break
        at = max(at, end)
    return at


def _shift(fields: thrift.Fields, numbers: tuple[int, ...], by: int) -> None:
    for number in numbers:
        # Writers put 0 for an offset that they do not give.
        if number in fields and fields[number][1]:
            fields[number] = thrift.I64, fields[number][1] + by
