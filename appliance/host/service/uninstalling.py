"""`tokenbooth uninstall`."""

import os
import shutil
import subprocess
from pathlib import Path

from appliance.host.service import units
from appliance.host.service.installing import Step
from appliance.host.service.layout import ANALYSTS, ENGINE_USER, GATEWAY_GROUP, USER, Layout
from appliance.host.systemctl import systemctl


def data_folders(layout: Layout) -> list[Path]:
    return [layout.home.root, layout.cache, layout.etc]


def has_anything(layout: Layout, *, purge: bool) -> bool:
    paths = [*units.system_files(layout), layout.application, *data_folders(layout) * purge]
    return any(map(os.path.lexists, paths))


def steps(layout: Layout, *, purge: bool) -> list[Step]:
    """The application goes last, so that an interrupted run can be repeated."""
    live, data = not layout.is_staged, ", ".join(map(str, data_folders(layout)))
    wanted = [
        (live, "Drain and stop the service and its engines", _stop),
        (True, "Remove the units, the timer and the polkit rule", lambda: _remove_units(layout)),
        (purge, f"Delete {data}: the books, keys, secret and weights", lambda: _purge(layout)),
        (purge and live, "Remove the users and groups", lambda: _remove_users(layout)),
        (True, f"Remove {layout.application} and {layout.command}", lambda: _remove_code(layout)),
    ]
    return [Step(what, do) for applies, what, do in wanted if applies]


def _stop() -> None:
    if Path("/run/systemd/system").is_dir():
        # Patterns, for which a missing unit is no error. One call would stop them all at once.
        for pattern in ("tokenbooth-gateway@*", "tokenbooth-controller*", "tokenbooth*"):
            systemctl("stop", pattern)


def _remove_units(layout: Layout) -> None:
    shutil.rmtree(layout.wanted, ignore_errors=True)
    for path in {*units.system_files(layout), layout.at_boot} - {layout.command}:
        path.unlink(missing_ok=True)
    if not layout.is_staged and Path("/run/systemd/system").is_dir():
        systemctl("daemon-reload")
        systemctl("reset-failed", "tokenbooth-*")


def _purge(layout: Layout) -> None:
    """The backups stay, and so does the passphrase that opens their secrets."""
    for folder in filter(Path.exists, data_folders(layout)):
        for path in {*folder.iterdir()} - {layout.etc / "backup.passphrase"}:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        if not (folder.is_mount() or any(folder.iterdir())):
            folder.rmdir()


def _remove_users(layout: Layout) -> None:
    # Or the next user to get that number would own the backups.
    for path in (layout.backups, *layout.backups.rglob("*")) if layout.backups.exists() else ():
        os.chown(path, 0, 0, follow_symlinks=False)
    for user in (USER, ENGINE_USER):
        subprocess.run(["userdel", user], capture_output=True, check=False)
    for group in (USER, ENGINE_USER, GATEWAY_GROUP, ANALYSTS):
        subprocess.run(["groupdel", group], capture_output=True, check=False)


def _remove_code(layout: Layout) -> None:
    layout.command.unlink(missing_ok=True)
    if layout.application.exists():
        shutil.rmtree(layout.application)
