"""`tokenbooth status`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from appliance.cli.common import Invocation, fields, table, with_invocation
from appliance.cli.fleet_text import REPORT_SECONDS, engine_table, event_line, pool_table

if TYPE_CHECKING:
    from appliance.fleet.reports import BoxStatus
    from appliance.host.home import Home

_MODES = {
    "gpu": "GPUs",
    "simulated": "simulated: no real GPU, model or answer",
    "cpu trial": "CPU trial: real vLLM without a GPU, too slow to sell",
}


@click.command()
@with_invocation
def status(invocation: Invocation) -> None:
    """Show the gateway, the controller, pools, engines, alerts and refused request fields.

    It also works while the controller is down.

    \b
    Example:
      tokenbooth status --json
    """
    from appliance.observe.telemetry.address import metrics_url

    report = _report(invocation.home)
    invocation.show(report, lambda: _text(report, metrics_url(invocation.home)))


def _report(home: Home) -> BoxStatus:
    """The controller would read the same store, and its client doubles this command's time."""
    as_operator = any(name.startswith("TOKENBOOTH_TOKEN") for name in os.environ)
    if not as_operator and os.access(home.store, os.R_OK | os.W_OK):
        from appliance.fleet.reports import box_status
        from appliance.store.database import Store

        with Store(home.store) as store, store.read():
            return box_status(store, home)
    from appliance.client import fleet
    from appliance.client.connection import Connection

    with Connection(home, timeout=REPORT_SECONDS) as box:
        return fleet.status(box)


def _text(report: BoxStatus, metrics: str | None) -> str:
    gateway, controller = report.gateway.pid, report.controller.pid
    head = [
        ("home", report.home),
        ("mode", _MODES.get(report.mode or "")),
        ("gateway", f"{report.url}, pid {gateway}" if gateway else "not running"),
        ("controller", f"pid {controller}" if controller else "not running"),
    ]
    if closed := report.maintenance:
        since = f"since {closed.since:%Y-%m-%d %H:%M} UTC"
        head.append(("maintenance", f"{closed.state}, {since}; see `tokenbooth maintenance`"))
    if controller and metrics:
        head.append(("metrics", metrics))
    parts = [fields(head), pool_table(report.pools), engine_table(report.engines)]
    if report.alerts:
        parts.append("\n".join(["Recent alerts", *map(event_line, report.alerts)]))
    if report.unknown_fields:
        rows = [
            (each.name, f"{each.refusals:,}", f"{each.last_at:%Y-%m-%d %H:%M} UTC")
            for each in report.unknown_fields
        ]
        advice = "To accept a harmless one, add it to ignored_fields under [gateway]."
        parts.append(f"{table(('UNKNOWN FIELD', '>REFUSED', 'LAST'), rows)}\n{advice}")
    if not gateway and not controller:
        parts.append("Start the box with `tokenbooth up`.")
    return "\n\n".join(parts)
