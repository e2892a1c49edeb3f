"""`tokenbooth demo`."""

import asyncio
import os
import shlex
import signal
import sys
from functools import partial
from typing import TYPE_CHECKING

import click
from msgspec import Struct

from appliance.cli.common import Invocation, fields, with_invocation
from appliance.cli.progress import ProgressLine
from appliance.errors import Unavailable
from appliance.host.processes import ignore_stop_signals, stop_signals

if TYPE_CHECKING:
    from appliance.demo.live import LiveDemo


class Whereabouts(Struct, frozen=True, kw_only=True):
    url: str
    home: str
    # Of the invented tenants, by name.
    keys: dict[str, str]


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="The default is a free one.")
@with_invocation
def demo(invocation: Invocation, port: int | None) -> None:
    """Start a simulated 8-GPU box with tenants, history and live traffic, and open the screen.

    There, `i` starts an incident and `w` explains it. Quitting stops the box. With --json or no
    terminal it prints where the box is, and runs until Ctrl-C.

    The box lives in a temporary folder, unless --home or TOKENBOOTH_HOME names a new one to keep.

    \b
    Example:
      tokenbooth demo
    """
    progress, context = ProgressLine(), click.get_current_context()
    is_named = context.params["home"] or context.meta.get("home") or os.getenv("TOKENBOOTH_HOME")
    for number in stop_signals():
        signal.signal(number, _interrupt)
    from appliance.demo.live import live_demo

    with (
        progress,
        live_demo(invocation.home.root if is_named else None, port=port, progress=progress) as live,
    ):
        progress.clear()
        try:
            if invocation.as_json or not (sys.stdin.isatty() and sys.stdout.isatty()):
                status = _serve(invocation, live)
            else:
                status = asyncio.run(_show(live))
        finally:
            ignore_stop_signals()
            progress("Stopping the box")
    sys.exit(status)


def _interrupt(*_: object) -> None:
    ignore_stop_signals()
    raise KeyboardInterrupt


def _serve(invocation: Invocation, live: "LiveDemo") -> int:
    box = live.box
    where = Whereabouts(url=box.url, home=str(box.home.root), keys=box.keys)
    try:
        invocation.show(where, lambda: _whereabouts_text(where))
        box.process.wait()
    except KeyboardInterrupt:
        return 0
    raise Unavailable("The demo's box has stopped. Run `tokenbooth demo` again.")


def _whereabouts_text(where: Whereabouts) -> str:
    tenant, key = next(iter(where.keys.items()))
    lines = [
        ("API", f"{where.url}/v1"),
        ("Key", f"{key} (of {tenant})"),
        ("Home", where.home),
        ("Screen", f"tokenbooth tui --home {shlex.quote(where.home)}"),
    ]
    return (
        f"A simulated box is serving invented tenants.\n\n{fields(lines)}\n\nCtrl-C stops the box."
    )


async def _show(live: "LiveDemo") -> int:
    from appliance.demo.incidents import KINDS
    from appliance.demo.live import SPEED_UP
    from tui.app import OperatorScreen

    choices = [(kind.label, partial(live.incidents.start, name)) for name, kind in KINDS.items()]
    ending = ("End the incident now", live.incidents.end)
    screen = OperatorScreen(live.admin, [*choices, ending], note=f"alerts {SPEED_UP}×")
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, screen.exit)
    await screen.run_async()
    return screen.return_code or 0
