"""`tokenbooth upgrade`."""

from typing import TYPE_CHECKING

import click

from appliance.cli.common import Invocation, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.cli.restart import restart_text
from appliance.host.service.layout import Layout

if TYPE_CHECKING:
    from appliance.host.service.upgrading import Upgraded


@click.command()
@click.argument("source", required=False)
@click.option("--rollback", is_flag=True, help="Go back to the release before. No charge is lost.")
@with_invocation
def upgrade(invocation: Invocation, source: str | None, rollback: bool) -> None:
    """Move the installed service to another release, without cutting a stream.

    SOURCE is what pip takes: a wheel, a folder, a git+ URL or a requirement. It is installed beside
    the running release, which stays if the new one does not become ready. Engines keep running.

    \b
    Examples:
      sudo tokenbooth upgrade ./tokenbooth-0.3.0-py3-none-any.whl
      sudo tokenbooth upgrade --rollback
    """
    from appliance.host.service import upgrading
    from appliance.host.service.steps import changing_the_service

    if rollback == (source is not None):
        raise click.UsageError("Give either a SOURCE or --rollback.")
    layout, progress = Layout(), ProgressLine()
    wanted = None if source is None else upgrading.checked_source(source)
    layout.require_installed()
    with progress, changing_the_service(layout):
        if wanted is None:
            done = upgrading.roll_back(layout, progress)
        else:
            done = upgrading.upgrade(layout, wanted, progress)
    invocation.show(done, lambda: _text(done))


def _text(done: "Upgraded") -> str:
    lines = [f"Now on {done.release.label}, after {done.previous.label}.", restart_text(done)]
    if done.backup:
        lines += [f"Backup: {done.backup}", "To go back: sudo tokenbooth upgrade --rollback"]
    return "\n".join(lines)
