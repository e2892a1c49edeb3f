"""`tokenbooth restart`."""

from typing import TYPE_CHECKING

import click

from appliance.cli.common import Invocation, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.errors import Conflict
from appliance.host.locks import is_held
from appliance.host.service.layout import Layout, is_service

if TYPE_CHECKING:
    from appliance.host.restarts import Restarted


@click.command()
@with_invocation
def restart(invocation: Invocation) -> None:
    """Restart the gateway and the controller with the settings as they are now.

    No connection is refused and no stream is cut: the old gateway finishes its requests beside the
    new one, and stays if the new one does not start. Engines keep running.

    \b
    Example:
      tokenbooth restart
    """
    from appliance.host import restarts

    home, progress = invocation.home, ProgressLine()
    with progress:
        if is_service(home):
            from appliance.host.service.restarting import restart_service
            from appliance.host.service.steps import changing_the_service

            with changing_the_service(Layout()):
                done = restart_service(Layout(), progress)
        elif is_held(home.lock("up")):
            restarts.settings_for_restart(home)
            progress("Starting a new gateway, and then a new controller")
            done = restarts.ask_up(home)
        else:
            raise Conflict(
                f"No box is running in {home.root}. Start it with `tokenbooth up`, "
                "or name another home with --home."
            )
    invocation.show(done, lambda: restart_text(done))


def restart_text(done: "Restarted") -> str:
    finishing = f" The old one is finishing {done.finishing:,} requests." if done.finishing else ""
    return f"A new gateway serves {done.url} (pid {done.gateway_pid}).{finishing}"
