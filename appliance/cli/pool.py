"""`tokenbooth pool`."""

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from appliance.cli.admin import with_brief_connection, with_connection
from appliance.cli.common import Invocation, cell, fields
from appliance.cli.fleet_text import engine_table, pool_state, pool_table
from appliance.client import fleet
from appliance.client.connection import Connection
from appliance.errors import Invalid
from appliance.fleet.pool_orders import NewPool, PoolChange, Restart
from appliance.fleet.reports import EngineLog, PoolReport
from appliance.registry.profile_changes import profile_text

_REPLICAS = click.IntRange(0, 1024)
_allow_downtime = click.option(
    "--allow-downtime",
    is_flag=True,
    help="With no GPU free for a replacement, take even the last ready engine down.",
)


@click.group()
def pool() -> None:
    """List, size and restart pools of engines.

    \b
    Example:
      tokenbooth pool set sim-chat --min 1 --max 4
    """


@pool.command("list")
@with_brief_connection
def list_pools(invocation: Invocation, connection: Connection) -> None:
    """List the pools, and why any has fewer engines than it wants.

    \b
    Example:
      tokenbooth pool list
    """
    pools = fleet.list_pools(connection)
    invocation.show(pools, lambda: pool_table(pools))


@pool.command()
@click.argument("name")
@with_brief_connection
def show(invocation: Invocation, connection: Connection, name: str) -> None:
    """Show a pool, its serving profile and its engines.

    \b
    Example:
      tokenbooth pool show sim-chat
    """
    report = fleet.show_pool(connection, name)
    invocation.show(report, lambda: f"{_describe(report)}\n\n{engine_table(report.engines)}")


@pool.command("set")
@click.argument("name")
@click.option("--min", "min_replicas", type=_REPLICAS, help="0 lets it sleep when idle.")
@click.option("--max", "max_replicas", type=_REPLICAS, help="The most that it grows to.")
@click.option("--weight", type=float, help="Its share when pools want more GPUs than exist.")
@click.option(
    "--schedule",
    multiple=True,
    metavar="'DAYS HOURS N'",
    help="A minimum for set UTC hours. Repeat for several; they replace the old. 'none' clears.",
)
@click.option(
    "--profile",
    multiple=True,
    metavar="FIELD=VALUE",
    help="Change the serving profile, engine by engine. FIELD= goes back to the manifest's.",
)
@_allow_downtime
@with_connection
def set_pool(
    invocation: Invocation,
    connection: Connection,
    name: str,
    schedule: tuple[str, ...],
    profile: tuple[str, ...],
    **terms: Any,
) -> None:
    """Change a pool's size, weight, scheduled minimums or serving profile.

    \b
    Examples:
      tokenbooth pool set sim-chat --min 0 --max 4 --schedule 'mon-fri 08:00-18:00 2'
      tokenbooth pool set sim-chat --profile max_sequences=32
    """
    entries = () if schedule == ("none",) else schedule or None
    change = PoolChange(schedule=entries, profile=dict(map(profile_assignment, profile)), **terms)
    if change == PoolChange(allow_downtime=change.allow_downtime):
        raise Invalid("Nothing to change. Give --min, --max, --weight, --schedule or --profile.")
    if change.weight is not None and not 0 < change.weight < float("inf"):
        raise Invalid("A pool's weight must be a number above 0.")
    report = fleet.change_pool(connection, name, change)
    invocation.show(report, lambda: _describe(report))


@pool.command()
@click.argument("name")
@click.argument("replicas", type=_REPLICAS)
@with_connection
def scale(invocation: Invocation, connection: Connection, name: str, replicas: int) -> None:
    """Hold a pool at a number of replicas, by setting its minimum and its maximum.

    Engines that are no longer needed finish their streams first.

    \b
    Example:
      tokenbooth pool scale sim-chat 3
    """
    report = fleet.change_pool(
        connection, name, PoolChange(min_replicas=replicas, max_replicas=replicas)
    )
    invocation.show(
        report,
        lambda: cell(
            f"{report.name} is held at {replicas} ({report.ready} ready now). To let it scale by "
            f"itself again: tokenbooth pool set {report.name} --min N --max M"
        ),
    )


@pool.command()
@click.argument("name")
@_allow_downtime
@click.option("--new-golden", is_flag=True, help="Record the golden prompt's answer anew.")
@with_connection
def restart(
    invocation: Invocation,
    connection: Connection,
    name: str,
    allow_downtime: bool,
    new_golden: bool,
) -> None:
    """Replace a pool's engines one by one, and let a failed pool try again.

    \b
    Example:
      tokenbooth pool restart sim-chat
    """
    order = Restart(allow_downtime=allow_downtime, new_golden=new_golden)
    report = fleet.restart_pool(connection, name, order)
    invocation.show(
        report,
        lambda: cell(f"Restarting {name}. Follow it with: tokenbooth pool show {name}"),
    )


@pool.command()
@click.argument("name")
@click.option("--engine", type=click.IntRange(1, 2**62), help="One engine, even if it has ended.")
@click.option("-n", "--lines", type=click.IntRange(1, 10_000), default=40, help="Of each (40).")
@with_brief_connection
def logs(
    invocation: Invocation, connection: Connection, name: str, engine: int | None, lines: int
) -> None:
    """Print the logs of a pool's live engines, and of the last that ended.

    Once an engine serves, the text of its messages is withheld, since it can quote a request.

    \b
    Example:
      tokenbooth pool logs sim-chat --lines 100
    """
    found = fleet.pool_logs(connection, name, engine, lines)
    invocation.show(found, lambda: _logs(found))


@pool.command()
@click.argument("model")
@click.option("--tenant", required=True, help="The one tenant that it serves.")
@click.option("--min", "min_replicas", type=_REPLICAS, default=1, help="1 unless given.")
@click.option("--max", "max_replicas", type=_REPLICAS, help="The minimum unless given.")
@with_connection
def add(invocation: Invocation, connection: Connection, **terms: Any) -> None:
    """Give a tenant a dedicated pool of a model that the box serves.

    \b
    Example:
      tokenbooth pool add sim-chat --tenant acme --min 1 --max 2
    """
    report = fleet.add_pool(connection, NewPool(**terms))
    invocation.show(report, lambda: _describe(report))


@pool.command()
@click.argument("name")
@with_connection
def remove(invocation: Invocation, connection: Connection, name: str) -> None:
    """Remove a dedicated pool. Its engines finish their streams first.

    \b
    Example:
      tokenbooth pool remove sim-chat:acme
    """
    fleet.remove_pool(connection, name)
    invocation.show({"name": name, "removed": True}, lambda: cell(f"Removed {name}."))


def profile_assignment(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise Invalid(f"'{text}' is not FIELD=VALUE. Write it like max_sequences=32.")
    name = name.strip().replace("-", "_")
    try:
        return name, msgspec.json.decode(value or "null")
    except (msgspec.DecodeError, UnicodeError):
        return name, value


def _describe(report: PoolReport) -> str:
    cold_start = report.cold_start_seconds
    pairs = [
        ("pool", report.name),
        ("model", f"{report.model}, version {report.version}"),
        ("runs on", report.gpu_class or ("the CPU" if report.device == "cpu" else "any GPU")),
        ("for", f"{report.tenant} alone" if report.tenant else "all tenants"),
        ("state", pool_state(report)),
        *([("trouble", report.trouble)] if report.trouble else []),
        ("replicas", f"{report.ready} ready; from {report.min_replicas} to {report.max_replicas}"),
        *(("scheduled", entry) for entry in report.schedule),
        ("weight", f"{report.weight:g}"),
        ("reserved", f"{report.reserved_slots} slots"),
        ("cold start", "not measured yet" if cold_start is None else f"{cold_start:.1f} s"),
        ("profile", profile_text(report.profile)),
    ]
    return fields(pairs)


def _logs(found: Sequence[EngineLog]) -> str:
    blocks = [
        "\n".join(map(cell, [f"== engine {log.engine} ({log.state}): {log.path}", *log.lines]))
        for log in found
    ]
    return "\n\n".join(blocks) or "This pool has had no engine yet."
