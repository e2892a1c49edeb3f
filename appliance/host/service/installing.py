"""`tokenbooth install`. Every step may be done twice, so an interrupted run is simply repeated."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from appliance import __version__, clock
from appliance.errors import Conflict, Unavailable
from appliance.fleet.overview import pool_views
from appliance.host.backup.freshness import expect_backups
from appliance.host.backup.swap import finish_restore
from appliance.host.cache_work import Progress
from appliance.host.certificates import check_certificate
from appliance.host.home import Home
from appliance.host.locks import Lock, is_held
from appliance.host.ports import check_admin_port, check_port
from appliance.host.private_files import write_private
from appliance.host.readiness import waiting_for
from appliance.host.running import any_desk_lives, keep_good_settings, starting_settings
from appliance.host.service import folders, releases, units
from appliance.host.service.identity import as_root, as_service_user
from appliance.host.service.layout import ANALYSTS, CONTROLLER, ENGINE_USER, TARGET, USER, Layout
from appliance.host.service.own_copy import needed_libraries
from appliance.host.service.steps import run_step
from appliance.host.settings import load_settings
from appliance.host.settings_template import commented_settings
from appliance.host.systemctl import last_words, systemctl, unit_property
from appliance.store.database import Store
from appliance.tenants.first_run import first_tenant
from appliance.tenants.salts import make_master_secret

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Wishes:
    models: tuple[str, ...] = ()
    simulate: int | None = None
    port: int | None = None
    extras: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    what: str
    do: Callable[[], None]


class Serving(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    models: list[str]
    simulated: bool
    # Set on the run that made the first tenant.
    tenant: str | None = None
    key: str | None = None


class Installation:
    def __init__(self, layout: Layout, wishes: Wishes, progress: Progress) -> None:
        self._layout = layout
        self._wishes = wishes
        self._progress = progress
        self.serving: Serving | None = None

    def steps(self) -> list[Step]:
        layout, wishes = self._layout, self._wishes
        home, current = layout.home, releases.release_at(layout.current)
        application = (
            f"Keep release {current.label}, which `tokenbooth upgrade` changes"
            if current
            else f"Copy Tokenbooth {__version__} and its libraries to {layout.application}"
        )
        served = ", ".join(wishes.models) or "the live models, or one that suits the machine"
        engines = (
            f"Make the store, and {wishes.simulate} simulated GPUs"
            if wishes.simulate
            else f"Make the store, and fetch vLLM and the weights of {served}"
        )
        files = [
            Step(application, self._copy_application),
            Step(
                f"Write the units, a nightly backup timer, a polkit rule and {layout.command}",
                self._write_units,
            ),
            Step(f"Make {home.root}, {layout.cache} and {layout.backups}", self._make_folders),
            Step(f"Write the master secret and {home.settings}, if missing", self._write_own_files),
        ]
        if layout.is_staged:
            return [*files, Step("Have the service start at boot", lambda: units.enable(layout))]
        users = f"Make the users {USER} and {ENGINE_USER}, and the group {ANALYSTS}"
        return [
            *files[:2],
            Step(users, lambda: folders.make_users(layout)),
            *files[2:],
            Step(engines, self._prepare),
            Step("Start the service, now and at boot, and wait until it serves", self._start),
        ]

    def check(self) -> None:
        """Before anything is changed."""
        layout, wishes, home = self._layout, self._wishes, self._layout.home
        if releases.release_at(layout.current) is None:
            releases.service_python()
            needed_libraries(wishes.extras)
        port = starting_settings(home).gateway.port
        if home.settings.exists() and wishes.port not in (None, port):
            raise Conflict(f"The port is {port} already. Change it in {home.settings}.")
        if layout.is_staged:
            return
        _require_systemd()
        if is_held(home.lock("up")):
            raise Conflict(f"`tokenbooth up` is running in {home.root}. Stop it first.")
        if not _is_running(home):
            check_port(wishes.port or port, starting_settings(home).network.address)

    def _copy_application(self) -> None:
        layout = self._layout
        if releases.release_at(layout.current) is None:
            release = releases.copy_release(layout, self._wishes.extras, self._progress)
            units.point(layout.current, Path("releases", Path(release.folder).name))
            releases.prune(layout)

    def _write_units(self) -> None:
        """An installed release has its own, which may be later than ours."""
        files = units.system_files(self._layout)
        if self._layout.previous.exists():
            files = {path: content for path, content in files.items() if not path.exists()}
        units.write_system_files(files)

    def _make_folders(self) -> None:
        folders.make_folders(self._layout)

    def _write_own_files(self) -> None:
        home = self._layout.home
        if not (home.store.exists() or home.master_secret.exists()):
            make_master_secret(home.master_secret)
        if not home.settings.exists():
            write_private(home.settings, commented_settings(self._wishes.port).encode())
        if not self._layout.is_staged:
            folders.seal(home)

    def _prepare(self) -> None:
        release, wishes = releases.release_at(self._layout.current), self._wishes
        assert release is not None
        run_step(release, "prepare", str(wishes.simulate or 0), *wishes.models)
        # A restore that it finished has brought files of its own.
        folders.make_folders(self._layout)
        folders.seal(self._layout.home)

    def _start(self) -> None:
        layout, home = self._layout, self._layout.home
        units.enable(layout)
        systemctl("daemon-reload")
        services = [CONTROLLER, units.gateways(layout)[-1].name]
        systemctl("start", "--no-block", TARGET, *services)
        restarts = {unit: unit_property(unit, "NRestarts") for unit in services}
        with as_service_user(), Store(home.store) as store:
            settings = starting_settings(home)
            url = settings.network.local_url(settings.gateway.port)
            while awaited := waiting_for(home, store, url):
                self._progress(awaited)
                time.sleep(_POLL_SECONDS)
                with as_root():
                    for unit, count in restarts.items():
                        if unit_property(unit, "NRestarts") != count:
                            raise Unavailable(f"{unit} did not start. {last_words(unit)}")
            first, pools = first_tenant(store, clock.now()), pool_views(store)
        self.serving = Serving(
            url=url,
            models=list(dict.fromkeys(pool.model for pool in pools)),
            simulated=any(pool.device == "simulated" for pool in pools),
            tenant=first.name if first else None,
            key=first.key if first else None,
        )


def prepare_home(
    home: Home, models: list[str], simulate: int | None, progress: Progress, say: Progress
) -> None:
    """What `up` does before it starts a process. Run it as the service's user."""
    from appliance.host.preparation import prepare_box
    from appliance.simulator.gpus import SimulatedGpus, is_simulated

    # Unlike `up`, a second install need not be told again.
    simulated = len(SimulatedGpus(home).inventory()) if is_simulated(home) else None
    if _is_running(home):
        with Store(home.store) as store:
            others = set(models) - {pool.model for pool in pool_views(store)}
        if others or simulate not in (None, simulated):
            raise Conflict(
                "The service is running, with other models or GPUs. Add a model with "
                f"`tokenbooth model add`, or run `systemctl stop {TARGET}` and install again."
            )
        return
    with Lock.wait(home.lock("up")):
        finish_restore(home)
        settings = load_settings(home)
        check_certificate(home, settings.network)
        check_admin_port(settings.network)
        prepare_box(home, settings, models, simulate or simulated, progress, say=say)
    keep_good_settings(home)
    expect_backups(home)


def _is_running(home: Home) -> bool:
    return is_held(home.lock("controller")) or any_desk_lives(home)


def _require_systemd() -> None:
    if not Path("/run/systemd/system").is_dir():
        raise Unavailable(
            "This machine is not running systemd. Use `tokenbooth up`, or stage with --root DIR."
        )
    fix = "On Debian 12 or Ubuntu 24.04 and later: apt install polkitd"
    if not shutil.which("pkaction", path=os.defpath):
        raise Unavailable(f"The controller needs polkit to start engines. {fix}")
    said = subprocess.run(["pkaction", "--version"], capture_output=True, text=True).stdout
    if said.strip().endswith(" 0.105"):
        raise Unavailable(f"polkit 0.105 cannot read the rule that starts engines. {fix}")
