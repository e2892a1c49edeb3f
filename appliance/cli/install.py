"""`tokenbooth install`."""

import os
from typing import TYPE_CHECKING

import click
import msgspec

from appliance.cli.common import Invocation, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.cli.service_plan import carry_out, dry_run_option, layout_at, plan_text, root_option
from appliance.host.service.layout import Layout

if TYPE_CHECKING:
    from appliance.host.service.installing import Serving


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--simulate", type=click.IntRange(1, 64), metavar="N", help="Use N simulated GPUs.")
@click.option("--port", type=click.IntRange(1, 65535), help="The default is 8000.")
@click.option(
    "--extra", "extras", multiple=True, metavar="NAME", help="Also `notebooks` or `otel`."
)
@root_option
@dry_run_option
@with_invocation
def install(
    invocation: Invocation,
    models: tuple[str, ...],
    simulate: int | None,
    port: int | None,
    extras: tuple[str, ...],
    root: str | None,
    dry_run: bool,
) -> None:
    """Install this Tokenbooth as a systemd service in /var/lib/tokenbooth, and start it.

    A MODEL is as for `up`. Run it again after an interruption or a restore: it keeps what is there.

    \b
    Examples:
      sudo tokenbooth install Qwen/Qwen3-8B
      tokenbooth install --dry-run
      tokenbooth install --root /tmp/stage
    """
    from appliance.host.service.installing import Installation, Wishes
    from appliance.host.service.steps import changing_the_service

    layout, progress = layout_at(root), ProgressLine()
    installation = Installation(layout, Wishes(models, simulate, port, extras), progress)
    steps = installation.steps()
    result = {"plan": [step.what for step in steps], "home": str(layout.home.root)}
    if dry_run:
        invocation.show(result | {"done": False}, lambda: plan_text(steps))
        return
    click.echo(plan_text(steps), err=True)
    os.umask(0o022)
    with changing_the_service(layout):
        installation.check()
        carry_out(steps, progress)
    serving = installation.serving
    details = msgspec.structs.asdict(serving) if serving else {}
    invocation.show(result | {"done": True} | details, lambda: _text(layout, serving))


def _text(layout: Layout, serving: "Serving | None") -> str:
    if serving is None:
        return (
            f"Staged under {layout.root}. On the server that gets these files, finish with:\n\n"
            "  sudo tokenbooth install [MODEL]"
        )
    how = " on SIMULATED GPUs: answers are made up" if serving.simulated else ""
    lines = [
        f"Serving {', '.join(serving.models) or 'no model yet'}{how}.",
        "",
        f"  API       {serving.url}/v1",
        f"  Settings  {layout.home.settings}",
        "  Logs      journalctl -u 'tokenbooth*'",
        "",
    ]
    if serving.key:
        shown = f"The tenant '{serving.tenant}' has trial credit. Its key is shown only now:"
        lines += [shown, "", f"  {serving.key}", ""]
    return "\n".join(
        [
            *lines,
            "Next, open it to the network under [network] in the settings, and add a tenant:",
            "",
            "  sudo tokenbooth restart",
            "  sudo tokenbooth tenant add acme",
            "  sudo tokenbooth credit add acme 100",
            "  sudo tokenbooth key add acme",
        ]
    )
