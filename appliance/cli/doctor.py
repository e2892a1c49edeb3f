"""`tokenbooth doctor`."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from appliance import clock
from appliance.cli.common import Invocation, cell, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.host.doctor.findings import Finding

_COLOURS = {"failed": "red", "warning": "yellow", "unknown": "magenta", "ok": "green"}


@click.command()
@click.option("--bundle", is_flag=True, help="Also write an archive for support, without secrets.")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The bundle's file. The default is a new one in this folder.",
)
@with_invocation
def doctor(invocation: Invocation, bundle: bool, output: Path | None) -> None:
    """Check this server, and say how to fix what is wrong.

    It changes nothing, and works with the box stopped. The status is 1 if a check failed.

    \b
    Examples:
      tokenbooth doctor
      tokenbooth doctor --bundle
    """
    from appliance.host.doctor.bundle import write_bundle
    from appliance.host.doctor.examination import examine

    with ProgressLine() as progress:
        findings = examine(invocation.home, progress if sys.stderr.isatty() else lambda _: None)
    path, parts = None, [_text(findings)]
    if bundle or output:
        now = clock.to_datetime(clock.now())
        path = str((output or Path(f"tokenbooth-bundle-{now:%Y%m%d-%H%M%S}.tar.gz")).absolute())
        count = len(write_bundle(invocation.home, findings, Path(path)))
        parts.append(
            f"Wrote {cell(path)}, with {count} files. It holds no secrets, prompts or answers. "
            "It does name tenants, operators and models."
        )
    passed = all(finding.result != "failed" for finding in findings)
    invocation.show(
        {"passed": passed, "checks": findings, "bundle": path}, lambda: "\n\n".join(parts)
    )
    if not passed:
        sys.exit(1)


def _text(findings: Sequence[Finding]) -> str:
    width, lines = max(len(finding.check) for finding in findings), []
    for finding in findings:
        result = click.style(f"{finding.result:<7}", fg=_COLOURS.get(finding.result))
        lines.append(f"{result}  {finding.check:<{width}}  {cell(finding.detail)}")
        if finding.fix:
            lines.append(f"{'':<{width + 11}}Fix: {cell(finding.fix)}")
    counts = Counter[str](finding.result for finding in findings)
    total = ", ".join(f"{result}: {counts[result]}" for result in (*_COLOURS, "skipped"))
    return "\n".join([*lines, "", total])
