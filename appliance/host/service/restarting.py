"""A restart under systemd. Call it as root."""

import contextlib

from appliance.errors import TokenboothError, Unavailable
from appliance.host.cache_work import Progress
from appliance.host.ports import check_admin_port, check_port
from appliance.host.restarts import Restarted, record_restart, settings_for_restart, wait_for_desk
from appliance.host.running import good_settings, keep_good_settings
from appliance.host.service import units
from appliance.host.service.folders import seal
from appliance.host.service.identity import as_service_user
from appliance.host.service.layout import CONTROLLER, TARGET, Layout
from appliance.host.settings import Settings
from appliance.host.systemctl import last_words, main_pid, systemctl
from appliance.store.database import Store


def restart_service(layout: Layout, progress: Progress) -> Restarted:
    home = layout.home
    seal(home)
    with as_service_user():
        _check_new_ports(settings_for_restart(home), good_settings(home))
    progress("Starting a new gateway")
    gateway_pid = _replace_gateway(layout)
    progress("Restarting the controller")
    try:
        systemctl("restart", CONTROLLER)
    except Unavailable as error:
        raise Unavailable(f"The controller did not start. {last_words(CONTROLLER)}") from error
    # For a service that had been stopped.
    systemctl("start", TARGET)
    controller_pid = main_pid(CONTROLLER)
    with as_service_user(), Store(home.store) as store:
        keep_good_settings(home)
        desk = wait_for_desk(home, store, gateway_pid, lambda: None)
        return record_restart(store, desk, controller_pid)


def _check_new_ports(settings: Settings, earlier: Settings | None) -> None:
    if earlier is None:
        return
    if settings.gateway.port != earlier.gateway.port:
        check_port(settings.gateway.port, settings.network.address, "`port` under [gateway]")
    if settings.network.admin_port != earlier.network.admin_port:
        check_admin_port(settings.network)


def _replace_gateway(layout: Layout) -> int:
    earlier, new = units.gateways(layout), units.add_gateway(layout)
    try:
        systemctl("daemon-reload")
        systemctl("start", new.name)
    except Unavailable as error:
        new.unlink()
        with contextlib.suppress(TokenboothError):
            systemctl("stop", new.name)
            systemctl("reset-failed", new.name)
        systemctl("daemon-reload")
        raise Unavailable(
            f"The new gateway did not start, and the running one stays. {last_words(new.name)}"
        ) from error
    for link in earlier:
        link.unlink()
    systemctl("daemon-reload")
    return main_pid(new.name) or 0
