"""DuckDB as all of our code opens it. It is imported only here, and only when it is needed."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import duckdb

Duck: TypeAlias = "duckdb.DuckDBPyConnection"

# For work beside serving. Nothing is spilled to disk.
FRUGAL = {"threads": "1", "memory_limit": "512MiB", "temp_directory": ""}


def connect(**config: str) -> Duck:
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": "false", **config})
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL enable_external_file_cache = false")
    # In Jupyter without ipywidgets there is no bar, and DuckDB refuses even to turn it off.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    return connection


def literal(text: object) -> str:
    """In place of a parameter, for which DuckDB would import pandas."""
    return "'" + str(text).replace("'", "''") + "'"


def exact(path: Path) -> str:
    """A path as a literal that DuckDB does not take for a pattern."""
    return literal(re.sub(r"[*?\[]", r"[\g<0>]", str(path)))


def scan(files: Iterable[Path]) -> str:
    return f"read_parquet([{', '.join(map(exact, files))}], hive_partitioning = false)"


def first_line(error: Exception) -> str:
    """DuckDB's message on one line, without its picture of the query."""
    return " ".join(str(error).partition("\nLINE ")[0].split())[:600]


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def retyped(kind: str, stand_ins: Mapping[str, str]) -> str:
    """A type's text, with some of the types in it exchanged. What is quoted stays."""
    words = r""""(?:[^"]|"")*"|'(?:[^']|'')*'|\w+(?: WITH TIME ZONE)?"""
    return re.sub(words, lambda word: stand_ins.get(word[0], word[0]), kind)
