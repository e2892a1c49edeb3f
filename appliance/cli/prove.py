"""`tokenbooth prove`."""

import os
from pathlib import Path

import click

from appliance import clock
from appliance.cli.admin import moment_text, with_connection
from appliance.cli.common import Invocation, cell, fields, table
from appliance.cli.isolation import make_signing_key
from appliance.cli.progress import ProgressLine
from appliance.client.connection import Connection
from appliance.errors import Conflict, Invalid
from appliance.isolation import documents, signing
from appliance.isolation.report import Report
from appliance.isolation.runs import Order

_LARGEST_REPORT = 64 * 2**20
_SIMULATED = "SIMULATED: this proves nothing about a real engine."
_TRUST = {
    "pinned": "the key that you gave",
    "box": "this box's key",
    "unpinned": "NOT CHECKED: anyone can sign, so pass the provider's with --public-key",
}


@click.command()
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="A folder, or a name ending in .html. The JSON goes beside it. Else the current folder.",
)
@click.option(
    "--samples", type=click.IntRange(5, 1000), help="Of each kind, for each engine (100)."
)
@click.option(
    "--prompt-tokens", type=click.IntRange(32, 32_768), help="Else what suits the device."
)
@click.option(
    "--verify",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Check a report's HTML or JSON file instead. This needs no box.",
)
@click.option("--public-key", metavar="KEY", help="With --verify: who must have signed it.")
@with_connection
def prove(
    invocation: Invocation,
    connection: Connection,
    output: Path | None,
    samples: int | None,
    prompt_tokens: int | None,
    verify: Path | None,
    public_key: str | None,
) -> None:
    """Measure isolation on the live box, and write a signed report for customers. Or verify one.

    It sends each ready engine three unbilled requests a sample, one at a time. It exits with 1
    when a check fails, and writes the report all the same.

    \b
    Example:
      tokenbooth prove --output isolation.html
      tokenbooth prove --verify isolation.html --public-key "$(cat provider.pub)"
    """
    if verify is None:
        if public_key is not None:
            raise click.UsageError("--public-key goes with --verify.")
        order = Order(samples=samples or Order().samples, prompt_tokens=prompt_tokens)
        _prove(invocation, connection, _page_path(output or Path()), order)
    elif output or samples or prompt_tokens:
        raise click.UsageError("--verify measures nothing, and takes only --public-key.")
    else:
        _verify(invocation, verify, public_key)


def _prove(invocation: Invocation, connection: Connection, page: Path, order: Order) -> None:
    from appliance.isolation.evidence import gather

    make_signing_key(invocation.home)
    key, progress = signing.read_key(invocation.home), ProgressLine()
    with progress:
        report = gather(connection, order, progress)
    data = page.with_suffix(".json")
    page.write_bytes(documents.as_html(report, key))
    data.write_bytes(documents.as_json(report, key))
    written = {"html": str(page), "json": str(data), "public_key": signing.public_hex(key)}
    where = fields(zip(("Report", "Data", "Public key"), written.values(), strict=True))
    invocation.show(written | {"report": report}, lambda: f"{_findings(report)}\n\n{where}")
    if report.outcome == "failed":
        raise click.ClickException(f"A check failed. See {page}.")


def _verify(invocation: Invocation, file: Path, pinned: str | None) -> None:
    wanted, trust = None, "unpinned"
    if pinned is not None:
        wanted, trust = signing.parse_public_key(pinned), "pinned"
    elif os.access(signing.key_path(invocation.home), os.R_OK):
        wanted, trust = signing.public_hex(signing.read_key(invocation.home)), "box"
    with file.open("rb") as opened:
        report, signer = documents.read_signed(opened.read(_LARGEST_REPORT), str(file))
    if wanted not in (None, signer):
        raise Invalid(
            f"{file} was signed by {signer}, which is not {_TRUST[trust]}. "
            "Do not trust it, unless its provider has given you that key for --public-key."
        )
    facts = [
        ("Signature", "valid"),
        ("Key", f"{signer} ({_TRUST[trust]})"),
        ("Made", moment_text(report.made_at)),
        ("Outcome", report.outcome),
    ]
    result = {"valid": True, "public_key": signer, "trust": trust, "report": report}
    invocation.show(result, lambda: f"{fields(facts)}\n\n{_findings(report)}")


def _page_path(output: Path) -> Path:
    """Checked before the measurement, which can take minutes."""
    if output.is_dir():
        output /= f"isolation-{clock.to_datetime(clock.now()):%Y%m%dT%H%M%SZ}.html"
    elif output.suffix != ".html":
        raise Invalid(f"{output} is no folder, and does not end in .html. Give one or the other.")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK | os.X_OK)):
        raise Invalid(f"Cannot write in {output.parent}. Choose another place with --output.")
    for path in (output, output.with_suffix(".json")):
        if os.path.lexists(path):
            raise Conflict(f"{path} exists. Choose another name with --output.")
    return output


def _findings(report: Report) -> str:
    rows = []
    for engine in report.engines:
        aucs = (engine.timing.same_auc, engine.timing.cross_auc) if engine.timing else (None, None)
        shown = [None if auc is None else f"{auc:.2f}" for auc in aucs]
        rows.append([f"engine {engine.id}", engine.outcome, *shown, cell(engine.summary)])
    for name, check in (("no content", report.no_content), ("ledger", report.ledger)):
        rows.append([name, check.outcome, None, None, check.summary])
    lines = table(["CHECK", "OUTCOME", ">AUC SAME", ">AUC CROSS", "FINDING"], rows)
    return f"{_SIMULATED}\n\n{lines}" if report.simulated else lines
