"""`tokenbooth model gate`."""

from __future__ import annotations

import shutil
import sys
import textwrap
import time
from typing import TYPE_CHECKING, Any

import click

from appliance.cli.admin import given, moment_text, with_connection
from appliance.cli.common import Invocation, cell, table
from appliance.cli.progress import ProgressLine
from appliance.client.connection import Connection
from appliance.errors import Unavailable

if TYPE_CHECKING:
    from appliance.registry.gate.report import Capacity, Finding, Report

_POLL_SECONDS = 0.25
# `up` restarts a controller that dies, and the new one ends the run.
_AWAY_SECONDS = 20.0
_MARKS = {
    "passed": "ok",
    "flagged": "FLAG",
    "failed": "FAIL",
    "not_applicable": "n/a",
    "not_run": "-",
}
_INDENT = " " * 26


@click.command()
@click.argument("model", metavar="NAME[@VERSION]")
@click.option("--first-token-ms", type=float, metavar="MS", help="The SLO, at p95 (else 1000).")
@click.option("--token-ms", type=float, metavar="MS", help="For each later token (else 50).")
@click.option("--prompt-tokens", type=int, metavar="N", help="Of the sweep's requests (else 512).")
@click.option("--output-tokens", type=int, metavar="N", help="Of the sweep's requests (else 128).")
@click.option(
    "--reference",
    metavar="NAME[@VERSION]",
    help="What a quantized version is compared with (else the champion).",
)
@click.option("--report", is_flag=True, help="Show the last run, and follow it if it goes on.")
@click.option("--cancel", is_flag=True, help="Stop the run, as Ctrl-C does.")
@click.option("--override", metavar="REASON", help="Go live with no checks. This is audited.")
@with_connection
def gate(
    invocation: Invocation,
    connection: Connection,
    model: str,
    report: bool,
    cancel: bool,
    override: str | None,
    **chosen: Any,
) -> None:
    """Try a staged version on an engine of its own, and put it live if every check passes.

    A name's first version then serves, and a later one waits for a rollout. The exit status is 1
    unless it passes. A CPU trial has a looser SLO, and it and a simulated box a shorter sweep.

    \b
    Examples:
      tokenbooth model gate Qwen/Qwen3-8B
      tokenbooth model gate sim-chat@v2 --first-token-ms 500 --token-ms 30
      tokenbooth model gate sim-chat@v2 --report
    """
    from appliance.client import gates, models
    from appliance.registry.gate.runs import Start

    if report + cancel + (override is not None) + bool(given(chosen)) > 1:
        raise click.UsageError("--report, --cancel and --override each go with no other option.")
    if cancel or override is not None:
        ended = (
            gates.cancel(connection, model)
            if cancel
            else gates.override(connection, model, str(override))
        )
        invocation.show(ended, lambda: cell(ended.note))
    elif report:
        _follow(invocation, connection, gates.latest_report(connection, model))
    else:
        run = gates.start(connection, Start(model=model, **chosen))
        try:
            if not models.show_model(connection, run.model).priced:
                warning = f"{run.model} has no price, which the last check needs. Set it meanwhile."
                click.echo(f"tokenbooth: {cell(warning)}", err=True)
            passed = _follow(invocation, connection, run).state == "passed"
        except KeyboardInterrupt:
            click.echo(cell(gates.cancel(connection, run.label).note), err=True)
            sys.exit(130)
        if not passed:
            sys.exit(1)


def _follow(invocation: Invocation, connection: Connection, run: Report) -> Report:
    """With --json the checks go to standard error as they end, and the report comes last."""
    progress, shown, watched = ProgressLine(), 0, run.ended_at is None

    def say(text: str) -> None:
        progress.clear()
        if watched or not invocation.as_json:
            click.echo(text, err=invocation.as_json)

    kind = " (simulated)" * run.simulated
    say(cell(f"Gate of {run.label}{kind}, by {run.started_by} at {moment_text(run.started_at)}"))
    with progress:
        while True:
            for finding in run.checks[shown:]:
                say(_finding_text(finding))
                if finding.check == "capacity" and run.capacity:
                    say(_sweep_text(run.capacity))
            shown = len(run.checks)
            if run.ended_at is not None:
                break
            progress(run.note)
            run = _later(connection, run)
    invocation.show(run, lambda: _ending(run))
    return run


def _later(connection: Connection, run: Report) -> Report:
    from appliance.client import gates

    deadline = time.monotonic() + _AWAY_SECONDS
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            return gates.report_of_run(connection, run.id)
        except Unavailable:
            if time.monotonic() > deadline:
                raise


def _finding_text(finding: Finding) -> str:
    lines = [cell(finding.summary), *([cell(finding.fix)] if finding.fix else [])]
    if sys.stdout.isatty():
        width = max(40, shutil.get_terminal_size().columns - len(_INDENT) - 1)
        lines = [part for line in lines for part in _wrapped(line, width)]
    head = f"{_MARKS[finding.outcome]:<6}{finding.check}".ljust(len(_INDENT))
    return head + f"\n{_INDENT}".join(lines)


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _sweep_text(capacity: Capacity) -> str:
    rows = [
        (
            level.concurrency,
            f"{level.first_token_ms:,.0f} ms",
            f"{level.token_ms:,.1f} ms",
            "met" if level.within_slo else "missed",
        )
        for level in capacity.levels
    ]
    sizes = (
        f"{capacity.workload.prompt_tokens:,} tokens in, {capacity.workload.output_tokens:,} out"
    )
    levels = table([">AT ONCE", ">FIRST TOKEN", ">A TOKEN", "SLO"], rows)
    return textwrap.indent(f"At p95, with {sizes}:\n{levels}", _INDENT)


def _ending(run: Report) -> str:
    lines = [f"It passed. {run.note}" if run.state == "passed" else run.note]
    if run.state == "passed" and run.golden:
        lines.insert(0, f"Golden answer: {''.join(step.token for step in run.golden)!r}")
    return "\n" + "\n".join(map(cell, lines))
