"""`tokenbooth sql`."""

import sys

import click

from appliance.analytics.duck import literal
from appliance.analytics.views import describe_views
from appliance.cli.results import Answerer, with_answerer
from appliance.errors import Invalid, NotFound, did_you_mean
from appliance.host.user_files import saved_text

_NOT_TEXT = "The query is not valid UTF-8. Check its encoding."


@click.command()
@click.argument("query", required=False)
@click.option("--views", is_flag=True, help="List the views.")
@click.option("--describe", metavar="VIEW", help="Say what each of a view's columns means.")
@with_answerer
def sql(answerer: Answerer, query: str | None, views: bool, describe: str | None) -> None:
    """Query usage with DuckDB. A QUERY of - is read from the standard input.

    It reads the usage folder, so it works whether the box is serving or stopped. Times are UTC.

    \b
    Example:
      tokenbooth sql "SELECT tenant, sum(cost) FROM usage GROUP BY ALL"
    """
    if [query is not None, views, describe is not None].count(True) != 1:
        raise click.UsageError("Give a query, --views or --describe.")
    known = {view.name: view for view in describe_views()}
    if views:
        query = _listing("view", {name: view.meaning for name, view in known.items()})
    elif describe is not None:
        if describe not in known:
            hint = did_you_mean(describe, known) or " See `tokenbooth sql --views`."
            raise NotFound(f"There is no view {describe[:60]!r}.{hint}")
        query = _listing("column", known[describe].columns)
    elif query == "-":
        query = _piped_query()
    if not query or not query.strip():
        raise Invalid("The query is empty. See what there is with `tokenbooth sql --views`.")
    if any("\ud800" <= character <= "\udfff" for character in query):
        raise Invalid(_NOT_TEXT)
    answerer.answer(query)


def _piped_query() -> str:
    try:
        return saved_text(sys.stdin.buffer.read())
    except UnicodeError:
        raise Invalid(_NOT_TEXT) from None


def _listing(heading: str, meanings: dict[str, str]) -> str:
    rows = ", ".join(f"({literal(name)}, {literal(text)})" for name, text in meanings.items())
    return f'FROM (VALUES {rows}) AS listing ("{heading}", meaning)'
