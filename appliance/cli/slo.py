"""`tokenbooth slo`."""

import math
from typing import get_args

import click

from appliance.cli import slo_text
from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation
from appliance.cli.default_group import DefaultGroup
from appliance.cli.durations import DURATION
from appliance.client import slo as slos
from appliance.client.connection import Connection
from appliance.observe.slo.views import ObjectiveTerms
from appliance.tenants.tenants import Tier

_TIER = click.Choice(get_args(Tier))
_STEP_MINUTES = (1, 5, 15, 60, 360, 1440)
_MOST_ROWS = 60


def _share(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not math.isfinite(percent):
        raise ValueError(f"{text!r} is not a percentage. Write 99.5.")
    return round(percent / 100, 9)


_PERCENT = click.types.FuncParamType(_share)
_PERCENT.name = "percent"


@click.group(cls=DefaultGroup)
def slo() -> None:
    """Show and set service objectives, and the budget left. Alone, it is `slo show`.

    \b
    Example:
      tokenbooth slo
    """


@slo.command()
@with_connection
def show(invocation: Invocation, connection: Connection) -> None:
    """Show attainment, budget left and burn for each pool and tier, and the last minutes.

    \b
    Example:
      tokenbooth slo show --json
    """
    report = slos.report(connection)
    invocation.show(report, lambda: slo_text.report_text(report))


@slo.command()
@click.argument("pool", required=False)
@click.option("--tier", type=_TIER, help="Only this tier; otherwise they are added up.")
@click.option("--last", type=DURATION, default="30m", show_default=True, help="How far back.")
@click.option("--step", type=DURATION, help="The length of a row, in whole minutes.")
@with_connection
def history(
    invocation: Invocation,
    connection: Connection,
    pool: str | None,
    tier: str | None,
    last: float,
    step: float | None,
) -> None:
    """Show latency, availability and token rates over time, for each pool or for one.

    \b
    Example:
      tokenbooth slo history sim-chat --last 2d --step 1h
    """
    if last < 60 or (step is not None and (step < 60 or step % 60)):
        raise click.UsageError("History is kept by the minute. Give whole minutes, such as 5m.")
    minutes = math.ceil(last / 60)
    fitting = next((each for each in _STEP_MINUTES if minutes <= each * _MOST_ROWS), 1440)
    step_minutes = fitting if step is None else round(step / 60)
    found = slos.history(connection, pool, tier=tier, minutes=minutes, step_minutes=step_minutes)
    invocation.show(found, lambda: slo_text.history_text(found))


@slo.command()
@with_connection
def objectives(invocation: Invocation, connection: Connection) -> None:
    """List the default objectives, and those set for pools and tiers.

    \b
    Example:
      tokenbooth slo objectives
    """
    listed = slos.list_objectives(connection)
    invocation.show(listed, lambda: slo_text.objectives_text(listed))


@slo.command("set")
@click.option("--pool", help="Only for this pool.")
@click.option("--tier", type=_TIER, help="Only for this tier.")
@click.option("--first-token", type=DURATION, help="The longest wait for a first token.")
@click.option(
    "--prefill", type=DURATION, help="Added for each 1,000 uncached prompt tokens beyond 2,000."
)
@click.option("--per-token", type=DURATION, help="The longest mean time between tokens.")
@click.option("--latency", type=_PERCENT, help="How many requests must meet those two times.")
@click.option("--availability", type=_PERCENT, help="How many requests must be served.")
@click.option("--reset", is_flag=True, help="First forget what was set for this pool and tier.")
@with_connection
def set_objectives(
    invocation: Invocation,
    connection: Connection,
    pool: str | None,
    tier: str | None,
    first_token: float | None,
    prefill: float | None,
    per_token: float | None,
    latency: float | None,
    availability: float | None,
    reset: bool,
) -> None:
    """Set objectives for the box, a tier, a pool, or one tier of a pool.

    A new time judges requests from now on. A new percentage applies to the whole period.

    \b
    Example:
      tokenbooth slo set --pool sim-chat --tier reserved --first-token 500ms --availability 99.9
    """
    terms = ObjectiveTerms(
        pool=pool,
        tier=tier,
        first_token_seconds=first_token,
        prefill_seconds_per_1k=prefill,
        per_token_seconds=per_token,
        latency_target=latency,
        availability_target=availability,
        reset=reset,
    )
    listed = slos.set_objectives(connection, terms)
    invocation.show(listed, lambda: slo_text.objectives_text(listed))
