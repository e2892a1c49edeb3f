"""`box.pools` and `box.gpus`."""

from typing import Any

from appliance.client import fleet, gpus
from appliance.client.connection import Connection
from appliance.fleet.gpu_views import GpuView
from appliance.fleet.overview import PoolView
from appliance.fleet.pool_orders import NewPool, PoolChange, Restart
from appliance.fleet.reports import PoolReport
from appliance.library.arguments import order
from appliance.library.display import Collection, Listing


class Pools(Collection[PoolView]):
    def __init__(self, connection: Connection) -> None:
        self._box = connection

    def list(self) -> Listing[PoolView]:
        sizes = ("ready", "starting", "min_replicas", "max_replicas")
        shown = ("name", "version", "device", "tenant", *sizes, "trouble")
        return Listing(fleet.list_pools(self._box), shown)

    def __getitem__(self, name: str) -> PoolReport:
        return fleet.show_pool(self._box, name)

    def __contains__(self, name: str) -> bool:
        return any(pool.name == name for pool in self)

    def add(self, model: str, tenant: str, **sizes: int) -> PoolReport:
        """A dedicated pool. `sizes` are `min_replicas` and `max_replicas`."""
        return fleet.add_pool(self._box, order(NewPool, model=model, tenant=tenant, **sizes))

    def set(self, name: str, **change: Any) -> PoolReport:
        """`min_replicas`, `max_replicas`, `weight`, `schedule`, `profile`, `allow_downtime`."""
        return fleet.change_pool(self._box, name, order(PoolChange, **change))

    def restart(self, name: str, *, allow_downtime: bool = False) -> PoolReport:
        return fleet.restart_pool(self._box, name, Restart(allow_downtime=allow_downtime))

    def remove(self, name: str) -> None:
        fleet.remove_pool(self._box, name)


class Gpus(Collection[GpuView]):
    """A GPU is named by its index or its UUID."""

    def __init__(self, connection: Connection) -> None:
        self._box = connection

    def list(self) -> Listing[GpuView]:
        readings = ("reading.busy_percent", "reading.celsius", "reading.watts")
        shown = ("index", "name", "standing", "health", "pool", *readings, "troubles")
        return Listing(gpus.list_gpus(self._box).gpus, shown)

    def __getitem__(self, gpu: int | str) -> GpuView:
        return gpus.show_gpu(self._box, gpu)

    def __contains__(self, gpu: int | str) -> bool:
        name = str(gpu).lower()
        return any(
            name == each.uuid.lower() or (each.index is not None and name == str(each.index))
            for each in self
        )

    def cordon(self, gpu: int | str, reason: str | None = None) -> GpuView:
        return gpus.cordon_gpu(self._box, gpu, reason)

    def drain(self, gpu: int | str, reason: str | None = None) -> GpuView:
        return gpus.drain_gpu(self._box, gpu, reason)

    def uncordon(self, gpu: int | str) -> GpuView:
        return gpus.uncordon_gpu(self._box, gpu)
