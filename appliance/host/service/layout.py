"""Where an installed box keeps what. The units in `systemd/` name the same paths."""

from dataclasses import dataclass
from pathlib import Path

from appliance.errors import Conflict
from appliance.host.home import Home

USER = "tokenbooth"
ENGINE_USER = "tokenbooth-engine"
GATEWAY_GROUP = "tokenbooth-gateway"
ANALYSTS = "tokenbooth-analysts"

TARGET = "tokenbooth.target"
CONTROLLER = "tokenbooth-controller.service"
GATEWAY_TEMPLATE = "tokenbooth-gateway@.service"


@dataclass(frozen=True)
class Layout:
    """`root` is another folder than / only for staging."""

    root: Path = Path("/")

    @property
    def is_staged(self) -> bool:
        return self.root != Path("/")

    @property
    def home(self) -> Home:
        return Home((self.root / "var/lib/tokenbooth").resolve())

    @property
    def cache(self) -> Path:
        return (self.root / "var/cache/tokenbooth").resolve()

    @property
    def backups(self) -> Path:
        return (self.root / "var/backups/tokenbooth").resolve()

    @property
    def etc(self) -> Path:
        return self.root / "etc/tokenbooth"

    @property
    def application(self) -> Path:
        return self.root / "opt/tokenbooth"

    @property
    def releases(self) -> Path:
        return self.application / "releases"

    @property
    def current(self) -> Path:
        return self.application / "current"

    @property
    def previous(self) -> Path:
        return self.application / "previous"

    @property
    def command(self) -> Path:
        return self.root / "usr/local/bin/tokenbooth"

    @property
    def units(self) -> Path:
        return self.root / "etc/systemd/system"

    @property
    def wanted(self) -> Path:
        return self.units / f"{TARGET}.wants"

    @property
    def at_boot(self) -> Path:
        return self.units / "multi-user.target.wants" / TARGET

    @property
    def polkit_rule(self) -> Path:
        return self.root / "etc/polkit-1/rules.d/50-tokenbooth.rules"

    @property
    def users(self) -> Path:
        return self.root / "etc/sysusers.d/tokenbooth.conf"

    @property
    def is_installed(self) -> bool:
        return self.current.exists() and (self.units / TARGET).exists()

    def require_installed(self) -> None:
        if not self.is_installed:
            raise Conflict(
                "The service is not installed. Run `sudo tokenbooth install`. A box under "
                "`up` takes up new code with `tokenbooth restart`."
            )


def is_service(home: Home) -> bool:
    return Layout().is_installed and home == Layout().home
