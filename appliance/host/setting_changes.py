"""How a settings file differs from what the box runs with, and what each change needs."""

from typing import Any, Literal

import msgspec

from appliance.billing.currency import check_currency
from appliance.errors import Conflict
from appliance.host.certificates import check_certificate
from appliance.host.home import Home
from appliance.host.locks import is_held
from appliance.host.running import any_desk_lives, good_settings
from appliance.host.service.layout import is_service
from appliance.host.settings import Settings, running_settings
from appliance.observe.desks import live_desks
from appliance.store.database import Store

# `more`: a restart is not enough, and the note says what is.
Need = Literal["nothing", "restart", "more"]

_READ_AT_EACH_BACKUP = ("folder", "keep", "copy_command", "copy_seconds")
# The gateway's unit is killed 60 s after it is told to stop, and its last commit takes up to 15.
_LONGEST_SERVICE_DRAIN = 45
_NOTES = {
    "rollouts.": "A rollout that is under way keeps its own.",
    "gateway.max_body_bytes": "Change a proxy's limit with it.",
    "deadlines.total_seconds": "Keep a proxy's read timeout above it.",
}


class Change(msgspec.Struct, frozen=True):
    setting: str
    running: Any
    new: Any
    needs: Need
    note: str | None


def flattened(section: msgspec.Struct, prefix: str = "") -> dict[str, Any]:
    """By dotted name, such as `limits.shared.rpm`."""
    values: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(section).items():
        is_table = isinstance(value, msgspec.Struct)
        values |= flattened(value, f"{prefix}{name}.") if is_table else {prefix + name: value}
    return values


def in_force(home: Home) -> Settings | None:
    """None while the box is stopped."""
    if is_held(home.lock("up")) and (home.run / "settings.json").exists():
        try:
            return running_settings(home)
        except msgspec.ValidationError as error:
            raise Conflict(
                "The running box is of another release. Use its `tokenbooth`, or start `up` again."
            ) from error
    return good_settings(home) if any_desk_lives(home) else None


def check_usable(home: Home, settings: Settings) -> None:
    """What a start would refuse in a file that is well formed. It changes nothing."""
    check_certificate(home, settings.network)
    if home.store.exists():
        with Store(home.store) as store:
            check_currency(store, settings.billing.currency)


def changes(home: Home, running: Settings, new: Settings) -> list[Change]:
    before = flattened(running)
    return [
        Change(name, before[name], value, *_need(home, running, name, value))
        for name, value in flattened(new).items()
        if value != before[name]
    ]


def _need(home: Home, running: Settings, name: str, value: Any) -> tuple[Need, str | None]:
    section, _, key = name.partition(".")
    if section == "backups" and key in _READ_AT_EACH_BACKUP:
        return "nothing", "The timer's next backup reads it."
    if name == "gateway.port" and _port_is_overridden(home, running):
        return "more", "`up --port` wins. Stop `up`, and start it without that."
    if is_service(home):
        if name == "gateway.drain_seconds" and value > _LONGEST_SERVICE_DRAIN:
            edit = "`sudo systemctl edit tokenbooth-gateway@`"
            return "more", f"First set TimeoutStopSec={value + 15:.0f} with {edit}, then restart."
        if name == "network.admin_port" and value is not None and value < 1024:
            return "more", "The controller may not listen below port 1024. Choose another."
    return "restart", next((note for start, note in _NOTES.items() if name.startswith(start)), None)


def _port_is_overridden(home: Home, running: Settings) -> bool:
    with Store(home.store) as store:
        desks = live_desks(store, home)
    return bool(desks) and not desks[-1].url.endswith(f":{running.gateway.port}")
