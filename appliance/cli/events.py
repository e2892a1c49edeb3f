"""`tokenbooth events`."""

import time
from typing import Any

import click
import msgspec

from appliance.cli.admin import with_brief_connection
from appliance.cli.common import Invocation
from appliance.cli.fleet_text import event_line
from appliance.client import fleet
from appliance.client.connection import Connection
from appliance.fleet.reports import EventFilter

_FOLLOW_SECONDS = 1.0
_MOST = 10_000


@click.command()
@click.option("-n", "--limit", type=click.IntRange(1, _MOST), default=30, help="How many (30).")
@click.option(
    "--severity",
    type=click.Choice(["info", "warning", "alert"]),
    default="info",
    help="Only this and worse.",
)
@click.option("--kind", help="A kind or its first word: engine_failed, pool, gpu.")
@click.option("--subject", help="Text in the subject: a pool's name, 'gpu 3'.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing; with --json, one a line.")
@with_brief_connection
def events(invocation: Invocation, connection: Connection, follow: bool, **filters: Any) -> None:
    """Show recent decisions, faults and alerts, oldest first.

    \b
    Example:
      tokenbooth events --severity warning --subject sim-chat
    """
    wanted = EventFilter(**filters)
    found = fleet.events(connection, wanted)
    if not follow:
        invocation.show(found, lambda: "\n".join(map(event_line, found)) or "No such events.")
        return
    wanted = msgspec.structs.replace(wanted, after_id=0, limit=_MOST)
    while True:
        for event in found:
            click.echo(msgspec.json.encode(event) if invocation.as_json else event_line(event))
            wanted = msgspec.structs.replace(wanted, after_id=event.id)
        time.sleep(_FOLLOW_SECONDS)
        found = fleet.events(connection, wanted)
