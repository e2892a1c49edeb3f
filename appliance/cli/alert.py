"""`tokenbooth alert`."""

import math
import sys
from typing import get_args

import click

from appliance.cli.admin import moment_text, with_connection
from appliance.cli.common import Invocation, cell, table
from appliance.cli.default_group import DefaultGroup
from appliance.cli.durations import DURATION
from appliance.client import alerts
from appliance.client.connection import Connection
from appliance.errors import Unavailable
from appliance.observe.alerts.views import Alert, Route, RouteTerms, Shape, Silence, SilenceTerms


@click.group(cls=DefaultGroup)
def alert() -> None:
    """List, silence, route and test alerts. Alone, it is `alert list`.

    \b
    Example:
      tokenbooth alert
    """


@alert.command("list")
@click.option("--all", "resolved", is_flag=True, help="Also those that have resolved.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=100, help="How many (100).")
@with_connection
def list_alerts(invocation: Invocation, connection: Connection, resolved: bool, limit: int) -> None:
    """List the alerts that are firing, pages first.

    \b
    Example:
      tokenbooth alert list --all
    """
    found = alerts.list_alerts(connection, resolved=resolved, limit=limit)
    invocation.show(found, lambda: _alerts_text(found) if found else "No alert is firing.")


@alert.command()
@click.argument("which", metavar="ALERT")
@click.option("--for", "seconds", type=DURATION, default="1h", show_default=True, help="How long.")
@click.option("--subject", help="With a name: only this subject, as `alert list` shows it.")
@click.option("--reason", help="For the audit log.")
@with_connection
def silence(
    invocation: Invocation,
    connection: Connection,
    which: str,
    seconds: float,
    subject: str | None,
    reason: str | None,
) -> None:
    """Keep an alert from the routes for a while. ALERT is an id, a name, or `all`.

    \b
    Example:
      tokenbooth alert silence 12 --for 4h --reason "new fan ordered"
    """
    terms = SilenceTerms(alert=which, seconds=math.ceil(seconds), subject=subject, reason=reason)
    made = alerts.silence(connection, terms)
    invocation.show(made, lambda: _silences_text([made]))


@alert.command()
@with_connection
def silences(invocation: Invocation, connection: Connection) -> None:
    """List the silences that are in force.

    \b
    Example:
      tokenbooth alert silences
    """
    found = alerts.list_silences(connection)
    invocation.show(found, lambda: _silences_text(found) if found else "Nothing is silenced.")


@alert.command()
@click.argument("silence_id", metavar="SILENCE", type=click.IntRange(min=0))
@with_connection
def unsilence(invocation: Invocation, connection: Connection, silence_id: int) -> None:
    """End a silence now. What is still firing is then sent.

    \b
    Example:
      tokenbooth alert unsilence 3
    """
    ended = alerts.unsilence(connection, silence_id)
    invocation.show(ended, lambda: f"Ended silence {ended.id}.")


@alert.command("test")
@click.argument("name", metavar="[ROUTE]", required=False)
@with_connection
def try_routes(invocation: Invocation, connection: Connection, name: str | None) -> None:
    """Fire and resolve a test alert on every route, or on one. Exits 0 when all take it.

    \b
    Example:
      tokenbooth alert test on-call
    """
    trials = alerts.try_routes(connection, name)
    if failed := [f"{trial.route}: {trial.trouble}" for trial in trials if not trial.delivered]:
        raise Unavailable(
            f"{len(failed)} of {len(trials)} routes did not take the test ({'; '.join(failed)}). "
            "Check the URL."
        )
    invocation.show(trials, lambda: "\n".join(f"Delivered to {cell(t.route)}." for t in trials))


@alert.group()
def route() -> None:
    """Choose the webhooks that are told of alerts.

    \b
    Example:
      tokenbooth alert route list
    """


@route.command("set")
@click.argument("name")
@click.option("--url", help="Where to post; '-' reads it from standard input.")
@click.option(
    "--shape",
    type=click.Choice(get_args(Shape)),
    help="What the receiver takes (plain). A heartbeat is a post a minute while the box serves.",
)
@click.option("--pages-only/--tickets-too", default=None, help="Which alerts it gets (all).")
@with_connection
def set_route(
    invocation: Invocation,
    connection: Connection,
    name: str,
    url: str | None,
    shape: Shape | None,
    pages_only: bool | None,
) -> None:
    """Add a route, or change one. Its signing secret is shown only when it is made.

    \b
    Example:
      tokenbooth alert route set on-call --url https://example.com/hook --shape slack
    """
    url = sys.stdin.readline().strip() if url == "-" else url
    done = alerts.set_route(
        connection, name, RouteTerms(url=url, shape=shape, pages_only=pages_only)
    )
    secret = f"\nIts signing secret, which is not shown again: {done.secret}" if done.secret else ""
    invocation.show(done, lambda: _routes_text([done]) + secret)


@route.command("list")
@with_connection
def list_routes(invocation: Invocation, connection: Connection) -> None:
    """List the routes. `webhook deliveries NAME` shows what one was sent.

    \b
    Example:
      tokenbooth alert route list
    """
    found = alerts.list_routes(connection)
    invocation.show(found, lambda: _routes_text(found) if found else "Alerts go nowhere yet.")


@route.command("remove")
@click.argument("name")
@with_connection
def remove_route(invocation: Invocation, connection: Connection, name: str) -> None:
    """Stop telling a webhook of alerts.

    \b
    Example:
      tokenbooth alert route remove on-call
    """
    removed = alerts.remove_route(connection, name)
    invocation.show(removed, lambda: f"Removed the route {cell(removed.name)}.")


def _alerts_text(found: list[Alert]) -> str:
    rows = [(a.id, a.urgency, a.name, a.subject, moment_text(a.fired_at), _state(a)) for a in found]
    heading, *lines = table([">ID", "URGENCY", "ALERT", "SUBJECT", "FIRED", "STATE"], rows).split(
        "\n"
    )
    told = [f"{line}\n    {cell(a.summary)}" for line, a in zip(lines, found, strict=True)]
    return "\n".join([heading, *told, "", "`tokenbooth explain ID` shows the evidence."])


def _state(of: Alert) -> str:
    if of.resolved_at:
        return f"resolved {moment_text(of.resolved_at)}"
    return f"silenced until {moment_text(of.silenced_until)}" if of.silenced_until else "firing"


def _silences_text(found: list[Silence]) -> str:
    rows = [
        (s.id, s.name or "all", s.subject or "all", moment_text(s.ends_at), s.operator, s.reason)
        for s in found
    ]
    return table([">SILENCE", "ALERT", "SUBJECT", "UNTIL", "BY", "REASON"], rows)


def _routes_text(found: list[Route]) -> str:
    def told_of(each: Route) -> str | None:
        if each.shape == "heartbeat":
            return None
        return "pages" if each.pages_only else "pages and tickets"

    rows = [(each.name, each.origin, each.shape, told_of(each)) for each in found]
    return table(["NAME", "RECEIVER", "SHAPE", "TOLD OF"], rows)
