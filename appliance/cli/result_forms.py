"""A query's result as a table, as CSV or as JSON."""

import csv
import itertools
import json
import math
from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TextIO

import click

from appliance.analytics import duck
from appliance.cli.common import table

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation as Relation

_TABLE_ROWS = 1000
# Python would need pytz for the first, and gives a month as 30 days.
_PLAIN_TYPES = {"TIMESTAMP WITH TIME ZONE": "TIMESTAMP", "INTERVAL": "VARCHAR"}
_NUMBERS = ("INT", "DOUBLE", "FLOAT", "DECIMAL")


def _rows(relation: "Relation") -> Iterator[tuple[Any, ...]]:
    """The first are fetched at once, so that most failures come before anything is printed."""
    kinds = [duck.retyped(str(kind), _PLAIN_TYPES) for kind in relation.types]
    if kinds != [str(kind) for kind in relation.types]:
        relation = relation.project(", ".join(f"#{n}::{kind}" for n, kind in enumerate(kinds, 1)))
    rows = iter(relation.iter_rows())
    return itertools.chain(list(itertools.islice(rows, _TABLE_ROWS)), rows)


def _text(value: object) -> str | None:
    match value:
        case None:
            return None
        case datetime():
            return f"{value.isoformat()}Z"
        case Decimal():
            return format(value, "f")
        case bool() | list() | dict():
            return _json(value)
    return value.isoformat() if isinstance(value, date) else str(value)


def _json(value: object) -> str:
    """By hand, so that a decimal is a number with all its digits."""
    match value:
        case dict():
            pairs = (f"{json.dumps(str(name))}: {_json(item)}" for name, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join(map(_json, value))}]"
        case Decimal():
            return format(value, "f")
        case float() if not math.isfinite(value):
            return "null"
        case None | bool() | int() | float():
            return json.dumps(value)
    return json.dumps(_text(value))


def _print_json(relation: "Relation", file: TextIO) -> None:
    names: list[str] = []
    for name in relation.columns:
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    rows, lead = _rows(relation), "[\n  "
    for row in rows:
        file.write(lead + _json(dict(zip(names, row, strict=True))))
        lead = ",\n  "
    file.write("[]\n" if lead.startswith("[") else "\n]\n")


def _print_csv(relation: "Relation", file: TextIO) -> None:
    rows, writer = _rows(relation), csv.writer(file, lineterminator="\n")
    writer.writerow(relation.columns)
    writer.writerows(map(_text, row) for row in rows)


def _print_table(relation: "Relation", file: TextIO) -> None:
    rows = [[_text(value) for value in row] for row in _rows(relation.limit(_TABLE_ROWS + 1))]
    headings = [
        ">" * (any(word in str(kind) for word in _NUMBERS) and kind.id != "struct") + name
        for name, kind in zip(relation.columns, relation.types, strict=True)
    ]
    click.echo(table(headings, rows[:_TABLE_ROWS]), file)
    if len(rows) > _TABLE_ROWS:
        note = f"These are the first {_TABLE_ROWS:,} rows. --csv, --json and --output give all."
        click.echo(note, err=True)


PRINTERS = {"table": _print_table, "csv": _print_csv, "json": _print_json}
