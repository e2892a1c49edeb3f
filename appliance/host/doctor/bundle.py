"""The support bundle. Its parts are chosen one by one, and no folder is ever copied whole."""

import contextlib
import io
import os
import platform
import sqlite3
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

import msgspec

from appliance import __version__, clock
from appliance.errors import Conflict, TokenboothError
from appliance.fleet import reports
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.gpu_views import list_gpus
from appliance.host.doctor.findings import Finding
from appliance.host.doctor.patient import Patient
from appliance.host.doctor.redaction import Redactor, shareable_settings
from appliance.host.home import Home
from appliance.host.service.identity import as_root
from appliance.store.database import Store

_EVENTS = 1000
_LOG_BYTES = 512 * 2**10
_ENGINE_LOGS = 16
# Not the backup's, which holds whatever the operator's copy command printed.
_UNITS = ("tokenbooth-controller", "tokenbooth-gateway@*")


def write_bundle(home: Home, findings: Sequence[Finding], path: Path) -> list[str]:
    """Gives the names of its parts."""
    patient, packed = Patient(home), io.BytesIO()
    redact, contents, missing = Redactor(patient), {}, {}
    for name, fetch in _parts(patient, findings).items():
        try:
            contents[name] = fetch()
        except (TokenboothError, OSError, sqlite3.Error, subprocess.SubprocessError) as error:
            missing[name] = str(error)
    if missing:
        contents["missing.json"] = missing
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in contents.items():
            body = _encoded(redact(msgspec.to_builtins(content)))
            entry = tarfile.TarInfo(f"tokenbooth-bundle/{name}")
            entry.size, entry.mode, entry.mtime = len(body), 0o600, clock.now() // clock.SECOND
            archive.addfile(entry, io.BytesIO(body))
    try:
        with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(packed.getvalue())
    except FileExistsError as error:
        raise Conflict(f"{path} exists. Name another file with --output.") from error
    return list(contents)


def _encoded(content: object) -> bytes:
    if isinstance(content, str):
        return content.encode(errors="replace")
    return msgspec.json.format(msgspec.json.encode(content), indent=2) + b"\n"


def _parts(patient: Patient, findings: Sequence[Finding]) -> dict[str, Callable[[], object]]:
    home = patient.home

    def of_store(query: Callable[[Store], object]) -> Callable[[], object]:
        return partial(patient.ask, query)

    def status(store: Store) -> object:
        # The names of unknown fields are tenants' text.
        return msgspec.structs.replace(reports.box_status(store, home), unknown_fields=[])

    parts: dict[str, Callable[[], object]] = {
        "doctor.json": lambda: findings,
        "versions.json": _versions,
        "settings.json": lambda: shareable_settings(patient.settings),
        "status.json": of_store(status),
        "gpus.json": of_store(lambda store: list_gpus(store, GpuSettings(), clock.now())),
        "events.json": of_store(lambda s: reports.events(s, reports.EventFilter(limit=_EVENTS))),
    }
    if patient.is_service:
        parts["logs/journal.log"] = _journal
    return parts | {f"logs/{log.name}": partial(_end_of, log) for log in _logs(home)}


def _versions() -> dict[str, object]:
    return {
        "tokenbooth": __version__,
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "libraries": dict(sorted((d.name, d.version) for d in metadata.distributions())),
    }


def _logs(home: Home) -> list[Path]:
    with contextlib.suppress(OSError):
        engines = sorted(home.logs.glob("engine-*.log"), key=lambda log: log.lstat().st_mtime)
        logs = [home.logs / "gateway.log", home.logs / "controller.log", *engines[-_ENGINE_LOGS:]]
        return [log for log in logs if log.is_file() and not log.is_symlink()]
    return []


def _end_of(log: Path) -> str:
    """Whole lines, since half a secret would not be recognised."""
    with log.open("rb") as file:
        if file.seek(max(0, log.stat().st_size - _LOG_BYTES)):
            file.readline()
        return file.read().decode(errors="replace")


def _journal() -> str:
    command = ["journalctl", *(f"--unit={u}" for u in _UNITS), "--lines=5000", "--output=short-iso"]
    # The service's user may not read the journal.
    with as_root():
        done = subprocess.run(command, capture_output=True, timeout=60, check=True)
    return done.stdout.decode(errors="replace")
