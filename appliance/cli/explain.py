"""`tokenbooth explain`."""

import textwrap

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation, cell
from appliance.client import explain as client
from appliance.client.connection import Connection
from appliance.observe import runbooks
from appliance.observe.explain.views import Explanation

_WIDTH = 100
_CAUSES_SHOWN = 3


@click.command()
@click.argument("what", required=False)
@click.option("--runbook", metavar="NAME", help="Print this runbook instead. It needs no box.")
@with_connection
def explain(
    invocation: Invocation, connection: Connection, what: str | None, runbook: str | None
) -> None:
    """Show the evidence behind an alert or a request, with the likeliest cause first.

    WHAT is an alert's id or name, the id of a request or of a recent refusal, or a pool.
    Without it, the most urgent alert is explained.

    \b
    Example:
      tokenbooth explain 12
    """
    if runbook is not None and what is not None:
        raise click.UsageError("Give something to explain or --runbook, not both.")
    if runbook is not None:
        text = runbooks.text_of(runbook)
        invocation.show({"runbook": runbook, "text": text}, lambda: text)
        return
    found = client.explain(connection, what)
    invocation.show(found, lambda: _text(found))


def _text(found: Explanation) -> str:
    lines = [cell(found.title), *(_wrapped(fact, "  ") for fact in found.facts), ""]
    lines.append("Likeliest cause" if found.causes else "No cause stands out.")
    for place, finding in enumerate(found.causes[:_CAUSES_SHOWN], 1):
        lines.append(_wrapped(f"{finding.cause}: {finding.text}", f"  {place}. "))
        lines.append(_wrapped(finding.advice, "     "))
    if found.steps:
        span = f"{found.since:%H:%M:%S} to {found.until:%H:%M:%S} UTC"
        lines += ["", f"Evidence on pool {cell(found.pool)}, {span}"]
    for step in found.steps:
        lines.append(f"  {step.title}: {step.verdict}")
        lines += [_wrapped(line, "    ") for line in step.lines]
    if found.runbook:
        lines += ["", f"Runbook: tokenbooth explain --runbook {found.runbook}"]
    return "\n".join(lines)


def _wrapped(text: str, lead: str) -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        cell(text), _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
