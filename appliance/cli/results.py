"""What `sql` and `usage` share: where a query runs, and how its result is printed or written."""

import csv
import functools
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from appliance.analytics import duck
from appliance.analytics.remote import write_exactly
from appliance.analytics.views import open_usage
from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, table
from appliance.client.connection import Connection
from appliance.client.usage import run_query
from appliance.errors import Conflict, Invalid

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation as Relation

_TABLE_ROWS = 1000
_ENDINGS = (".parquet", ".csv", ".json")
# Python would need pytz for the first, and gives a month as 30 days.
_PLAIN_TYPES = {"TIMESTAMP WITH TIME ZONE": "TIMESTAMP", "INTERVAL": "VARCHAR"}
_NUMBERS = ("INT", "DOUBLE", "FLOAT", "DECIMAL")


@dataclass(frozen=True)
class Answerer:
    run: Callable[[str], "Relation | None"]
    # `table`, `csv`, `json` or `parquet`.
    form: str
    output: Path | None

    def answer(self, sql: str) -> None:
        if (relation := self.run(sql)) is None:
            click.echo("[]" if self.form == "json" else "Done. That gave no result.")
        elif self.output is None:
            _PRINTERS[self.form](relation, sys.stdout)
        else:
            self._write(relation, self.output)

    def _write(self, relation: "Relation", output: Path) -> None:
        draft = output.with_name(f".{output.name}.{os.getpid()}")
        try:
            with draft.open("w", encoding="utf-8", newline="") as file:
                if self.form == "parquet":
                    write_exactly(relation, draft)
                else:
                    _PRINTERS[self.form](relation, file)
            draft.replace(output)
        except OSError as error:
            raise Invalid(f"Cannot write {output} ({error.strerror}). Choose another.") from error
        finally:
            draft.unlink(missing_ok=True)


def with_answerer(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for source and form, and passes an `Answerer` first."""

    @with_connection
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
    @click.option(
        "--output", "-o", type=Path, metavar="FILE", help="Write a .parquet, .csv or .json file."
    )
    @click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
    @click.option("--folder", metavar="FOLDER", help="Read this usage folder, such as a copy.")
    @click.option("--remote", is_flag=True, help="Run it in the box, through the admin API.")
    @functools.wraps(command)
    def run(
        invocation: Invocation,
        connection: Connection,
        /,
        as_csv: bool,
        output: Path | None,
        overwrite: bool,
        folder: str | None,
        remote: bool,
        **arguments: Any,
    ) -> None:
        import duckdb

        form = _form(invocation.as_json, as_csv, output, overwrite)
        if remote and folder:
            raise click.UsageError("Give --folder or --remote, not both.")
        remote = not folder and (remote or _names_an_operator())
        with closing(
            duck.connect() if remote else open_usage(folder or invocation.home.usage)
        ) as db:

            def run_sql(sql: str) -> "Relation | None":
                return run_query(connection, sql).load(db) if remote else db.sql(sql)

            try:
                command(Answerer(run_sql, form, output), **arguments)
            except duckdb.Error as error:
                raise Invalid(duck.first_line(error)) from error
        if output and invocation.as_json:
            invocation.show({"file": str(output)}, str)
        elif output:
            click.echo(f"Wrote {output}.")

    return run


def _names_an_operator() -> bool:
    return bool(click.get_current_context().params.get("token_file"))


def _form(as_json: bool, as_csv: bool, output: Path | None, overwrite: bool) -> str:
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    if output is None:
        return "json" if as_json else "csv" if as_csv else "table"
    if output.suffix.lower() not in _ENDINGS:
        raise Invalid(f"The file's name says what to write. End it in {', '.join(_ENDINGS)}.")
    if output.exists() and not overwrite:
        raise Conflict(f"{output} exists. Choose another name, or pass --overwrite.")
    return output.suffix.lower()[1:]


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


_PRINTERS = {"table": _print_table, "csv": _print_csv, "json": _print_json}
