"""`tokenbooth request`."""

from datetime import UTC, datetime

import click

from appliance.billing.money import format_amount
from appliance.billing.running import RunningRequest
from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, cell, table
from appliance.client import requests
from appliance.client.connection import Connection

_HEADINGS = ("REQUEST", "TENANT", "MODEL", "STATE", ">SECONDS", ">PROMPT", ">OUTPUT", ">HELD")


@click.group()
def request() -> None:
    """List or cancel running requests."""


@request.command("list")
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=100, show_default=True, help="How many."
)
@with_connection
def list_(invocation: Invocation, connection: Connection, tenant: str | None, limit: int) -> None:
    """List the requests that run or wait, oldest first.

    \b
    Example:
      tokenbooth request list --tenant acme
    """
    running = requests.list_running(connection, tenant, limit)
    invocation.show(running, lambda: _table(running, limit))


@request.command()
@click.argument("request_id")
@with_connection
def cancel(invocation: Invocation, connection: Connection, request_id: str) -> None:
    """End a running request. Its client gets the error `request_cancelled`.

    \b
    Example:
      tokenbooth request cancel 0193f2a1-7c4e-7b10-9d52-3e8a6f1c0b77
    """
    cancelled = requests.cancel_request(connection, request_id)
    invocation.show(
        cancelled, lambda: cell(f"Cancelled request {cancelled.id} of {cancelled.tenant}.")
    )


def _table(running: list[RunningRequest], limit: int) -> str:
    if not running:
        return "No request is running."
    more = f"\nThese are the oldest {limit}: raise --limit for more." * (len(running) == limit)
    return table(_HEADINGS, map(_row, running)) + more


def _row(each: RunningRequest) -> tuple[object, ...]:
    state = "queued" if each.engine_id is None else f"on engine {each.engine_id}"
    seconds = max(0, (datetime.now(UTC) - each.admitted_at).total_seconds())
    return (
        *(each.id, each.tenant, each.model, "cancelled" if each.cancelled else state),
        *(f"{seconds:.0f}", each.prompt_tokens, each.completion_tokens),
        format_amount(each.hold_nano),
    )
