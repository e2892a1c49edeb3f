"""What every command shares: `--home` and `--json`, and how results are printed."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import click
import msgspec

from appliance.host.home import Home


@dataclass(frozen=True)
class Invocation:
    home: Home
    as_json: bool

    def show(self, result: object, text: Callable[[], str]) -> None:
        """Prints the result as JSON, or the text that a person reads."""
        if self.as_json:
            click.echo(_as_json(result))
        else:
            click.echo(text())


def _as_json(result: object) -> bytes | str:
    try:
        return msgspec.json.format(msgspec.json.encode(result), indent=2)
    except UnicodeEncodeError:
        # A file's name that is not UTF-8. The standard library writes its bytes as escapes.
        return json.dumps(msgspec.to_builtins(result), indent=2)


def with_invocation(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--home` and `--json`, and passes them as the command's first argument."""

    @click.option("--home", metavar="FOLDER", help="The box's data folder (or TOKENBOOTH_HOME).")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def run(home: str | None, as_json: bool, **arguments: Any) -> None:
        earlier = click.get_current_context().meta
        chosen = Home.find(home or earlier.get("home"))
        command(Invocation(chosen, as_json or bool(earlier.get("as_json"))), **arguments)

    return run


def cell(value: object) -> str:
    """Names that users typed stay text: a control character never reaches the terminal."""
    if value is None:
        return "-"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A heading that starts with `>` is of a column aligned to the right."""
    lines = [[h.removeprefix(">") for h in headings], *([cell(v) for v in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return "\n".join(
        "  ".join(pad(t, width) for t, width, pad in zip(line, widths, pads, strict=True)).rstrip()
        for line in lines
    )


def fields(pairs: Iterable[tuple[str, object]]) -> str:
    listed = list(pairs)
    width = max(len(label) for label, _ in listed)
    return "\n".join(f"{label:<{width}}  {cell(value)}" for label, value in listed)
