"""What `sql` and `usage` share: where a query runs, and where its result goes."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from appliance.analytics import duck
from appliance.analytics.remote import write_exactly
from appliance.analytics.views import open_usage
from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation
from appliance.cli.result_forms import PRINTERS
from appliance.client.connection import Connection
from appliance.client.usage import run_query
from appliance.errors import Conflict, Invalid

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation as Relation

_ENDINGS = (".parquet", ".csv", ".json")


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
            PRINTERS[self.form](relation, sys.stdout)
        else:
            self._write(relation, self.output)

    def _write(self, relation: "Relation", output: Path) -> None:
        draft = output.with_name(f".{output.name}.{os.getpid()}")
        try:
            with draft.open("w", encoding="utf-8", newline="") as file:
                if self.form == "parquet":
                    write_exactly(relation, draft)
                else:
                    PRINTERS[self.form](relation, file)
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
