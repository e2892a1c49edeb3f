"""Opens a usage folder as DuckDB views, and says what they hold."""

import os
import re

from msgspec import Struct

from appliance.analytics import duck
from appliance.analytics.folder import UsageFolder
from appliance.errors import Forbidden, NotFound, Unavailable
from appliance.host.user_files import typed_path
from appliance.shipped import shipped_folder

_VIEW = re.compile(
    r"((?:^-- .*\n)+)CREATE OR REPLACE \w+ (\w+?)(?: AS|_of\(files\) AS TABLE)\n((?s:.*?));$",
    re.MULTILINE,
)
_COLUMN = re.compile(r"(\w+),? +-- (.*)")


class View(Struct, frozen=True):
    name: str
    meaning: str
    columns: dict[str, str]


def open_usage(folder: str | os.PathLike[str], **config: str) -> duck.Duck:
    """A connection in memory, with every view. Each query sees the folder as it then is.

    `folder` is a home's `usage`, or a copy of it. `config` is DuckDB's.
    """
    import duckdb

    root = typed_path(folder)
    try:
        UsageFolder(root).views.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(
            f"There is no usage in {root}. A box writes it once `tokenbooth up` has run."
        ) from None
    except PermissionError:
        raise Forbidden(f"You may not read {root}. Ask to join its group.") from None
    connection = duck.connect(**config)
    try:
        connection.execute(f"CREATE MACRO usage_folder() AS {duck.exact(root)};\n{_script()}")
    except duckdb.Error as error:
        connection.close()
        raise Unavailable(f"The usage folder cannot be read. {duck.first_line(error)}") from error
    return connection


def describe_views() -> list[View]:
    """From the comments in `state/views.sql`."""
    return [
        View(name, " ".join(above.replace("-- ", "").split()), dict(_COLUMN.findall(body)))
        for above, name, body in _VIEW.findall(_script())
    ]


def _script() -> str:
    return (shipped_folder("state") / "views.sql").read_text(encoding="utf-8")
