"""`tokenbooth statement`."""

import click

from appliance.billing.money import format_amount
from appliance.billing.statement_csv import statement_csv
from appliance.billing.statements import Statement
from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, fields, table
from appliance.client import books
from appliance.client.connection import Connection


@click.command()
@click.argument("tenant")
@click.option("--month", metavar="YYYY-MM", help="A UTC month; else this one so far.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@with_connection
def statement(
    invocation: Invocation, connection: Connection, tenant: str, month: str | None, as_csv: bool
) -> None:
    """Print a tenant's statement for a month. That of a closed month never changes.

    \b
    Example:
      tokenbooth statement acme --month 2031-01 --csv > acme-2031-01.csv
    """
    if as_csv and invocation.as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    found = books.show_statement(connection, tenant, month)
    if as_csv:
        text = statement_csv(found)
        # Without the mark, Excel reads UTF-8 as the machine's own code page.
        click.echo(text.encode("ascii" if text.isascii() else "utf-8-sig"), nl=False)
    else:
        invocation.show(found, lambda: "\n\n".join([*_summary(found), *_details(found)]))


def _summary(shown: Statement) -> list[str]:
    state = "closed" if shown.closed else "open, so it can still change"
    head = {
        "Tenant": shown.tenant,
        "Contact": shown.contact,
        "External id": shown.external_id,
        "Month": f"{shown.month} (UTC), {state}",
    }
    amounts = {
        "Opening balance": shown.opening_balance_nano,
        "Opening arrears": -shown.opening_arrears_nano,
        "Paid credit": shown.paid_credit_nano,
        "Promotional credit": shown.promotional_credit_nano,
        "Refunds": shown.refunds_nano,
        "Write-offs": shown.write_offs_nano,
        "Usage": -shown.usage_nano,
        "Fees": -shown.fees_nano,
        "Closing balance": shown.closing_balance_nano,
        "Closing arrears": -shown.closing_arrears_nano,
    }
    return [
        fields((label, value) for label, value in head.items() if value),
        table(["SUMMARY", f">{shown.currency}"], zip(amounts, _aligned(amounts), strict=True)),
    ]


def _aligned(amounts: dict[str, int]) -> list[str]:
    """With as many decimals each, so that the points line up."""
    parts = [format_amount(nano).split(".") for nano in amounts.values()]
    decimals = max(len(fraction) for _, fraction in parts)
    return [f"{whole}.{fraction.ljust(decimals, '0')}" for whole, fraction in parts]


def _details(shown: Statement) -> list[str]:
    usage = [
        (
            line.description,
            line.key_id,
            "/".join(
                "-" if rate is None else format_amount(rate)
                for rate in (line.input_nano, line.cached_nano, line.output_nano)
            ),
            *(f"{count:,}" for count in (line.requests, line.prompt_tokens, line.cached_tokens)),
            f"{line.completion_tokens:,}",
            format_amount(line.cost_nano),
        )
        for line in shown.usage
    ]
    fees = [(fee.day, fee.name, fee.month, format_amount(fee.amount_nano)) for fee in shown.fees]
    entries = [
        (
            entry.day,
            " ".join(filter(None, [entry.funding, entry.kind.replace("_", "-")])),
            format_amount(entry.amount_nano),
            entry.charge or entry.reference,
            entry.reason,
        )
        for entry in shown.credits
    ]
    counts = [">REQUESTS", ">PROMPT", ">CACHED", ">OUTPUT"]
    tables = [
        table(["MODEL", "KEY", "PRICES", *counts, ">COST"], usage) if usage else "",
        table(["DAY", "FEE", "FOR", ">AMOUNT"], fees) if fees else "",
        table(["DAY", "CREDIT", ">AMOUNT", "REFERENCE", "REASON"], entries) if entries else "",
    ]
    return [text for text in tables if text]
