"""A query and its answer as they cross the admin API, with their types."""

import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from appliance.analytics import duck
from appliance.errors import Invalid

if TYPE_CHECKING:
    import duckdb

Params = Sequence[object] | Mapping[str, object]

# JSON lacks these, so each travels as `{"date": "2031-01-06"}`.
_READERS: dict[str, Callable[[str], object]] = {
    "timestamp": datetime.fromisoformat,
    "date": date.fromisoformat,
    "decimal": Decimal,
    "microseconds": lambda text: timedelta(microseconds=int(text)),
}


class Query(Struct, frozen=True, forbid_unknown_fields=True):
    sql: Annotated[str, Meta(max_length=100_000)]
    params: list[Any] | dict[str, Any] | None = None

    @classmethod
    def of(cls, sql: str, params: Params | None = None) -> "Query":
        if isinstance(params, Mapping):
            return cls(sql, {name: _to_wire(value) for name, value in params.items()})
        return cls(sql, None if params is None else [_to_wire(value) for value in params])

    def values(self) -> list[Any] | dict[str, Any] | None:
        if isinstance(self.params, dict):
            return {name: _from_wire(value) for name, value in self.params.items()}
        return None if self.params is None else [_from_wire(value) for value in self.params]


class ResultColumn(Struct, frozen=True):
    name: str
    # DuckDB's. Parquet has no exact form for some, such as the HUGEINT of a sum.
    type: str


class QueryResult(Struct, frozen=True):
    columns: list[ResultColumn]
    # Base64 in JSON.
    parquet: bytes

    def load(self, db: duck.Duck) -> "duckdb.DuckDBPyRelation":
        """As a temporary table of `db`, with the names and types that the query gave."""
        table = f"result_{uuid.uuid4().hex}"
        casts = [
            f"#{place}::{db.sqltype(column.type)} AS {duck.identifier(column.name)}"
            for place, column in enumerate(self.columns, 1)
        ]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "result.parquet")
            file.write_bytes(self.parquet)
            select = f"SELECT {', '.join(casts)} FROM {duck.scan([file])}"
            db.execute(f"CREATE TEMPORARY TABLE {table} AS {select}")
        return db.table(table)


def write_exactly(relation: "duckdb.DuckDBPyRelation", file: Path, **stand_ins: str) -> None:
    """Left to itself, DuckDB writes the 128-bit integer of a sum as a float."""
    stand_ins = {"HUGEINT": "DECIMAL(38, 0)", "UHUGEINT": "DECIMAL(38, 0)", **stand_ins}
    casts = []
    for place, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        casts.append(f"#{place}::{duck.retyped(str(kind), stand_ins)} AS {duck.identifier(name)}")
    relation.project(", ".join(casts)).write_parquet(str(file), compression="zstd")


def _to_wire(value: object) -> object:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case datetime():
            return {"timestamp": (value.astimezone(UTC) if value.tzinfo else value).isoformat()}
        case date():
            return {"date": value.isoformat()}
        case Decimal():
            return {"decimal": str(value)}
        case timedelta():
            return {"microseconds": str(value // timedelta(microseconds=1))}
        case list() | tuple():
            return [_to_wire(item) for item in value]
    raise Invalid(
        f"A {type(value).__name__} cannot be a parameter of a remote query. "
        "Give a number, text, a time, or a list of them."
    )


def _from_wire(value: object) -> object:
    if isinstance(value, list):
        return [_from_wire(item) for item in value]
    if not isinstance(value, dict):
        return value
    try:
        [(kind, text)] = value.items()
        return _READERS[kind](text)
    except (ValueError, KeyError, TypeError, ArithmeticError):
        raise Invalid(
            f"A parameter that is an object has one key, of {', '.join(_READERS)}, and its text."
        ) from None
