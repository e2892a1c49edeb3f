"""`tokenbooth notebook`."""

import os
import sys
from pathlib import Path

import click

from appliance.cli.common import Invocation, with_invocation


@click.command()
@click.argument("folder", default="tokenbooth-notebooks", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(1, 65535), help="The default is 8888, or the next.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--copy-only", is_flag=True, help="Do not start JupyterLab.")
@with_invocation
def notebook(
    invocation: Invocation, folder: Path, port: int | None, no_browser: bool, copy_only: bool
) -> None:
    """Copy the notebooks to FOLDER, and open them in JupyterLab on loopback.

    A notebook that you have changed is never replaced. They read the box if it is running, and
    otherwise start a demo.

    \b
    Examples:
      tokenbooth notebook
      tokenbooth notebook ~/analysis --no-browser --port 8890
    """
    from appliance.library.extra import require_extra
    from appliance.library.workspace import copy_notebooks, lab_command

    if not copy_only:
        require_extra("jupyterlab", "altair", "pandas", "openai")
    copied = copy_notebooks(folder)
    kinds = {"new": copied.new, "updated": copied.updated, "kept as you left them": copied.edited}
    counts = ", ".join(f"{len(names)} {kind}" for kind, names in kinds.items() if names)
    invocation.show(copied, lambda: f"Notebooks in {copied.folder}: {counts or 'all up to date'}.")
    if not copy_only:
        sys.stdout.flush()
        # The stock kernel is whichever `python` comes first.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        environment = os.environ | {"TOKENBOOTH_HOME": str(invocation.home.root), "PATH": path}
        context = click.get_current_context()
        if context.params["home"] or context.meta.get("home"):
            environment.pop("TOKENBOOTH_URL", None)
        command = lab_command(Path(copied.folder), port, browser=not no_browser)
        os.execve(sys.executable, command, environment)
