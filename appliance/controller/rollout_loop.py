"""Carries rollouts on, for as long as the controller lives."""

from typing import NoReturn

from appliance import clock
from appliance.controller.rounds import run_rounds
from appliance.fleet import maintenance
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.registry.rollouts.conductor import Conductor
from appliance.store.database import Store

_ROUND_SECONDS = 1.0


async def run_rollouts(home: Home, settings: Settings) -> NoReturn:
    conductor = Conductor(settings.scaling.slot_share)

    def one_round(store: Store) -> None:
        if not maintenance.is_closed(store):
            conductor.one_round(store, clock.now())

    await run_rounds(home, "rollouts", one_round, pause_seconds=_ROUND_SECONDS)
