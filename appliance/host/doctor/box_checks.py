"""Checks of the box's own files and processes."""

import os
import shlex
import sqlite3
import stat
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

from cryptography import x509

from appliance import clock
from appliance.billing.verification import verify_ledger
from appliance.client.controller_process import controller_pid
from appliance.errors import Conflict, Invalid, StoreUnavailable
from appliance.fleet import maintenance
from appliance.host.certificates import CertificateFiles
from appliance.host.doctor.findings import Verdict, failed, failed_with, ok, skipped, warning
from appliance.host.doctor.patient import Patient
from appliance.host.service.folders import folders
from appliance.host.service.layout import TARGET, Layout
from appliance.host.settings import load_settings
from appliance.store.database import Store
from appliance.store.migrations import migration_files
from appliance.tenants.salts import check_master_secret

_RENEW_WITHIN = timedelta(days=14)
_RESTORE = "Stop the box, keep a copy of the file, and run `tokenbooth restore` with a backup."
_NOT_MADE = "The box has not been started yet."


def _settings(patient: Patient) -> Iterator[Verdict]:
    home = patient.home
    try:
        load_settings(home)
    except Invalid as error:
        if isinstance(error.__cause__, PermissionError):
            raise error.__cause__ from None
        yield failed(str(error), "Correct it, and run `tokenbooth config check`.")
    else:
        yield ok(f"{home.settings} is valid." if home.settings.exists() else "All are defaults.")


def _tls(patient: Patient) -> Iterator[Verdict]:
    network = patient.settings.network
    if not (files := CertificateFiles.of(patient.home, network)):
        if network.allow_plain_http:
            fix = "Unless you trust the network, set `tls_certificate` and `tls_key`."
            yield warning("Plain HTTP is allowed beyond loopback, and shows tenants' keys.", fix)
        else:
            yield skipped("The gateway is on loopback. A proxy's certificate is not checked.")
        return
    try:
        files.load().close()
        chain = x509.load_pem_x509_certificates(files.chain.read_bytes())
    except (Invalid, ValueError) as error:
        yield failed_with(error)
        return
    now, renew = clock.to_datetime(clock.now()), f"Renew {files.chain}. It is reloaded by itself."
    begins, ends = chain[0].not_valid_before_utc, chain[0].not_valid_after_utc
    if now > ends:
        yield failed(f"The certificate expired on {ends:%Y-%m-%d}.", renew)
    elif now < begins:
        yield failed(
            f"The certificate is valid only from {begins:%Y-%m-%d %H:%M} UTC.", "Check the clock."
        )
    else:
        detail = f"The certificate expires on {ends:%Y-%m-%d}, in {(ends - now).days} days."
        # A short-lived one is not due until its last third.
        is_due = ends - now < min(_RENEW_WITHIN, (ends - begins) / 3)
        yield warning(detail, renew) if is_due else ok(detail)


def _permissions(patient: Patient) -> Iterator[Verdict]:
    home = patient.home
    if not home.root.exists():
        parent = next(folder for folder in home.root.parents if folder.exists())
        if parent.is_dir() and os.access(parent, os.W_OK | os.X_OK):
            yield ok(f"{home.root} can be made.")
        else:
            yield failed(f"{home.root} cannot be made.", "Choose another folder with --home.")
        return
    troubles = list(service_folders(Layout()) if patient.is_service else _own_home(home.root))
    private = [home.admin_token, *(Path(f"{home.store}{end}") for end in ("", "-wal"))]
    troubles += [_opened(path, "600") for path in private if _mode(path) & 0o077]
    if home.store.exists():
        try:
            check_master_secret(home.master_secret)
        except Invalid as error:
            troubles.append(failed_with(error))
    yield from troubles or [ok("Nothing private in the home is open to other users.")]
    if (files := CertificateFiles.of(home, patient.settings.network)) and _mode(files.key) & 0o007:
        yield _opened(files.key, "o=")


def _own_home(root: Path) -> Iterator[Verdict]:
    if not (root.is_dir() and os.access(root, os.W_OK | os.X_OK)):
        yield failed(f"{root} is not a folder that you can write in.", "Run the box as its owner.")
    elif _mode(root) & 0o022:
        yield failed(f"Other users can write in {root}.", f"Run `chmod go-w {_quoted(root)}`.")


def service_folders(layout: Layout) -> Iterator[Verdict]:
    fix = "Run `sudo tokenbooth install`, which puts it right and keeps the data."
    for path, mode, user, group in folders(layout):
        wanted = f"{user}:{group} {mode:o}"
        if not path.exists():
            yield failed(f"{path} is missing.", fix)
        elif (found := f"{_owners(path)} {_mode(path):o}") != wanted:
            yield failed(f"{path} is {found}, and should be {wanted}.", fix)
    if (secret := layout.home.master_secret).exists() and secret.stat().st_uid:
        yield failed("The master secret is not root's, so the controller may read it.", fix)


def _owners(path: Path) -> str:
    try:
        return f"{path.owner()}:{path.group()}"
    except KeyError:
        return f"{path.stat().st_uid}:{path.stat().st_gid}"


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else 0


def _opened(path: Path, mode: str) -> Verdict:
    return failed(f"{path} is open to other users.", f"Run `chmod {mode} {_quoted(path)}`.")


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


def _store(patient: Patient) -> Iterator[Verdict]:
    path = patient.home.store
    if not path.exists():
        yield skipped(_NOT_MADE)
        return
    try:
        with Store(path) as store:
            yield _examine_store(store, path)
    except StoreUnavailable as error:
        cause, _, fix = str(error).partition("; ")
        fix = _RESTORE if "restore" in fix else fix.capitalize() or "Put that right, and try again."
        yield failed(f"{cause.rstrip('.')}.", fix)
    except sqlite3.Error as error:
        yield failed(f"It is not a whole store of Tokenbooth's ({error}).", _RESTORE)
    except Conflict as error:
        yield failed_with(error)


def _examine_store(store: Store, path: Path) -> Verdict:
    if (finding := store.value("PRAGMA quick_check(1)")) != "ok":
        return failed(f"It is damaged: {' '.join(finding.split())}.", _RESTORE)
    applied = {name for (name,) in store.execute("SELECT name FROM _sqlite_migrations")}
    if {file.stem for file in migration_files()} - applied:
        fix = "Start or restart the box, which brings it up to date."
        return warning("It is whole, and of an earlier release.", fix)
    try:
        mismatch = verify_ledger(store).mismatch
    except Conflict as error:
        return failed_with(error)
    if mismatch:
        return failed("The books do not balance.", "`tokenbooth ledger verify` names the figure.")
    return ok(f"It is whole ({path.stat().st_size / 10**6:,.1f} MB), and the books balance.")


def _box(patient: Patient) -> Iterator[Verdict]:
    home = patient.home
    start = f"`sudo systemctl start {TARGET}`" if patient.is_service else "`tokenbooth up`"
    parts = {"gateway": patient.desk, "controller": controller_pid(home)}
    down = [name for name, running in parts.items() if not running]
    seen = patient.ask(lambda store: maintenance.view(store, home))
    if seen and seen.state != "off":
        yield warning("It is in maintenance.", "To serve again, run `tokenbooth maintenance off`.")
    if len(down) == len(parts):
        if patient.is_service:
            yield warning("The service is stopped.", f"Run {start}.")
        elif Layout().is_installed:
            yield warning(
                "This is not the installed service's home.", "Run `sudo tokenbooth doctor`."
            )
        else:
            yield skipped(f"It is stopped. {start} starts it.")
    elif down:
        logs = "`journalctl -u 'tokenbooth*'`" if patient.is_service else home.logs
        yield failed(f"The {down[0]} is not running.", f"See {logs}, then `tokenbooth restart`.")
    elif seen and seen.state == "off":
        for pool, trouble in seen.unserved.items():
            detail = f"Pool {pool} has no ready engine{f': {trouble}' if trouble else ' yet'}."
            yield (failed if trouble else warning)(detail, f"See `tokenbooth pool logs {pool}`.")
        if not seen.unserved:
            yield ok("The gateway and the controller are running.")


CHECKS: dict[str, Callable[[Patient], Iterator[Verdict]]] = {
    "settings": _settings,
    "tls": _tls,
    "permissions": _permissions,
    "store": _store,
    "box": _box,
}
