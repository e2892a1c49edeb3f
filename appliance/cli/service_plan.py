"""What `install` and `uninstall` share: `--root`, `--dry-run`, and their plan."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from appliance.cli.progress import ProgressLine
from appliance.errors import Invalid
from appliance.host.service.layout import Layout
from appliance.host.user_files import typed_path

if TYPE_CHECKING:
    from appliance.host.service.installing import Step

root_option = click.option(
    "--root", metavar="DIR", help="Stage the files under DIR, and leave this machine as it is."
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Show the plan, and stop.")


def layout_at(root: str | None) -> Layout:
    if root is None:
        return Layout()
    folder = typed_path(root)
    # An unset variable must not turn a staging run into a real one.
    if not root.strip() or folder == Path("/") or (folder.exists() and not folder.is_dir()):
        raise Invalid("--root takes a folder other than /. Leave it out to work on this machine.")
    return Layout(folder)


def plan_text(steps: Sequence["Step"]) -> str:
    return "\n".join(["The plan:", *(f"  {n}. {step.what}" for n, step in enumerate(steps, 1))])


def carry_out(steps: Sequence["Step"], progress: ProgressLine) -> None:
    with progress:
        for number, step in enumerate(steps, 1):
            progress.say(f"Step {number} of {len(steps)}: {step.what}")
            step.do()
