"""`tokenbooth cost`."""

from datetime import datetime

import click

from appliance.analytics.costs import GpuCost, NewCost
from appliance.cli.admin import AMOUNT, TIME, moment_text, money, with_connection
from appliance.cli.common import Invocation, cell, table
from appliance.client import usage
from appliance.client.connection import Connection


@click.group()
def cost() -> None:
    """Set and list the cost of a GPU-hour, which margins are reckoned with.

    \b
    Example:
      tokenbooth cost set 2.10
    """


@cost.command("set")
@click.argument("amount", type=AMOUNT)
@click.option("--gpu", metavar="NAME", help="Only for this model of GPU, as `gpu list` names it.")
@click.option("--from", "start", type=TIME, help="From this time on, which can be in the past.")
@with_connection
def set_cost(
    invocation: Invocation,
    connection: Connection,
    amount: int,
    gpu: str | None,
    start: datetime | None,
) -> None:
    """Say what one GPU costs for an hour. No tenant's bill depends on it.

    Without --from, the first cost holds for all time and a later one from now on. To correct a
    cost, set it again with the same --from.

    \b
    Example:
      tokenbooth cost set 1.85 --from 2031-01-01
    """
    made = usage.set_cost(connection, NewCost(hour_nano=amount, gpu_class=gpu, effective_at=start))
    hourly = money(made.hour_nano, made.currency)
    invocation.show(
        made, lambda: f"An hour of {cell(gpu or 'a GPU')} costs {hourly} from {_start(made)}."
    )


@cost.command("list")
@with_connection
def list_costs(invocation: Invocation, connection: Connection) -> None:
    """List the costs, past and coming.

    \b
    Example:
      tokenbooth cost list
    """
    costs = usage.list_costs(connection)
    rows = [
        (c.gpu_class or "all", _start(c), money(c.hour_nano, c.currency), c.set_by) for c in costs
    ]
    invocation.show(
        costs,
        lambda: (
            table(["GPU", "FROM", ">AN HOUR", "SET BY"], rows)
            if rows
            else "No cost is set, so margins are unknown. Set one with `tokenbooth cost set`."
        ),
    )


def _start(made: GpuCost) -> str | None:
    return moment_text(made.effective_at) if made.effective_at.timestamp() else "the beginning"
