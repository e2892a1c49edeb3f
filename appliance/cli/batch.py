"""`tokenbooth batch`."""

import click

from appliance.billing.money import format_amount
from appliance.cli.admin import moment_text, with_connection
from appliance.cli.common import Invocation, table
from appliance.client import batches
from appliance.client.connection import Connection


@click.group()
def batch() -> None:
    """List or cancel tenants' batches. Their content is closed to operators.

    \b
    Example:
      tokenbooth batch list --unfinished
    """


@batch.command("list")
@click.argument("tenant", required=False)
@click.option("--unfinished", is_flag=True, help="Only those that wait or run.")
@click.option("--limit", type=click.IntRange(1, 1000), default=50, show_default=True)
@with_connection
def list_all(
    invocation: Invocation, connection: Connection, tenant: str | None, unfinished: bool, limit: int
) -> None:
    """List a tenant's batches, or everyone's, newest first.

    \b
    Example:
      tokenbooth batch list acme
    """
    found = batches.list_batches(connection, tenant, unfinished=unfinished, limit=limit)
    rows = [
        (
            listed.id,
            listed.tenant,
            listed.model,
            f"failed: {listed.stop_code}" if listed.status == "failed" else listed.status,
            f"{listed.total:,}" if listed.total else None,
            f"{listed.completed:,}",
            f"{listed.failed:,}",
            format_amount(listed.cost_nano),
            moment_text(listed.created_at),
        )
        for listed in found
    ]
    headings = ["BATCH", "TENANT", "MODEL", "STATUS", ">LINES", ">DONE", ">FAILED", ">COST", "MADE"]
    nothing = "There are no such batches. Tenants can make them once [batches] enabled = true."
    invocation.show(found, lambda: table(headings, rows) if rows else nothing)


@batch.command()
@click.argument("batch_id", metavar="ID")
@with_connection
def cancel(invocation: Invocation, connection: Connection, batch_id: str) -> None:
    """End a batch. Its tenant keeps, and pays for, the lines that were answered.

    \b
    Example:
      tokenbooth batch cancel batch_5f1c0b7e9a2d4c6e8b3a1d70
    """
    done = batches.cancel_batch(connection, batch_id)
    invocation.show(
        done,
        lambda: (
            f"Batch {done.id} of {done.tenant} is {done.status}. "
            f"{done.completed:,} lines were answered, and the rest cost nothing."
        ),
    )
