"""What the box's processes start from, and where they find each other."""

import logging
import os

from appliance.errors import Invalid, NotFound
from appliance.host.home import Home
from appliance.host.locks import is_held
from appliance.host.private_files import write_private
from appliance.host.settings import Settings, running_settings
from appliance.host.toml_files import read_toml
from appliance.observe.desks import desk_lock_name
from appliance.store.database import Store

log = logging.getLogger(__name__)

# The exit status of a gateway that another has taken over from. It is not to be started again.
REPLACED = 75

_CORES_A_WORKER = 4
_MOST_DEFAULT_WORKERS = 16


def starting_settings(home: Home) -> Settings:
    """A half-made edit must not keep a service down after a crash or a reboot."""
    try:
        return running_settings(home)
    except Invalid as mistake:
        if (kept := good_settings(home)) is None:
            raise
        log.warning("%s Starting with the settings of the last restart.", mistake)
        return kept


def good_settings(home: Home) -> Settings | None:
    """Those of a service's last install or restart, if this release can read them."""
    try:
        return read_toml(home.run / "good-settings.toml", Settings)
    except (NotFound, Invalid):
        return None


def keep_good_settings(home: Home) -> None:
    """For `starting_settings`. Call it once the box has started with the file as it is."""
    content = home.settings.read_bytes() if home.settings.exists() else b""
    write_private(home.run / "good-settings.toml", content)


def worker_count(home: Home, settings: Settings) -> int:
    """One for each GPU, as far as the cores go. Each engine needs a few cores of its own."""
    with Store(home.store) as store:
        gpus: int = store.value("SELECT json_array_length(gpus) FROM served_on") or 0
    by_cores = len(os.sched_getaffinity(0)) // _CORES_A_WORKER
    return settings.gateway.workers or max(1, min(gpus, by_cores, _MOST_DEFAULT_WORKERS))


def any_desk_lives(home: Home) -> bool:
    return any(map(is_held, home.run.glob(home.lock(desk_lock_name("*")).name)))


def retiring_seconds(settings: Settings) -> float:
    """How long a replaced gateway may stay: a stream, and then the one request that it passes on
    for each connection that was kept alive."""
    return 2 * settings.deadlines.total_seconds + 60
