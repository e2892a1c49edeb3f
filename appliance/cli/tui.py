"""`tokenbooth tui`."""

import gc
import sys

import click

from appliance.cli.admin import with_connection
from appliance.cli.common import Invocation
from appliance.client import screens
from appliance.client.connection import Connection
from appliance.errors import Invalid


@click.command()
@with_connection
def tui(invocation: Invocation, connection: Connection) -> None:
    """Open the operator's screen: health, pools, tenants, SLOs and GPUs. `?` lists its keys.

    With --json it prints the overview's snapshot once instead.

    \b
    Example:
      tokenbooth tui
    """
    if invocation.as_json:
        invocation.show(screens.overview(connection), str)
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Invalid(
            "The screen needs a terminal. Over SSH use `ssh -t`; in a script use `tokenbooth "
            "status`, or add --json."
        )
    # What is imported lives to the end, so collecting meanwhile only delays the first draw.
    gc.disable()
    from tui.app import OperatorScreen

    gc.freeze()
    gc.enable()
    screen = OperatorScreen(connection)
    screen.run()
    sys.exit(screen.return_code)
