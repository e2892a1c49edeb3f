"""Writes a backup. It only reads the box's store, so the desk never waits for its lock."""

import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from appliance import clock
from appliance.analytics.folder import UsageFolder
from appliance.billing.verification import Verification
from appliance.errors import Conflict, Invalid, NotFound, TokenboothError
from appliance.host.backup import archive, swap
from appliance.host.backup.checking import check_store, require_room
from appliance.host.backup.sealing import Secrets, check_passphrase, seal
from appliance.host.cache_work import Progress
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.isolation.signing import key_path
from appliance.store.database import Store, store_faults
from appliance.tenants.salts import read_master_secret

# What `up` makes again.
_REMADE = frozenset({"logs", "run", "simulated", "simulated-gpus.json", swap.DRAFT})


class Backup(Struct, frozen=True, kw_only=True):
    file: str
    bytes: int
    sha256: str
    made_at: datetime
    files: list[str]
    # Those of the usage folder are only counted.
    usage_files: int = 0
    has_secrets: bool
    ledger: Verification
    # What else lies in the home: weights, or files that are not Tokenbooth's.
    left_out: list[str]


def make_backup(
    home: Home,
    destination: Path,
    get_passphrase: Callable[[], str] | None,
    *,
    overwrite: bool = False,
    progress: Progress = lambda _: None,
) -> Backup:
    """`destination` is a file, or a folder for a dated one. No passphrase means no secrets."""
    _require_store(home)
    _check_destination(destination, overwrite)
    passphrase = get_passphrase() if get_passphrase else None
    if passphrase is not None:
        check_passphrase(passphrase)
    with _scratch(home) as copy:
        made_at = clock.to_datetime(clock.now())
        # Before the store, so that it is never ahead of it. The lock holds off pruning meanwhile.
        usage = _link_usage(home, copy)
        progress("Copying the store")
        names = _copy(home, copy)
        webhooks = _take_webhook_secrets(copy.store)
        progress("Checking the copy")
        ledger = check_store(copy.store)
        token = home.admin_token.read_bytes() if home.admin_token.exists() else None
        index = archive.Index(
            made_at=made_at,
            files={name: archive.describe(copy.root / name) for name in (*names, *usage)},
            sealed=passphrase is not None,
            had_admin_token=token is not None,
        )
        index_bytes, sealed = msgspec.json.format(msgspec.json.encode(index)), None
        if passphrase is not None:
            master = read_master_secret(home.master_secret)
            signing = key_path(home).read_bytes() if key_path(home).exists() else None
            held = Secrets(
                master_secret=master, admin_token=token, webhooks=webhooks, signing_key=signing
            )
            sealed = seal(held, passphrase, index_bytes)
        path = _dated(destination, made_at) if destination.is_dir() else destination
        progress(f"Writing {path}")
        _check_destination(path, overwrite)
        require_room(path.parent, sum((copy.root / n).stat().st_blocks * 512 for n in usage))
        archive.write_archive(path, archive.Head(index, index_bytes, sealed), copy.root)
    written = archive.describe(path)
    return Backup(
        file=str(path),
        bytes=written.size,
        sha256=written.sha256,
        made_at=made_at,
        files=names,
        usage_files=len(usage),
        has_secrets=index.sealed,
        ledger=ledger,
        left_out=_left_out(home, path),
    )


def _require_store(home: Home) -> None:
    if swap.is_unfinished(home):
        raise Conflict(f"A restore into {home.root} is unfinished. `tokenbooth up` finishes it.")
    if not home.store.exists():
        raise NotFound(f"There is no box in {home.root} to back up. Name its folder with --home.")


def _check_destination(path: Path, overwrite: bool) -> None:
    folder = path if path.is_dir() else path.parent
    if not folder.is_dir():
        raise NotFound(f"There is no folder {folder}. Make it, or choose another place.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise Invalid(f"Cannot write in {folder}. Choose another place.")
    if path.is_dir() or not path.exists():
        return
    if not overwrite:
        raise Conflict(f"{path} exists. Choose another name, or pass --overwrite.")
    try:
        if not (path.is_file() and path.stat().st_size == 0):
            archive.read_head(path)
    except TokenboothError as error:
        raise Conflict(
            f"{path} is not a backup, so it is not overwritten. Choose another name."
        ) from error


def _dated(folder: Path, made_at: datetime) -> Path:
    path = folder / f"tokenbooth-{made_at:%Y%m%dT%H%M%SZ}.tar.gz"
    return folder / f"tokenbooth-{made_at:%Y%m%dT%H%M%SZ-%f}.tar.gz" if path.exists() else path


@contextmanager
def _scratch(home: Home) -> Iterator[Home]:
    """In the home, because the copy holds webhooks' secrets for a moment."""
    home.prepare()
    folder = home.run / "backup"
    with Lock.wait(home.lock("backup")):
        _require_store(home)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        try:
            yield Home(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _link_usage(home: Home, copy: Home) -> list[str]:
    """A file there is replaced and never changed, so a second link to it is a free copy."""
    names = [str(file.relative_to(home.root)) for file in UsageFolder(home.usage).files()]
    for name in names:
        (copy.root / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(home.root / name, copy.root / name)
        except OSError:
            require_room(home.root, (home.root / name).stat().st_size)
            _copy_plain(home, name, copy)
        _refuse_secret(home, name, (copy.root / name).stat())
    return names


def _copy(home: Home, copy: Home) -> list[str]:
    with Store(home.store) as store:
        size = store.value("PRAGMA page_count") * store.value("PRAGMA page_size")
        # The backup itself may be bound for this disk too.
        require_room(home.root, size * 3 // 2)
        # The copy is not worth a flush, which the desk's own would have to queue behind.
        store.execute("PRAGMA synchronous = OFF")
        # One read transaction. Unlike a copy of pages, it leaves deleted rows behind.
        store.execute("VACUUM INTO ?", [str(copy.store)])
        # Closing the last connection moves the log into the live store, and that must be flushed.
        store.execute("PRAGMA synchronous = FULL")
    names = sorted(str(path.relative_to(home.root)) for path in swap.plain_files(home))
    copy.models.mkdir()
    for name in names:
        _copy_plain(home, name, copy)
    return [archive.STORE, *names]


def _copy_plain(home: Home, name: str, copy: Home) -> None:
    """Under sudo this can read the master secret, and whoever planted a link to it could not."""
    with (home.root / name).open("rb") as source:
        _refuse_secret(home, name, os.fstat(source.fileno()))
        with (copy.root / name).open("wb") as target:
            shutil.copyfileobj(source, target)


def _refuse_secret(home: Home, name: str, found: os.stat_result) -> None:
    if home.master_secret.exists() and os.path.samestat(found, home.master_secret.stat()):
        raise Invalid(f"{home.root / name} is a link to the master secret. Remove it.")


def _take_webhook_secrets(path: Path) -> dict[int, tuple[str, str]]:
    """Empties the table and fills it again: an update can leave old bytes in a page's gaps."""
    with store_faults(), closing(sqlite3.connect(path)) as copy:
        if not copy.execute("SELECT 1 FROM sqlite_master WHERE name = 'webhooks'").fetchall():
            return {}
        rows = copy.execute("SELECT id, url, secret FROM webhooks").fetchall()
        copy.executescript(
            """PRAGMA synchronous = OFF; PRAGMA foreign_keys = OFF;
               PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;
               CREATE TEMP TABLE bare AS SELECT * FROM webhooks;
               UPDATE bare SET url = '', secret = '';
               DELETE FROM webhooks;
               INSERT INTO webhooks SELECT * FROM bare;"""
        )
    return {number: (url, secret) for number, url, secret in rows}


def _left_out(home: Home, backup: Path) -> list[str]:
    known = {*swap.replaced_files(home), home.models, home.usage, backup, backup.parent}
    return sorted(
        str(path.relative_to(home.root))
        for path in (*home.root.glob("[!.]*"), *home.models.glob("[!.]*"))
        if not (path in known or path.name in _REMADE or path.name.startswith(swap.ASIDE_PREFIX))
    )
