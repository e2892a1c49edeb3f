"""The drilled box: its settings, its three models and its fifty tenants."""

import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from appliance import clock
from appliance.billing.money import parse_amount
from appliance.client.connection import Connection
from appliance.errors import Unavailable
from appliance.fleet.pool_changes import change_pool
from appliance.fleet.pool_orders import PoolChange
from appliance.host.preparation import prepare_box
from appliance.host.settings import load_settings
from appliance.registry.simulated_versions import simulated_version
from appliance.registry.versions import add_version, go_live
from appliance.simulator.models import CHAT, EMBED, VISION
from appliance.store.database import Store
from appliance.tenants.audit import Act
from bench.drill.books import ClientBooks
from bench.drill.injected_clock import InjectedClock
from bench.drill.small_disk import SmallDisk
from tests.support.box import Box

GPUS, TENANTS, WORKERS = 8, 50, 2
CHALLENGERS = ("second", "third")
# Small caches, and the desk's indexes of them, fill early and so are not taken for leaks.
_PROFILE = {"kv_cache_bytes": 2**33}
# Two GPUs stay free for rollouts.
_POOLS = {
    CHAT: PoolChange(min_replicas=3, max_replicas=4, profile=_PROFILE),
    VISION: PoolChange(min_replicas=2, max_replicas=2, profile=_PROFILE),
    EMBED: PoolChange(min_replicas=1, max_replicas=1),
}
_SETTINGS = f"""
[gateway]
workers = {WORKERS}
[engines]
# With the usual 30 s, kills this frequent are a crash loop, and the pool rightly gives up.
stable_seconds = 3
[isolation]
canary_seconds = 20
rotations_per_hour = 1000
[responses]
memory_bytes = {2**20}
[batches]
enabled = true
min_free_bytes = {2**24}
"""
_MODULE = re.compile(r" -m (appliance[\w.]*) (\S*)")
_KINDS = {
    "appliance.controller": "controller",
    "appliance.gateway": "gateway",
    "appliance.gateway.desk": "desk",
    "appliance.fleet.wrapper": "wrapper",
    "appliance.simulator.engine": "engine",
}
_ADMIN_PATIENCE_SECONDS = 60

Found = TypeVar("Found")


class Key(NamedTuple):
    id: str
    secret: str
    group: str


@dataclass
class Tenant:
    name: str
    terms: dict[str, Any]
    # It runs out between top-ups.
    is_poor: bool
    # The first can manage the others, and is never revoked.
    keys: list[Key]


class Stage:
    def __init__(self, folder: Path, disk: SmallDisk, marker: str) -> None:
        self.disk = disk
        self.clock = InjectedClock(folder / "clock-offset")
        # In every prompt, file name and piece of metadata.
        self.marker = marker
        self.books = ClientBooks()
        self.tenants: list[Tenant] = []
        self.stopping = threading.Event()
        self.box = Box(folder, *_POOLS, "--simulate", GPUS, settings=_SETTINGS, start_seconds=300)
        self.box.environment = self.clock.environment

    def start(self) -> None:
        home, act = self.box.home, Act("drill", clock.now())
        prepare_box(home, load_settings(home), list(_POOLS), GPUS, lambda _: None)
        with Store(home.store) as store:
            for name, change in _POOLS.items():
                change_pool(store, act, name, change)
            for version in CHALLENGERS:
                added = add_version(store, act, simulated_version(home, CHAT, version, _PROFILE))
                go_live(store, act, added.id, override_reason="a drill")
        self.box.start()
        for number in range(TENANTS):
            self._add_tenant(number)

    def admin(self, method: str, path: str, body: object = None, **query: str) -> Any:
        return self.admin_in_force(method, path, body, **query)[0]

    def admin_in_force(
        self, method: str, path: str, body: object = None, **query: str
    ) -> tuple[Any, bool]:
        """The answer, and whether the gateway has the change. Tries again through an outage."""
        deadline = time.monotonic() + _ADMIN_PATIENCE_SECONDS
        while True:
            try:
                with Connection(self.box.home) as line:
                    return line.call(method, path, object, body, **query), not line.gateway_lagging
            except Unavailable:
                if time.monotonic() > deadline or self.stopping.wait(0.5):
                    raise

    def add_key(self, tenant: Tenant, *scopes: str) -> Key:
        issued = self.admin("POST", f"/tenants/{tenant.name}/keys", {"scopes": scopes})
        group = tenant.name if tenant.terms.get("share_cache") else issued["id"]
        return Key(issued["id"], issued["key"], group)

    def top_up(self, tenant: Tenant, amount: str) -> None:
        """Its reference makes it count once, however often it has to be sent."""
        nano, before = parse_amount(amount), self.books.credit_nano[tenant.name]
        order = {"amount_nano": nano, "reference": f"{tenant.name}-after-{before}"}
        self.admin("POST", f"/tenants/{tenant.name}/top-ups", order)
        self.books.credit_nano[tenant.name] += nano

    def processes(self) -> dict[int, str]:
        """The kind of each process of this box, by pid. Any other is given by its arguments."""
        kinds = {pid: _kind(words) for pid, words in self.box.processes().items()}
        forks = [p for p, kind in kinds.items() if kind == kinds.get(_parent(p)) == "gateway"]
        return kinds | dict.fromkeys(forks, "worker")

    def wait_for(self, look: Callable[[], Found | None], what: str, seconds: float = 60) -> Found:
        deadline = time.monotonic() + seconds
        while not (found := look()):
            if time.monotonic() > deadline or self.stopping.wait(0.25):
                raise TimeoutError(f"waited {seconds:g} s in vain for {what}")
        return found

    def _add_tenant(self, number: int) -> None:
        terms: dict[str, Any] = {
            "tier": "reserved" if number % 10 == 4 else "shared",
            "share_cache": number % 3 == 0,
            "split_cache": "user" if number % 7 == 2 else "none",
            "always_usage": number % 8 == 5,
            "padded": number % 16 == 11,
            "early_429": number % 12 == 6,
            "rpm": 20 if number % 20 == 13 else None,
        }
        tenant = Tenant(f"tenant-{number:02}", terms, number % 10 == 8, [])
        self.admin("POST", "/tenants", {"name": tenant.name, **terms})
        self.top_up(tenant, "0.005" if tenant.is_poor else "100")
        tenant.keys += (
            self.add_key(tenant, "inference", "manage"),
            self.add_key(tenant, "inference"),
        )
        self.tenants.append(tenant)


def _kind(arguments: str) -> str:
    if module := _MODULE.search(arguments):
        return "up" if module.groups() == ("appliance", "up") else _KINDS.get(module[1], arguments)
    return arguments


def _parent(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    except (OSError, IndexError):
        return 0
