"""The demo box as a drill: live traffic, alerts that are sped up, and incidents to start."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from appliance import clock
from appliance.benchmark.servers import free_port
from appliance.client import fleet
from appliance.client.connection import Connection
from appliance.clock import DAY
from appliance.demo import story
from appliance.demo.box import DemoBox
from appliance.demo.incidents import SLOTS, Incidents
from appliance.demo.live_traffic import LiveTraffic
from appliance.fleet.pool_changes import change_pool
from appliance.fleet.pool_orders import PoolChange
from appliance.host.home import Home
from appliance.simulator.gpus import clear_faults, simulated_uuid
from appliance.simulator.models import CHAT
from appliance.store.database import Store
from appliance.tenants.audit import Act

SPEED_UP = 120
INCIDENT_SECONDS = 40.0
_SETTINGS = f"""\
[slo]
speed_up = {SPEED_UP}

[scaling]
scale_down_seconds = 20

[gateway]
workers = 1
drain_seconds = 1
"""
# With an engine for each other model, two GPUs are free: to grow, fail over or roll out.
_CHAT_POOL = PoolChange(min_replicas=4, max_replicas=5, profile={"max_sequences": SLOTS})
_ENGINES_SECONDS = 60


class LiveDemo(NamedTuple):
    box: DemoBox
    admin: Connection
    incidents: Incidents


@contextlib.contextmanager
def live_demo(
    home: str | os.PathLike[str] | None = None,
    *,
    port: int | None = None,
    incident_seconds: float = INCIDENT_SECONDS,
    settings: str = "",
    progress: Callable[[str], None] = lambda _: None,
) -> Iterator[LiveDemo]:
    """`settings` are more sections for `settings.toml`."""
    port, settings = port or free_port(), _SETTINGS + settings
    with (
        DemoBox(
            home, settings=settings, port=port, progress=progress, before_start=_arrange
        ) as box,
        box.connect() as admin,
    ):
        _wait_for_engines(admin)
        with (
            LiveTraffic(port, box.keys) as traffic,
            Incidents(admin, traffic, incident_seconds) as incidents,
        ):
            yield LiveDemo(box, admin, incidents)


def _arrange(home: Home) -> None:
    with Store(home.store) as store:
        # Dated back with the rest of the history, or `explain` would suspect it.
        change_pool(store, Act("generated", clock.now() - DAY), CHAT, _CHAT_POOL)
    # An earlier demo in this home may have been killed during an incident.
    for index in range(story.GPUS):
        clear_faults(home, simulated_uuid(index))


def _wait_for_engines(admin: Connection) -> None:
    """A box serves with one engine a pool, which the tenants' usual traffic would overload."""
    deadline = time.monotonic() + _ENGINES_SECONDS
    while time.monotonic() < deadline and any(
        pool.ready < min(pool.min_replicas, pool.target or 0) for pool in fleet.list_pools(admin)
    ):
        time.sleep(0.2)
