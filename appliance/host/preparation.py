"""Everything that `up` does before it starts a process. A second run reuses all of it."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from appliance import clock
from appliance.billing.currency import fix_currency
from appliance.errors import Conflict, Unavailable
from appliance.fleet.gpus import Gpu, discover_gpus
from appliance.host.cache_work import Progress
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.host.served_models import ServedModels
from appliance.host.settings import Settings, load_settings
from appliance.registry.claims import adding_to_cache
from appliance.simulator.gpus import set_simulated_gpus
from appliance.store.database import Store
from appliance.store.migrations import migrate
from appliance.tenants.first_run import ensure_first_operator
from appliance.tenants.salts import check_master_secret, credential, make_master_secret

Device = Literal["gpu", "cpu", "simulated"]

_LEAST_FREE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Prepared:
    device: Device
    gpus: list[Gpu]
    models: list[str]
    embedding_models: list[str]


def prepare_box(
    home: Home,
    settings: Settings,
    names: Sequence[str],
    simulate: int | None,
    progress: Progress,
    *,
    replace: bool = False,
    say: Callable[[str], None] | None = None,
) -> Prepared:
    """Call it while holding the home's `up` lock. `say` gets lines that are to stay in view."""
    if not simulate and home.demo_keys.exists():
        raise Conflict(f"{home.root} holds a demo's invented books. Choose another with --home.")
    with Lock.wait(home.lock("store")):
        _prepare_store(home, settings)
    set_simulated_gpus(home, simulate)
    progress("Looking for GPUs")
    gpus = discover_gpus(home)
    device: Device = "simulated" if simulate else "gpu" if gpus else "cpu"
    with Store(home.store) as store, nullcontext() if simulate else adding_to_cache(home):
        models = ServedModels(home, store, device, gpus, progress, say or progress)
        served = models.prepare(names, replace=replace)
        return Prepared(device, gpus, served, models.that_embed(served))


def ensure_store(home: Home) -> None:
    """For a command that can come before the first `up`."""
    if not home.store.exists():
        home.prepare()
        with Lock.wait(home.lock("store")):
            _prepare_store(home, load_settings(home))


def _prepare_store(home: Home, settings: Settings) -> None:
    free = shutil.disk_usage(home.root).free
    if free < _LEAST_FREE_BYTES:
        raise Unavailable(
            f"The disk that holds {home.root} is full ({free // 2**20} MB free). "
            "Free some space, or choose another folder with --home."
        )
    if not (home.store.exists() or home.master_secret.exists() or credential()):
        make_master_secret(home.master_secret)
    check_master_secret(home.master_secret)
    migrate(home.store)
    with Store(home.store) as store:
        fix_currency(store, settings.billing.currency)
        ensure_first_operator(store, home, clock.now())
