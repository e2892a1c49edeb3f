"""`tokenbooth key`."""

import sys
from datetime import UTC, datetime
from typing import Any, get_args

import click

from appliance.billing.money import format_amount
from appliance.cli.admin import (
    AMOUNT,
    LIMITS,
    TIME,
    changes,
    given,
    limit_options,
    moment_text,
    options,
    unset_option,
    with_connection,
)
from appliance.cli.common import Invocation, fields, table
from appliance.client import keys
from appliance.client.connection import Connection
from appliance.tenants.keys import IssuedKey, Key, KeyChange, KeyTerms, Replacement, Scope

_terms_options = options(
    click.option("--name", help="What it is for."),
    click.option(
        "--scope",
        "scopes",
        type=click.Choice(get_args(Scope)),
        multiple=True,
        help="Repeat it for both. At first, inference.",
    ),
    click.option(
        "--model",
        "models",
        metavar="NAME",
        multiple=True,
        help="Only this model, alias or adapter exists for it. Repeat it for several.",
    ),
    click.option("--expires", "expires_at", type=TIME, help="A UTC time, or a span such as 30d."),
    limit_options,
    click.option("--spend-limit", "spend_limit_nano", type=AMOUNT, help="The most it may spend."),
    click.option(
        "--monthly/--for-life",
        "spend_limit_monthly",
        default=None,
        help="Whether the spend limit is for each UTC month. At first, for life.",
    ),
)


@click.group()
def key() -> None:
    """Make, change, list and revoke tenants' API keys.

    \b
    Example:
      tokenbooth key add acme --name production
    """


@key.command()
@click.argument("tenant")
@_terms_options
@with_connection
def add(invocation: Invocation, connection: Connection, tenant: str, **terms: Any) -> None:
    """Make a key, and show it this once. The tenant's own limits apply to it as well.

    \b
    Example:
      tokenbooth key add acme --name ci --expires 30d --spend-limit 20 --monthly
    """
    _show_once(invocation, keys.add_key(connection, tenant, KeyTerms(**given(terms))))


@key.command()
@click.argument("key_id", metavar="ID")
@click.option("--keep-cache", is_flag=True, help="Keep the trust group. Not for a stolen key.")
@click.option("--overlap", type=TIME, help="The old key works until this time, or for this span.")
@with_connection
def replace(
    invocation: Invocation,
    connection: Connection,
    key_id: str,
    keep_cache: bool,
    overlap: datetime | None,
) -> None:
    """Make a key on another's terms, and revoke the old one with the keys that it made.

    The new key's spending starts from nothing.

    \b
    Example:
      tokenbooth key replace key-3f9c2a71d05be846 --keep-cache --overlap 24h
    """
    order = Replacement(keep_cache=keep_cache, overlap_until=overlap)
    _show_once(invocation, keys.replace_key(connection, key_id, order))


@key.command("set")
@click.argument("key_id", metavar="ID")
@_terms_options
@unset_option(
    ["name", "models", "expires_at", *LIMITS, "spend_limit_nano"], "Remove it from the key."
)
@with_connection
def change(
    invocation: Invocation, connection: Connection, key_id: str, unset: list[str], **terms: Any
) -> None:
    """Change a key's name, scopes, expiry or limits.

    \b
    Example:
      tokenbooth key set key-3f9c2a71d05be846 --rpm 60 --unset expires
    """
    changed = keys.change_key(connection, key_id, KeyChange(**changes(terms, unset)))
    invocation.show(changed, lambda: fields(_facts(changed)))


@key.command()
@click.argument("key_id", metavar="ID")
@with_connection
def revoke(invocation: Invocation, connection: Connection, key_id: str) -> None:
    """Revoke a key for good. Requests that are running finish.

    With - as the ID, it reads the key itself from standard input.

    \b
    Example:
      tokenbooth key revoke key-3f9c2a71d05be846
    """
    if key_id == "-":
        leaked = sys.stdin.buffer.readline(4096).decode(errors="replace").strip()
        revoked = keys.revoke_leaked_key(connection, leaked)
    else:
        revoked = keys.revoke_key(connection, key_id)
    invocation.show(revoked, lambda: f"Key {revoked.id} of {revoked.tenant} is revoked.")


@key.command("list")
@click.argument("tenant", required=False)
@with_connection
def list_all(invocation: Invocation, connection: Connection, tenant: str | None) -> None:
    """List one tenant's keys, or everyone's.

    \b
    Example:
      tokenbooth key list acme
    """
    found = keys.list_keys(connection, tenant)
    headings = ["ID", "TENANT", "NAME", "STATE", "SCOPES", "EXPIRES", "LIMITS"]
    rows = [
        (
            k.id,
            k.tenant,
            k.name,
            k.state_at(datetime.now(UTC)),
            ",".join(k.scopes),
            moment_text(k.expires_at),
            _limits(k),
        )
        for k in found
    ]
    none = "There are no keys. Make one with `tokenbooth key add TENANT`."
    invocation.show(found, lambda: table(headings, rows) if rows else none)


def _show_once(invocation: Invocation, issued: IssuedKey) -> None:
    note = "Keep the key now: it is not stored, and cannot be shown again."
    invocation.show(issued, lambda: f"{fields([('Key', issued.key), *_facts(issued)])}\n\n{note}")


def _facts(shown: Key) -> list[tuple[str, object]]:
    return [
        ("Id", shown.id),
        ("Tenant", shown.tenant),
        ("Name", shown.name),
        ("Scopes", ", ".join(shown.scopes)),
        ("Expires", moment_text(shown.expires_at) or "never"),
        ("Limits", _limits(shown) or "only the tenant's"),
    ]


def _limits(shown: Key) -> str | None:
    caps = [f"{name.replace('_', '-')} {cap}" for name in LIMITS if (cap := getattr(shown, name))]
    if shown.spend_limit_nano is not None:
        period = "a month" if shown.spend_limit_monthly else "for life"
        caps.append(f"spend {format_amount(shown.spend_limit_nano)} {period}")
    if shown.models is not None:
        caps.append(f"only {' and '.join(shown.models) or 'no model'}")
    return ", ".join(caps) or None
