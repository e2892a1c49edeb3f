"""Everything that the controller keeps doing. If one of these ends, the controller does."""

import asyncio
from typing import Any

from appliance.controller.adapter_loop import run_adapters
from appliance.controller.alert_loop import run_alerts
from appliance.controller.backend import Backend
from appliance.controller.backup_loop import run_backup_watch
from appliance.controller.books_loop import run_books
from appliance.controller.export_loop import run_export
from appliance.controller.fleet_loop import run_fleet
from appliance.controller.gate_loop import run_gates
from appliance.controller.rollout_loop import run_rollouts
from appliance.controller.slo_loop import run_slos
from appliance.controller.sunset_loop import run_sunsets
from appliance.controller.telemetry_loop import run_telemetry
from appliance.controller.webhook_loop import run_webhooks
from appliance.host.home import Home
from appliance.host.memory import keep_giving_back
from appliance.host.settings import Settings


def start_loops(home: Home, settings: Settings) -> list[asyncio.Task[Any]]:
    loops = {
        "the adapters' loop": run_adapters(Backend(home, settings)),
        "the fleet loop": run_fleet(home, settings),
        "the books' loop": run_books(home),
        "the gate's loop": run_gates(Backend(home, settings)),
        "the rollouts' loop": run_rollouts(home, settings),
        "the sunsets' loop": run_sunsets(home),
        "the webhooks' loop": run_webhooks(Backend(home, settings)),
        "the backups' watch": run_backup_watch(home, settings),
        "the export": run_export(Backend(home, settings)),
        "the SLOs' loop": run_slos(Backend(home, settings)),
        "the alerts' loop": run_alerts(Backend(home, settings)),
        "the telemetry": run_telemetry(Backend(home, settings)),
        "the return of freed memory": keep_giving_back(),
    }
    return [asyncio.create_task(loop, name=name) for name, loop in loops.items()]
