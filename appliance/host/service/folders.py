"""The service's users and folders, and who may open what."""

import grp
import os
import pwd
import subprocess
from pathlib import Path
from typing import NamedTuple

from appliance.errors import Unavailable
from appliance.host.home import Home
from appliance.host.service.layout import ANALYSTS, ENGINE_USER, USER, Layout


class Folder(NamedTuple):
    path: Path
    mode: int
    user: str
    group: str


def folders(layout: Layout) -> list[Folder]:
    """What is made in a folder with the set-group bit gets that folder's group."""
    home = layout.home
    return [
        # Analysts may pass through it, and not list it.
        Folder(home.root, 0o710, USER, ANALYSTS),
        Folder(home.usage, 0o2750, USER, ANALYSTS),
        Folder(home.logs, 0o700, USER, USER),
        Folder(home.run, 0o700, USER, USER),
        Folder(home.run / "sockets", 0o2700, USER, ENGINE_USER),
        Folder(home.run / "engines", 0o2700, USER, ENGINE_USER),
        Folder(home.root / "adapters", 0o2750, USER, ENGINE_USER),
        Folder(home.root / "simulated", 0o2750, USER, ENGINE_USER),
        Folder(layout.cache, 0o2750, USER, ENGINE_USER),
        Folder(layout.cache / "engine-home", 0o700, ENGINE_USER, ENGINE_USER),
        Folder(layout.cache / "operator-home", 0o700, USER, USER),
        Folder(layout.backups, 0o700, USER, USER),
        Folder(layout.etc, 0o755, "root", "root"),
        Folder(layout.etc / "tls", 0o2750, "root", USER),
    ]


def make_users(layout: Layout) -> None:
    done = subprocess.run(["systemd-sysusers", layout.users], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"The users could not be made: {done.stderr.strip()[-200:]}")


def make_folders(layout: Layout) -> None:
    """A staged tree gets no owners, since the users are made on the server."""
    for folder in folders(layout):
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        folder.path.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not layout.is_staged:
                _hand_over(descriptor, folder)
            os.fchmod(descriptor, folder.mode)
        finally:
            os.close(descriptor)


def seal(home: Home) -> None:
    """The secret is root's, and reaches the gateway only as a credential. An editor may have left
    the settings to root, or open to analysts."""
    for secret in home.root.glob(f"{home.master_secret.name}*"):
        os.chown(secret, 0, 0, follow_symlinks=False)
    if home.settings.is_file() and not home.settings.is_symlink():
        os.chown(home.settings, pwd.getpwnam(USER).pw_uid, -1, follow_symlinks=False)
        home.settings.chmod(0o600)


def _hand_over(descriptor: int, folder: Folder) -> None:
    """With all that is in it, if it came from a staged tree, a restore or another user."""
    user, group = pwd.getpwnam(folder.user).pw_uid, grp.getgrnam(folder.group).gr_gid
    about = os.fstat(descriptor)
    if (about.st_uid, about.st_gid) == (user, group) and not _holds_roots_store(descriptor):
        return
    shared = bool(folder.mode & 0o2000)
    for _, inner, files, parent in os.fwalk(dir_fd=descriptor):
        for name in (*inner, *files):
            os.chown(name, user, group if shared else -1, dir_fd=parent, follow_symlinks=False)
        if shared:
            os.fchmod(parent, folder.mode)
    os.fchown(descriptor, user, group)


def _holds_roots_store(descriptor: int) -> bool:
    """As after root has restored a backup into the home of an uninstalled service."""
    try:
        return os.stat(Home(Path()).store, dir_fd=descriptor, follow_symlinks=False).st_uid == 0
    except FileNotFoundError:
        return False
