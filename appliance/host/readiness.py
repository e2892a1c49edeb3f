"""Whether a box that is starting serves yet."""

import httpx

from appliance.errors import Unavailable
from appliance.fleet import maintenance
from appliance.fleet.overview import engine_views, pool_views
from appliance.host.home import Home
from appliance.observe.desks import live_desks
from appliance.store.database import Store


def waiting_for(home: Home, store: Store, url: str) -> str | None:
    """What is still awaited, or None. Raises when no pool will ever serve."""
    # In maintenance no engine runs, and only the gateway is awaited.
    is_open = not maintenance.is_closed(store)
    pools, engines = (pool_views(store), engine_views(store)) if is_open else ([], [])
    coming = [engine for engine in engines if engine.state in ("starting", "warming")]
    lacking = [pool for pool in pools if pool.min_replicas and not pool.ready]
    stuck = [pool for pool in lacking if pool.failed or pool.target == 0]
    if stuck and len(stuck) == len(pools):
        raise Unavailable(f"{stuck[0].model} could not be started: {stuck[0].trouble}")
    if len(lacking) > len(stuck):
        if not coming:
            return "Starting engines"
        first = coming[0]
        return f"Starting engine {first.id}" + (f": {first.detail}" if first.detail else "")
    # With no live model it cannot be ready, and must still start so that one can be gated.
    check = "ready" if pools else "live"
    admits = home.admin_socket.exists() and live_desks(store, home)
    if not (admits and answers(url, check)):
        return "Starting the gateway"
    return None


def answers(url: str, check: str = "ready") -> bool:
    try:
        return httpx.get(f"{url}/health/{check}", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
