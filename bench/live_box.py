"""A real `up --simulate` box whose one pool has a fixed size and shape from its first start."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from appliance import clock
from appliance.fleet.pool_changes import change_pool
from appliance.fleet.pool_orders import PoolChange
from appliance.host.preparation import prepare_box
from appliance.host.settings import load_settings
from appliance.store.database import Store
from appliance.tenants.audit import Act
from tests.support.box import Box

MODEL = "sim-chat"
# Terms for a tenant whose own caps must not get in the way of what is measured.
UNCAPPED: dict[str, Any] = {"rpm": 10**7, "tpm": 10**11, "streams": 10**5}


@contextmanager
def fixed_box(
    engines: int, *, spare_gpus: int = 0, settings: str = "", **profile: int
) -> Iterator[Any]:
    """As after `tokenbooth pool set`, with no roll of the engines to wait for."""
    gpus = engines + spare_gpus
    with tempfile.TemporaryDirectory(prefix="live-") as folder:
        box = Box(folder, "sim-chat", "--simulate", gpus, settings=settings)
        prepare_box(box.home, load_settings(box.home), [MODEL], gpus, lambda _: None)
        change = PoolChange(min_replicas=engines, max_replicas=engines, profile=dict(profile))
        with Store(box.home.store) as store:
            change_pool(store, Act("bench", clock.now()), MODEL, change)
        with box:
            yield box
