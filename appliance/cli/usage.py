"""`tokenbooth usage`."""

from functools import partial
from typing import Any

import click

from appliance.analytics.summaries import GROUPS, Selection, records_query, summary_query
from appliance.cli.results import Answerer, with_answerer
from appliance.errors import Invalid, did_you_mean


@click.command()
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@click.option("--model", metavar="NAME", help="Only this model's.")
@click.option("--since", metavar="TIME", help="Admitted from then: 2031-01-31, or 12h or 7d ago.")
@click.option("--until", metavar="TIME", help="Admitted before then.")
@click.option("--month", metavar="YYYY-MM", help="Booked in this month, as on a statement.")
@click.option(
    "--by",
    metavar="GROUPS",
    multiple=True,
    help=f"Any of {', '.join(GROUPS)}, with commas; or total.  [default: tenant,model]",
)
@click.option("--records", is_flag=True, help="One row a request, in place of sums.")
@click.option("--internal", is_flag=True, help="Count the box's own requests too.")
@with_answerer
def usage(answerer: Answerer, by: tuple[str, ...], records: bool, **chosen: Any) -> None:
    """Sum up requests, tokens and charges, before refunds and without fees. Times are UTC.

    \b
    Example:
      tokenbooth usage --since 7d --by day,tenant
    """
    if by and records:
        raise click.UsageError("Give --by or --records, not both.")
    selection = Selection(**chosen)
    query = (
        f"{records_query(selection)} ORDER BY seq"
        if records
        else summary_query(selection, _groups(by or ("tenant", "model")))
    )
    selection.require_known(partial(_rows, answerer))
    answerer.answer(query)


def _groups(given: tuple[str, ...]) -> list[str]:
    names = [name.strip() for name in ",".join(given).split(",") if name.strip() != "total"]
    for name in names:
        if name not in GROUPS:
            hint = did_you_mean(name, GROUPS) or f" Use {', '.join(GROUPS)} or total."
            raise Invalid(f"Usage cannot be grouped by {name[:40]!r}.{hint}")
    return names


def _rows(answerer: Answerer, query: str) -> list[tuple[str, ...]]:
    found = answerer.run(query)
    return [] if found is None else found.fetchall()
