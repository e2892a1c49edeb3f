"""One sandboxed query: `python -m appliance.analytics.query_process`, with an `Order` as input."""

import contextlib
import json
import os
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from appliance.analytics import duck
from appliance.analytics.landlock import write_only_in
from appliance.analytics.remote import Query, ResultColumn, write_exactly
from appliance.analytics.tuning import UsageSettings
from appliance.analytics.views import open_usage
from appliance.errors import Invalid, TokenboothError

RESULT, OUTCOME = "result.parquet", "outcome.json"

_MIB = 2**20
# What Python and DuckDB need besides the memory that DuckDB counts.
_OVERHEAD_MIB, _THREAD_MIB = 768, 32
_READING_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
# Some of the others write files, or run SQL that is given as text.
_TABLE_FUNCTIONS = {
    *("range", "generate_series", "unnest", "repeat", "json_each", "json_tree", "histogram"),
    *("read_parquet", "duckdb_columns", "duckdb_views", "duckdb_functions"),
    *("usage_between", "by_day", "whole"),
}


class Order(Struct, frozen=True):
    usage: str
    scratch: str
    settings: UsageSettings
    query: Query


class Outcome(Struct, frozen=True):
    columns: list[ResultColumn] = []
    error: str | None = None
    is_the_querys: bool = True


def too_large(settings: UsageSettings) -> Invalid:
    return Invalid(
        f"The result is over {settings.query_result_mib} MiB (usage.query_result_mib). "
        "Sum it up in the query, add a LIMIT, or work on a copy of the usage folder."
    )


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
    _confine(order)
    try:
        outcome = Outcome(_run(order))
    except TokenboothError as error:
        outcome = Outcome(error=str(error), is_the_querys=isinstance(error, Invalid))
    Path(order.scratch, OUTCOME).write_bytes(msgspec.json.encode(outcome))


def _confine(order: Order) -> None:
    """Before DuckDB starts its threads, which inherit all of it."""
    settings = order.settings
    os.nice(15)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    memory = settings.query_memory_mib + _OVERHEAD_MIB + _THREAD_MIB * settings.query_threads
    for limit, mib in (
        (resource.RLIMIT_DATA, memory),
        (resource.RLIMIT_FSIZE, settings.query_result_mib),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (mib * _MIB, mib * _MIB))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    write_only_in(Path(order.scratch))


def _run(order: Order) -> list[ResultColumn]:
    import duckdb

    settings = order.settings
    db = open_usage(
        order.usage,
        threads=str(settings.query_threads),
        memory_limit=f"{settings.query_memory_mib}MiB",
        temp_directory="",
        autoload_known_extensions="false",
    )
    usage = Path(order.usage).resolve()
    # DuckDB checks a pattern as it is written, and then each file that it matches.
    folders = [duck.literal(usage), duck.exact(usage), duck.literal(Path(order.scratch).resolve())]
    db.execute(
        f"""SET allowed_directories = [{", ".join(folders)}]; SET enable_external_access = false;
            SET python_enable_replacements = false; SET lock_configuration = true"""
    )
    signal.setitimer(signal.ITIMER_REAL, settings.query_seconds)
    try:
        _require_reading(db, order.query.sql)
        relation = db.sql(order.query.sql, params=order.query.values())
        # Parquet's intervals have neither a sign nor microseconds.
        write_exactly(relation, Path(order.scratch, RESULT), INTERVAL="VARCHAR")
    except (duckdb.OutOfMemoryException, MemoryError) as error:
        raise Invalid(
            f"The query needs more than {settings.query_memory_mib} MiB "
            "(usage.query_memory_mib). Ask for less: a filter on `day` helps most."
        ) from error
    except duckdb.PermissionException as error:
        raise Invalid("A remote query reads the usage folder, and no other file.") from error
    except duckdb.Error as error:
        raise Invalid(duck.first_line(error)) from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return [
        ResultColumn(name, str(kind))
        for name, kind in zip(relation.columns, relation.types, strict=True)
    ]


def _require_reading(db: duck.Duck, sql: str) -> None:
    """DuckDB lets a query write wherever it may read, so the statement itself is judged."""
    [(text,)] = db.execute(f"SELECT json_serialize_sql({duck.literal(sql)})").fetchall()
    tree = json.loads(text)
    if tree.get("error_type") == "parser":
        raise Invalid(f"Parser Error: {' '.join(tree['error_message'].split())[:600]}")
    nodes = list(_nodes(tree))
    kinds = {node["type"] for node in nodes if isinstance(node.get("type"), str)}
    only_reads = {kind for kind in kinds if kind.endswith("_NODE")} <= _READING_NODES
    if tree["error"] or len(tree["statements"]) != 1 or not only_reads:
        raise Invalid(
            "A remote query is one SELECT, DESCRIBE or SUMMARIZE, and changes nothing. "
            "A PIVOT must list its columns with IN."
        )
    for node in nodes:
        if node.get("type") == "TABLE_FUNCTION":
            name = str(node["function"].get("function_name")).lower()
            if name not in _TABLE_FUNCTIONS:
                raise Invalid(f"A remote query cannot call {name[:60]}(). Select from the views.")


def _nodes(tree: object) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting.extend(node.values())
        elif isinstance(node, list):
            waiting.extend(node)


if __name__ == "__main__":
    main()
