"""What the commands that call the admin API share."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import click

from appliance.billing.money import format_amount, parse_amount
from appliance.cli.common import Invocation, with_invocation
from appliance.cli.fleet_text import REPORT_SECONDS
from appliance.client.connection import Connection, read_token
from appliance.errors import Invalid

Command = TypeVar("Command", bound=Callable[..., Any])

LIMITS = {
    "rpm": "Requests a minute.",
    "tpm": "Tokens a minute.",
    "burst": "Tokens at once (else as --tpm).",
    "streams": "Requests open at once.",
    "max_context": "Tokens of context in a request.",
    "max_n": "Choices in a request.",
}

_SPAN = re.compile(r"\+?([0-9]{1,6})([smhd])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def with_connection(command: Callable[..., None], timeout: float = 60) -> Callable[..., None]:
    """As `with_invocation`, and passes a connection as the second argument."""

    @with_invocation
    @click.option(
        "--token-file",
        metavar="FILE",
        help="Act as the operator whose token is in FILE (or TOKENBOOTH_TOKEN).",
    )
    @functools.wraps(command)
    def run(invocation: Invocation, /, token_file: str | None, **arguments: Any) -> None:
        token = None if token_file is None else read_token(Path(token_file))
        with Connection(invocation.home, token, timeout=timeout) as connection:
            command(invocation, connection, **arguments)
        if connection.gateway_lagging:
            click.echo("tokenbooth: Stored, but the gateway has not picked it up yet.", err=True)

    return run


def with_brief_connection(command: Callable[..., None]) -> Callable[..., None]:
    """For a report that is read from the store when the controller does not answer."""
    return with_connection(command, REPORT_SECONDS)


def _amount(text: str) -> int:
    try:
        return parse_amount(text)
    except Invalid as error:
        raise ValueError(str(error)) from error


def _moment(text: str) -> datetime:
    if span := _SPAN.fullmatch(text):
        return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])})
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time. Write 2031-01-31, 2031-01-31T09:00 (UTC unless it has an "
            "offset), or a span from now such as 90m, 12h or 30d."
        ) from None


# Types of parameter: nano-units typed in currency units, and a UTC datetime.
AMOUNT = click.types.FuncParamType(_amount)
TIME = click.types.FuncParamType(_moment)
AMOUNT.name, TIME.name = "amount", "time"


def options(*listed: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator."""

    def add(command: Command) -> Command:
        for option in reversed(listed):
            command = option(command)
        return command

    return add


limit_options = options(
    *(
        click.option(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)
        for name, meaning in LIMITS.items()
    )
)


page_options = options(
    click.option(
        "--limit", type=click.IntRange(1, 10_000), default=100, show_default=True, help="How many."
    ),
    click.option("--before", type=int, metavar="ID", help="Only those older than this entry."),
)


def unset_option(fields: Iterable[str], meaning: str) -> Callable[[Command], Command]:
    """`--unset max-n`. The command gets the names of the fields."""
    by_flag = {
        field.removesuffix("_nano").removesuffix("_at").replace("_", "-"): field for field in fields
    }
    return click.option(
        "--unset",
        type=click.Choice(list(by_flag)),
        metavar="OPTION",
        multiple=True,
        callback=lambda _context, _option, flags: [by_flag[flag] for flag in flags],
        help=f"{meaning} One of {', '.join(by_flag)}; can be repeated.",
    )


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, ())}


def changes(values: Mapping[str, Any], unset: list[str]) -> dict[str, Any]:
    chosen = given(values)
    if chosen.keys() & unset:
        raise click.UsageError("The same option is both set and unset.")
    if not chosen and not unset:
        raise click.UsageError("Give at least one thing to change.")
    return chosen | dict.fromkeys(unset)


def money(nano: int, currency: str) -> str:
    return f"{format_amount(nano)} {currency}"


def moment_text(moment: datetime | None) -> str | None:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ") if moment else None
