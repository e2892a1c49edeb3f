"""Adds rows to the usage folder's files, and compacts each file within itself."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from appliance.analytics import duck
from appliance.analytics.folder import Progress, UsageFolder
from appliance.analytics.parquet_file import ParquetFile, next_version
from appliance.analytics.sources import Source
from appliance.clock import Micros

# Bounds what one append copies, and the memory of one compaction.
FILE_ROWS = 122_880
# Small row groups at a file's end are merged once there are this many.
_MERGE_AT = 12
# One row group, however many rows.
FORMAT = """FORMAT parquet, COMPRESSION zstd, PARQUET_VERSION v2, ROW_GROUP_SIZE 100_000_000,
            WRITE_BLOOM_FILTER false"""


class Writer:
    """For one round, under the export's lock. It notes in `progress` what it leaves loose."""

    def __init__(self, folder: UsageFolder, scratch: Path, progress: Progress, now: Micros) -> None:
        self.folder, self.progress, self.now = folder, progress, now
        self._scratch = scratch

    @cached_property
    def db(self) -> duck.Duck:
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        # Else a column without a NULL is written as required, and the schema varies with the rows.
        return duck.connect(**duck.FRUGAL, disabled_optimizers="statistics_propagation")

    def close(self) -> None:
        if "db" in vars(self):
            self.db.close()

    def query_of(self, source: Source, lines: Sequence[str]) -> str:
        """The store's rows as a DuckDB query, which holds until the next call."""
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        file = self._scratch / "rows.json"
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        kinds, values = [], []
        for name, kind, _ in source.columns:
            kinds.append(f"'{name}': '{'BIGINT' if kind in ('TIMESTAMP', 'BOOLEAN') else kind}'")
            value = f'make_timestamp("{name}")' if kind == "TIMESTAMP" else f'"{name}"::{kind}'
            values.append(f'{value} AS "{name}"')
        return f"""SELECT {", ".join(values)} FROM read_json(
            {duck.exact(file)}, format = 'newline_delimited', hive_partitioning = false,
            maximum_object_size = 1048576, columns = {{{", ".join(kinds)}}})"""

    def append(self, source: Source, day: str, rows: list[tuple[int, str]]) -> None:
        """Leaves out the rows, by `seq`, that the day's files have from before a crash."""
        parts = self.folder.parts(source.name, day)
        old = ParquetFile.read(parts[-1]) if parts else None
        if old and rows[0][0] <= old.notes.last_seq:
            rows = [row for row in rows if row[0] > old.notes.last_seq]
            self.progress.loose |= dict.fromkeys(map(self.folder.name, parts), self.now)
        while rows:
            room = FILE_ROWS - old.rows if old else 0
            taken = rows[: room if room > 0 else FILE_ROWS]
            new = self._encode(self.query_of(source, [line for _, line in taken]))
            if old and room > 0 and old.has_schema_of(new):
                path, keep = parts[-1], len(old.groups)
            else:
                path, keep, old = self.folder.part(source.name, day, taken[0][0]), 0, None
            self._write(path, old, keep, new, taken[-1][0])
            if old:
                self._merge_tail(path, [*(group.rows for group in old.groups), new.rows])
            rows, old = rows[len(taken) :], None

    def replace(self, path: Path, source: Source, lines: Sequence[str]) -> None:
        old = ParquetFile.read(path) if path.exists() else None
        self._write(path, old, 0, self._encode(self.query_of(source, lines)))

    def pack(self, path: Path) -> None:
        """One step, for a file that has rested: merge its row groups, or drop what is retired."""
        old = ParquetFile.read(path)
        if len(old.groups) > 1:
            self._merge(path, old, 0)
        elif old.is_packed:
            self.progress.loose.pop(self.folder.name(path), None)
        else:
            self._write(path, old, len(old.groups), old.without_rows())

    def _merge_tail(self, path: Path, sizes: list[int]) -> None:
        """Only groups of a like size, so that a row is rewritten a few times and no more."""
        for keep in range(len(sizes) - _MERGE_AT + 1):
            if sizes[keep] * 4 <= sum(sizes[keep:]):
                self._merge(path, ParquetFile.read(path), keep)
                return

    def _merge(self, path: Path, old: ParquetFile, keep: int) -> None:
        kept = sum(group.rows for group in old.groups[:keep])
        merged = self._encode(f"FROM {duck.scan([path])} OFFSET {kept}")
        if not keep or old.has_schema_of(merged):
            self._write(path, old, keep, merged)

    def _encode(self, query: str) -> ParquetFile:
        # Not named as Parquet, or a search of the home that meets it half written calls it damaged.
        file = self._scratch / "rows.encoded"
        self.db.execute(f"COPY ({query}) TO {duck.literal(file)} ({FORMAT})")
        return ParquetFile.read(file)

    def _write(
        self, path: Path, old: ParquetFile | None, keep: int, new: ParquetFile, last_seq: int = 0
    ) -> None:
        self.folder.publish(path, next_version(old, keep, new, self.now, last_seq))
        if old:
            self.progress.loose[self.folder.name(path)] = self.now
