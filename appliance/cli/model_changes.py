"""`tokenbooth model disable`, `enable`, `limit`, `alias`, `deprecate` and `retire`."""

from datetime import datetime
from typing import get_args

import click

from appliance.cli.admin import TIME, moment_text, with_connection
from appliance.cli.common import Invocation
from appliance.cli.model_show import audience_text
from appliance.client import models
from appliance.client.connection import Connection
from appliance.registry import orders
from appliance.registry.offers import Alias, Audience
from appliance.tenants.tenants import Tier


@click.command()
@click.argument("model")
@with_connection
def disable(invocation: Invocation, connection: Connection, model: str) -> None:
    """Refuse new requests for a model. Running ones finish, and its engines stay.

    \b
    Example:
      tokenbooth model disable sim-chat
    """
    view = models.admit(connection, orders.Admission(model=model, disabled=True))
    invocation.show(
        view, lambda: f"{view.name} is disabled, until `tokenbooth model enable {view.name}`."
    )


@click.command()
@click.argument("model")
@with_connection
def enable(invocation: Invocation, connection: Connection, model: str) -> None:
    """Admit requests for a disabled model again.

    \b
    Example:
      tokenbooth model enable sim-chat
    """
    view = models.admit(connection, orders.Admission(model=model, disabled=False))
    invocation.show(view, lambda: f"{view.name} is enabled, for {audience_text(view)}.")


@click.command()
@click.argument("model")
@click.option(
    "--tier", "tiers", type=click.Choice(get_args(Tier)), multiple=True, help="Repeatable."
)
@click.option("--tenant", "tenants", metavar="NAME", multiple=True, help="Repeatable.")
@click.option("--everyone", is_flag=True, help="Remove the limit.")
@with_connection
def limit(
    invocation: Invocation,
    connection: Connection,
    model: str,
    tiers: tuple[Tier, ...],
    tenants: tuple[str, ...],
    everyone: bool,
) -> None:
    """Keep a model for some tiers and tenants, in place of any earlier limit.

    To others it does not exist. For one key, see `tokenbooth key set --model`.

    \b
    Example:
      tokenbooth model limit sim-chat --tier reserved --tenant acme
    """
    if everyone == bool(tiers or tenants):
        raise click.UsageError("Give --tier or --tenant, or else --everyone.")
    view = models.limit(
        connection, orders.Limit(model=model, to=Audience(tiers=tiers, tenants=tenants))
    )
    invocation.show(view, lambda: f"{view.name} is for {audience_text(view)}.")


@click.command()
@click.argument("name", metavar="ALIAS")
@click.argument("model", required=False)
@click.option("--remove", is_flag=True, help="Remove the alias.")
@with_connection
def alias(
    invocation: Invocation, connection: Connection, name: str, model: str | None, remove: bool
) -> None:
    """Give a model another name, or point an alias at another model.

    \b
    Examples:
      tokenbooth model alias fast sim-chat
      tokenbooth model alias fast --remove
    """
    if remove == (model is not None):
        raise click.UsageError("Give the model that the alias is for, or else --remove.")
    if model is None:
        view = models.unalias(connection, orders.AliasRemoval(name))
    else:
        view = models.alias(connection, Alias(alias=name, model=model))
    invocation.show(view, lambda: f"'{name}' is {'no longer' if remove else 'now'} {view.name}.")


@click.command()
@click.argument("model", metavar="NAME[@VERSION]")
@click.option("--sunset", type=TIME, help="When it is retired: a UTC time, or a span such as 30d.")
@click.option("--cancel", is_flag=True, help="Take the deprecation back.")
@with_connection
def deprecate(
    invocation: Invocation,
    connection: Connection,
    model: str,
    sunset: datetime | None,
    cancel: bool,
) -> None:
    """Set the date on which a version is retired, and tell tenants in each answer.

    \b
    Example:
      tokenbooth model deprecate sim-chat@simulated --sunset 30d
    """
    if cancel == (sunset is not None):
        raise click.UsageError("Give --sunset, or else --cancel.")
    view = models.deprecate(connection, orders.Deprecation(model=model, sunset_at=sunset))
    until = f" It will be retired at {moment_text(view.sunset_at)}." if sunset else ""
    invocation.show(view, lambda: f"{view.name}@{view.version} is {view.state}.{until}")


@click.command()
@click.argument("model", metavar="NAME[@VERSION]")
@click.option("--force", is_flag=True, help="Even if tenants depend on it.")
@with_connection
def retire(invocation: Invocation, connection: Connection, model: str, force: bool) -> None:
    """End a version now. Its running requests finish, and then its engines stop.

    \b
    Example:
      tokenbooth model retire sim-chat@v2
    """
    view = models.retire(connection, orders.Retirement(model=model, force=force))
    files = "" if view.manifest.engine == "simulator" else " `tokenbooth model gc` frees its files."
    invocation.show(view, lambda: f"{view.name}@{view.version} is retired.{files}")
