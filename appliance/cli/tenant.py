"""`tokenbooth tenant`."""

import math
from typing import Any, get_args

import click

from appliance.billing.money import format_amount
from appliance.cli.admin import (
    AMOUNT,
    LIMITS,
    changes,
    given,
    limit_options,
    moment_text,
    money,
    options,
    unset_option,
    with_connection,
)
from appliance.cli.common import Invocation, fields, table
from appliance.cli.tenant_import import import_tenants
from appliance.client import tenants
from appliance.client.connection import Connection
from appliance.tenants.overview import TenantOverview
from appliance.tenants.reservations import Reservation
from appliance.tenants.standing import Resume, Stop
from appliance.tenants.tenants import CacheSplit, NewTenant, TermsChange, Tier


def _finite(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("Give a number, like 1 or 2.5.")
    return value


_SWITCHES = {
    "always-usage": "End every stream with its usage, asked for or not.",
    "share-cache": "Let all its keys use one prefix cache. Each can then tell what another sent.",
    "padded": "Stream in frames of one size on a fixed cadence.",
    "early-429": "Answer 429 at once where a request would queue or get a 503.",
    "lenient": "Drop unknown request fields, and name them in X-Ignored-Fields.",
    "embed-token-ids": "Take token ids on /v1/embeddings.",
    "remember-responses": "Keep Responses in memory for previous_response_id. At first, on.",
}

_terms_options = options(
    click.option("--tier", type=click.Choice(get_args(Tier)), help="At first, shared."),
    click.option(
        "--weight", type=float, callback=_finite, help="Its share of a busy pool. At first, 1."
    ),
    limit_options,
    click.option("--budget", "budget_nano", type=AMOUNT, help="The most to spend in a UTC month."),
    click.option(
        "--credit-line", "credit_line_nano", type=AMOUNT, help="How far the balance may go below 0."
    ),
    *(
        click.option(f"--{name}/--no-{name}", default=None, help=meaning)
        for name, meaning in _SWITCHES.items()
    ),
    click.option(
        "--split-cache",
        type=click.Choice(get_args(CacheSplit)),
        help="Keep a prefix cache for each end user, or for each request. At first, none.",
    ),
    click.option("--contact", help="Whom to write to."),
    click.option("--external-id", help="Its id in your own systems."),
)

_cut_streams = click.option(
    "--cut-streams", is_flag=True, help="End its running requests now; else they finish."
)


@click.group()
def tenant() -> None:
    """Add, change, suspend and close tenants.

    \b
    Example:
      tokenbooth tenant add acme --rpm 600 --budget 200
    """


tenant.add_command(import_tenants)


@tenant.command()
@click.argument("name")
@_terms_options
@with_connection
def add(invocation: Invocation, connection: Connection, name: str, **terms: Any) -> None:
    """Add a tenant, with no key and no credit. A limit left out is its tier's.

    \b
    Example:
      tokenbooth tenant add acme --rpm 600 --budget 200
    """
    added = tenants.add_tenant(connection, NewTenant(name=name, **given(terms)))
    invocation.show(added, lambda: _describe(added))


@tenant.command("set")
@click.argument("name")
@_terms_options
@unset_option(
    [*LIMITS, "budget_nano", "contact", "external_id"], "Remove it; a limit becomes the tier's."
)
@with_connection
def change(
    invocation: Invocation, connection: Connection, name: str, unset: list[str], **terms: Any
) -> None:
    """Change a tenant's terms. Leaving the reserved tier ends its reservations.

    \b
    Example:
      tokenbooth tenant set acme --streams 32 --unset budget
    """
    changed = tenants.change_tenant(connection, name, TermsChange(**changes(terms, unset)))
    invocation.show(changed, lambda: _describe(changed))


@tenant.command()
@click.argument("name")
@with_connection
def show(invocation: Invocation, connection: Connection, name: str) -> None:
    """Show a tenant's money, terms and limits.

    \b
    Example:
      tokenbooth tenant show acme
    """
    found = tenants.show_tenant(connection, name)
    invocation.show(found, lambda: _describe(found))


@tenant.command("list")
@with_connection
def list_all(invocation: Invocation, connection: Connection) -> None:
    """List all tenants with their balances.

    \b
    Example:
      tokenbooth tenant list
    """
    found = tenants.list_tenants(connection)
    headings = ["NAME", "STATE", "TIER", ">BALANCE", ">HELD", ">ARREARS"]
    rows = [
        (
            t.name,
            t.state,
            t.tier,
            *map(format_amount, (t.balance_nano, t.held_nano, t.arrears_nano)),
        )
        for t in found
    ]
    none = "There are no tenants. Add one with `tokenbooth tenant add NAME`."
    invocation.show(found, lambda: table(headings, rows) if rows else none)


@tenant.command()
@click.argument("name")
@_cut_streams
@with_connection
def suspend(invocation: Invocation, connection: Connection, name: str, cut_streams: bool) -> None:
    """Refuse a tenant's new requests. Its balance, keys and reservations are kept.

    \b
    Example:
      tokenbooth tenant suspend acme --cut-streams
    """
    stopped = tenants.suspend_tenant(connection, name, Stop(cut_streams=cut_streams))
    lines = [
        f"Suspended {stopped.name}: new requests are refused until `tokenbooth tenant resume`.",
        _streams_fate(stopped, cut_streams),
        f"{_account(stopped)} Its keys and reservations are kept too.",
    ]
    invocation.show(stopped, lambda: "\n".join(lines))


@tenant.command()
@click.argument("name")
@click.option("--reopen", is_flag=True, help="Even if it is closed. Its old keys stay revoked.")
@with_connection
def resume(invocation: Invocation, connection: Connection, name: str, reopen: bool) -> None:
    """Serve a suspended tenant again.

    \b
    Example:
      tokenbooth tenant resume acme
    """
    active = tenants.resume_tenant(connection, name, Resume(reopen=reopen))
    invocation.show(active, lambda: f"{active.name} is active. {_account(active)}")


@tenant.command()
@click.argument("name")
@_cut_streams
@with_connection
def close(invocation: Invocation, connection: Connection, name: str, cut_streams: bool) -> None:
    """Revoke all of a tenant's keys and end its reservations, pins, adapters and fees.

    Its books are kept.

    \b
    Example:
      tokenbooth tenant close acme
    """
    closed = tenants.close_tenant(connection, name, Stop(cut_streams=cut_streams))
    lines = [
        f"Closed {closed.name}: its keys are revoked, and it has no reservations, pins, "
        "adapters or fees.",
        _streams_fate(closed, cut_streams),
        _account(closed),
    ]
    if closed.balance_nano:
        lines.append("Record a last payment, either way, with `tokenbooth credit adjust --paid`.")
    if closed.arrears_nano:
        lines.append("Forgive its arrears with `tokenbooth credit write-off`.")
    lines += [f"Pool {pool} is still dedicated to it." for pool in closed.dedicated_pools]
    invocation.show(closed, lambda: "\n".join(lines))


@tenant.command()
@click.argument("name")
@click.argument("pool")
@click.option("--slots", type=int, required=True, metavar="N", help="In all; 0 ends it.")
@with_connection
def reserve(
    invocation: Invocation, connection: Connection, name: str, pool: str, slots: int
) -> None:
    """Guarantee a reserved tenant slots in a pool. Others use them while it does not.

    \b
    Example:
      tokenbooth tenant reserve acme sim-chat --slots 16
    """
    holder = tenants.reserve(connection, name, Reservation(pool=pool, slots=slots))
    invocation.show(holder, lambda: f"{holder.name} has {slots or 'no'} slots reserved in {pool}.")


def _streams_fate(stopped: TenantOverview, cut: bool) -> str:
    if not stopped.open_requests:
        return "It had no running requests."
    if cut:
        return f"Its running requests ({stopped.open_requests}) are cut, and billed up to the cut."
    return (
        f"Its running requests ({stopped.open_requests}) finish and are billed. "
        "To end them now, repeat this with --cut-streams."
    )


def _account(owner: TenantOverview) -> str:
    owed = f", as do arrears of {money(owner.arrears_nano, owner.currency)}"
    balance = money(owner.balance_nano, owner.currency)
    return f"Its balance of {balance} stays on the books{owed if owner.arrears_nano else ''}."


def _describe(shown: TenantOverview) -> str:
    def amount(nano: int | None) -> str:
        return "none" if nano is None else money(nano, shown.currency)

    reserved = [f"{slots} slots in {pool}" for pool, slots in shown.reservations.items()]
    optional = {
        "Reserved": ", ".join(reserved),
        "Dedicated pools": ", ".join(shown.dedicated_pools),
        **{
            name.replace("-", " ").capitalize(): "yes"
            for name in _SWITCHES
            if getattr(shown, name.replace("-", "_"))
        },
        "Split cache": None if shown.split_cache == "none" else f"by {shown.split_cache}",
        "Contact": shown.contact,
        "External id": shown.external_id,
    }
    return fields(
        [
            ("Tenant", f"{shown.name} ({shown.state})"),
            ("Tier", f"{shown.tier}, weight {shown.weight:g}"),
            ("Balance", amount(shown.balance_nano)),
            ("Credit line", amount(shown.credit_line_nano or None)),
            ("Held", f"{amount(shown.held_nano)}, running requests: {shown.open_requests}"),
            ("Arrears", amount(shown.arrears_nano)),
            ("Available", amount(shown.available_nano)),
            ("Monthly budget", amount(shown.budget_nano)),
            (f"Spent in {shown.month}", amount(shown.month_spent_nano)),
            *((f"Limit {name.replace('_', '-')}", _limit(shown, name)) for name in LIMITS),
            *((label, value) for label, value in optional.items() if value),
            ("Added", moment_text(shown.created_at)),
        ]
    )


def _limit(shown: TenantOverview, name: str) -> str:
    cap = getattr(shown.limits_in_force, name)
    if cap is None:
        return "as tpm" if name == "burst" else "none"
    return f"{cap:,}" if getattr(shown, name) else f"{cap:,} (the tier's)"
