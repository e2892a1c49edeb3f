"""`tokenbooth maintenance`."""

import contextlib
import time

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, cell
from appliance.cli.default_group import DefaultGroup
from appliance.cli.progress import ProgressLine
from appliance.client import maintenance as calls
from appliance.client.connection import Connection, ControllerAway
from appliance.errors import Conflict, Unavailable
from appliance.fleet.maintenance import Maintenance, State

_POLL_SECONDS = 0.5

_no_wait = click.option("--no-wait", is_flag=True, help="Give the order, and return.")
_timeout = click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=3900,
    show_default=True,
    metavar="SECONDS",
    help="When to stop waiting. The order stands.",
)


@click.group(cls=DefaultGroup)
def maintenance() -> None:
    """Drain the box for work on the server, or resume."""


@maintenance.command()
@with_connection
def show(invocation: Invocation, connection: Connection) -> None:
    """Show whether the box is in maintenance, and what it is waiting for.

    \b
    Example:
      tokenbooth maintenance show
    """
    seen = calls.show(connection)
    invocation.show(seen, lambda: _text(seen))


@maintenance.command()
@click.option("--reason", help="For the audit log and the events.")
@_no_wait
@_timeout
@with_connection
def on(
    invocation: Invocation, connection: Connection, reason: str | None, no_wait: bool, timeout: int
) -> None:
    """Refuse new requests with 503, let running ones finish, stop the engines and free the driver.

    It lasts through restarts and reboots, until `maintenance off`.

    \b
    Example:
      tokenbooth maintenance on --reason "driver update"
    """
    seen = calls.begin(connection, reason)
    if not no_wait:
        seen = _follow(connection, seen, "draining", "on", timeout)
    invocation.show(seen, lambda: _text(seen))


@maintenance.command()
@click.option("--at-once", is_flag=True, help="Take requests before the engines are ready.")
@_no_wait
@_timeout
@with_connection
def off(
    invocation: Invocation, connection: Connection, at_once: bool, no_wait: bool, timeout: int
) -> None:
    """Start the engines, and take requests again once each pool has a ready one.

    \b
    Example:
      tokenbooth maintenance off
    """
    seen = calls.end(connection, at_once=at_once)
    if not no_wait:
        seen = _follow(connection, seen, "resuming", "off", timeout)
    invocation.show(seen, lambda: _text(seen))
    if seen.unserved and not (no_wait or at_once):
        raise Unavailable("Not every pool serves. See `tokenbooth doctor` and `tokenbooth status`.")


def _follow(
    connection: Connection, seen: Maintenance, passing: State, goal: State, seconds: int
) -> Maintenance:
    progress, deadline = ProgressLine(), time.monotonic() + seconds
    with progress:
        while seen.state == passing:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"It is not done after {seconds} s, and goes on. {_awaited(seen)}"
                )
            progress(_awaited(seen))
            time.sleep(_POLL_SECONDS)
            # The next controller carries on.
            with contextlib.suppress(ControllerAway):
                seen = calls.show(connection)
    if seen.state != goal:
        raise Conflict("Another order came meanwhile. See `tokenbooth audit`.")
    return seen


def _awaited(seen: Maintenance) -> str:
    if seen.state == "resuming":
        return f"Starting engines for {cell(', '.join(seen.unserved) or 'the pools')}."
    if seen.open_requests:
        return f"Requests still running: {seen.open_requests:,}. See `tokenbooth request list`."
    return f"Engines still stopping: {seen.engines}." if seen.engines else "Freeing the driver."


def _text(seen: Maintenance) -> str:
    if seen.state == "off":
        lacking = (
            cell(f"Pool {name} has no ready engine{f': {why}' if why else ''}.")
            for name, why in seen.unserved.items()
        )
        return "\n".join(["The box is not in maintenance, and takes requests.", *lacking])
    head = f"In maintenance since {seen.since:%Y-%m-%d %H:%M} UTC. Requests get 503."
    if seen.state != "on":
        return f"{head}\n{_awaited(seen)}"
    return (
        f"{head}\nNo engine runs and the driver is free: you can update it, or reboot. "
        "Stop dcgm-exporter first, if it runs.\n"
        "Afterwards run `tokenbooth doctor`, then `tokenbooth maintenance off`."
    )
