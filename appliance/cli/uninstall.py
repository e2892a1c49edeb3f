"""`tokenbooth uninstall`."""

import sys

import click

from appliance.cli.common import Invocation, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.cli.service_plan import carry_out, dry_run_option, layout_at, plan_text, root_option
from appliance.errors import Invalid


@click.command()
@click.option("--purge", is_flag=True, help="Also delete the data and the users. Backups stay.")
@click.option("--yes", is_flag=True, help="Purge without asking.")
@root_option
@dry_run_option
@with_invocation
def uninstall(
    invocation: Invocation, purge: bool, yes: bool, root: str | None, dry_run: bool
) -> None:
    """Drain and remove the service. Its data stays, and a later install takes it up.

    \b
    Example:
      sudo tokenbooth uninstall
    """
    from appliance.host.service import uninstalling
    from appliance.host.service.steps import changing_the_service

    layout = layout_at(root)
    if not uninstalling.has_anything(layout, purge=purge):
        invocation.show({"plan": [], "done": not dry_run}, lambda: "The service is not installed.")
        return
    steps = uninstalling.steps(layout, purge=purge)
    result = {"plan": [step.what for step in steps], "done": not dry_run}
    if dry_run:
        invocation.show(result, lambda: plan_text(steps))
        return
    click.echo(plan_text(steps), err=True)
    with changing_the_service(layout):
        if purge and not yes:
            if not sys.stdin.isatty():
                raise Invalid("--purge deletes the books for good. Add --yes if that is meant.")
            click.confirm("Delete the books and every key for good?", abort=True, err=True)
        carry_out(steps, ProgressLine())
    kept = [layout.backups] if purge else [*uninstalling.data_folders(layout), layout.backups]
    names = [str(path) for path in kept if path.exists()]
    invocation.show(
        result | {"kept": names}, lambda: f"Removed. Kept: {', '.join(names) or 'nothing'}."
    )
