"""Exchanges a home's files for restored ones, so that an interruption never leaves a mixture.

    restore.draft/new/   being unpacked and checked; the home is untouched
    restore.ready/old/   the restore is decided, and the home's files are moving in here
    restore.ready/new/   `old` has become `replaced-*`, and these are moving into the home

The folders say how far it has come, so `finish_restore` can take it up from any point.
"""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from appliance import clock
from appliance.analytics.folder import share
from appliance.host.home import Home
from appliance.host.private_files import sync
from appliance.isolation.signing import key_path

ASIDE_PREFIX = "replaced-"
DRAFT, READY = "restore.draft", "restore.ready"


def plain_files(home: Home) -> list[Path]:
    """Not all of `models`, where an operator may keep weights too."""
    return [path for path in (home.settings, *home.models.glob("[!.]*.toml")) if path.is_file()]


def replaced_files(home: Home) -> list[Path]:
    """A log left beside another store would be replayed into it, so it goes with its own."""
    store = [Path(f"{home.store}{ending}") for ending in ("", "-wal", "-shm", "-journal")]
    secrets = [home.master_secret, home.admin_token, key_path(home)]
    # Not the folder itself, which can be a link or a mount and has the analysts' group.
    files = [*store, *secrets, *plain_files(home), *sorted(home.usage.glob("[!.]*"))]
    return [path for path in files if os.path.lexists(path)]


@contextmanager
def draft(home: Home) -> Iterator[Home]:
    """An empty home to fill. It is deleted afterwards unless `commit` was called."""
    folder = home.root / DRAFT
    shutil.rmtree(folder, ignore_errors=True)
    try:
        for made in (folder, folder / "new", folder / "old"):
            made.mkdir(mode=0o700)
        yield Home(folder / "new")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def commit(home: Home) -> Path | None:
    """Returns the folder that keeps what was replaced, if anything was."""
    folder = home.root / DRAFT
    for path in (*folder.rglob("*"), folder):
        sync(path)
    _move(folder, home.root / READY)
    return finish_restore(home)


def is_unfinished(home: Home) -> bool:
    return (home.root / READY).exists()


def finish_restore(home: Home) -> Path | None:
    """Call it while holding the home's `up` lock. It does nothing unless one is unfinished."""
    if not is_unfinished(home):
        return None
    ready, aside = home.root / READY, None
    old, new = ready / "old", Home(ready / "new")
    if old.exists():
        for path in replaced_files(home):
            _move(path, old / path.relative_to(home.root))
        if any(old.iterdir()):
            _move(old, aside := _free_aside(home))
        else:
            old.rmdir()
            sync(ready)
    # The store comes last, as it left first: nothing can open it among the wrong files.
    for path in reversed(replaced_files(new)):
        _move(path, home.root / path.relative_to(new.root))
    if home.usage.is_dir():
        for path in (home.usage, *home.usage.rglob("*")):
            if path == home.usage or not path.is_symlink():
                share(path, home.usage.stat().st_gid)
    shutil.rmtree(ready)
    sync(home.root)
    return aside


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(mode=0o700, exist_ok=True)
    # Not a plain rename, since `models` can be a link to another disk.
    shutil.move(source, target)
    sync(target.parent)
    sync(source.parent)


def _free_aside(home: Home) -> Path:
    name = f"{ASIDE_PREFIX}{clock.to_datetime(clock.now()):%Y%m%dT%H%M%SZ}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for path in map(home.root.joinpath, names) if not path.exists())
