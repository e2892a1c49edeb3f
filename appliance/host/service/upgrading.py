"""`tokenbooth upgrade`: another release takes over as in a restart. Call it as root."""

import time
from pathlib import Path

import msgspec

from appliance import clock
from appliance.errors import Conflict, Invalid, NotFound, Unavailable
from appliance.fleet.pool_rows import enabled_pools
from appliance.host.backup.scheduled import back_up
from appliance.host.cache_work import Progress
from appliance.host.engine_environments import ensure_environment
from appliance.host.home import Home
from appliance.host.readiness import answers
from appliance.host.restarts import Restarted, settings_for_restart
from appliance.host.service import folders, releases, units
from appliance.host.service.identity import as_service_user
from appliance.host.service.layout import CONTROLLER, Layout
from appliance.host.service.releases import Release
from appliance.host.service.restarting import restart_service
from appliance.host.service.steps import run_step
from appliance.host.settings import load_settings
from appliance.host.systemctl import systemctl, unit_property
from appliance.host.user_files import typed_path
from appliance.observe.desks import live_desks
from appliance.store.database import Store
from appliance.tenants import audit

_READY_SECONDS = 10.0


class Upgraded(Restarted, frozen=True, kw_only=True):
    release: Release
    previous: Release
    # None for a rollback, which leaves the store as it is.
    backup: str | None


def checked_source(source: str) -> str:
    """As pip is to get it."""
    path = typed_path(source)
    if not source.strip() or source.startswith("-"):
        raise Invalid("Name a wheel, a folder, a git+ URL or a requirement like tokenbooth==1.2.")
    if path.exists():
        return str(path)
    if "://" not in source and ("/" in source or source.endswith((".whl", ".tar.gz"))):
        raise NotFound(f"There is no file or folder {source}. Check the path.")
    return source


def upgrade(layout: Layout, source: str, progress: Progress) -> Upgraded:
    home, current = layout.home, _current(layout)
    with as_service_user():
        settings = load_settings(home)
    new = releases.fetch_release(layout, current, source, progress)
    progress("Backing up")
    with as_service_user():
        backup = back_up(home, settings.backups, None)
    return _move(layout, current, new, str(backup), progress)


def roll_back(layout: Layout, progress: Progress) -> Upgraded:
    current, previous = _current(layout), releases.release_at(layout.previous)
    if previous is None or previous == current:
        raise Conflict("There is no earlier release to go back to: this box was never upgraded.")
    return _move(layout, current, previous, None, progress)


def activate(layout: Layout, own_folder: Path, progress: Progress) -> Restarted:
    """Run by the release that is to serve."""
    progress("Checking the settings, and migrating the store")
    with as_service_user():
        settings_for_restart(layout.home)
        _install_engines(layout.home, progress)
    units.write_system_files(units.system_files(layout))
    folders.make_users(layout)
    folders.make_folders(layout)
    units.point(layout.current, Path("releases", own_folder.name))
    return restart_service(layout, progress)


def _install_engines(home: Home, progress: Progress) -> None:
    """An engine's environment is named by the release's pins, so a new release may need its own."""
    with Store(home.store) as store:
        pools = enabled_pools(store)
    for pool in pools:
        if pool.device != "simulated":
            ensure_environment(pool.manifest.engine_version, pool.device, progress)


def _current(layout: Layout) -> Release:
    layout.require_installed()
    if (current := releases.release_at(layout.current)) is None:
        raise Conflict(f"{layout.current} is damaged. Run `tokenbooth install` again.")
    return current


def _require_ready(url: str) -> None:
    deadline = time.monotonic() + _READY_SECONDS
    while not answers(url):
        if time.monotonic() > deadline:
            raise Unavailable("The new gateway started, but found no pool that it can serve.")
        time.sleep(0.25)


def _move(
    layout: Layout, old: Release, new: Release, backup: str | None, progress: Progress
) -> Upgraded:
    files = {path: path.read_bytes() for path in units.system_files(layout) if path.exists()}
    gateways, way_back = units.gateways(layout), layout.previous.resolve()
    controller = unit_property(CONTROLLER, "InvocationID")
    with as_service_user(), Store(layout.home.store) as store:
        was_ready = any(answers(desk.url) for desk in live_desks(store, layout.home)[-1:])
    # First, so that `--rollback` works after a power cut in the middle.
    units.point(layout.previous, Path("releases", Path(old.folder).name))
    try:
        done = msgspec.json.decode(run_step(new, "activate"), type=Restarted)
        if was_ready:
            _require_ready(done.url)
    except (Unavailable, KeyboardInterrupt) as error:
        progress("Going back to the release that was serving")
        units.point(layout.current, layout.previous.readlink())
        layout.previous.unlink()
        if way_back.name != layout.previous.name:
            units.point(layout.previous, Path("releases", way_back.name))
        units.write_system_files(files)
        systemctl("daemon-reload")
        if (units.gateways(layout), unit_property(CONTROLLER, "InvocationID")) != (
            gateways,
            controller,
        ):
            run_step(old, "activate")
        if isinstance(error, KeyboardInterrupt):
            raise
        raise Unavailable(f"Release {old.label} still serves. {error}") from error
    finally:
        releases.prune(layout)
    with as_service_user(), Store(layout.home.store) as store, store.write():
        act, action = audit.Act(audit.BOX, clock.now()), "box.upgrade" if backup else "box.rollback"
        audit.record(store, act, action, "box", old, new)
    return Upgraded(**msgspec.structs.asdict(done), release=new, previous=old, backup=backup)
