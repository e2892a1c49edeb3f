"""The timer's backup, `python -m appliance.host.backup.scheduled HOME`: made, copied, rotated."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from appliance import clock
from appliance.errors import Conflict, TokenboothError, Unavailable
from appliance.host.backup.freshness import note_success
from appliance.host.backup.making import make_backup
from appliance.host.backup.sealing import passphrase_in
from appliance.host.backup.tuning import BackupSettings
from appliance.host.home import Home
from appliance.host.running import starting_settings
from appliance.observe import events
from appliance.store.database import Store

# Not the name of `tokenbooth backup`, so that one made by hand is never rotated away.
_PREFIX = "tokenbooth-auto-"


def back_up(home: Home, settings: BackupSettings, passphrase: str | None) -> Path:
    folder = Path(settings.folder)
    path = folder / f"{_PREFIX}{clock.to_datetime(clock.now()):%Y%m%dT%H%M%SZ-%f}.tar.gz"
    made = make_backup(home, path, None if passphrase is None else lambda: passphrase)
    # The earlier ones may be the last that balance.
    if not made.ledger.balanced:
        raise Conflict(f"{path} is written, but its books do not balance. {made.ledger.mismatch}")
    others = sorted(set(folder.glob(f"{_PREFIX}*.tar.gz")) - {path}, reverse=True)
    for old in others[settings.keep - 1 :]:
        old.unlink()
    return path


def run_scheduled(home: Home, settings: BackupSettings) -> Path:
    try:
        path = back_up(home, settings, _passphrase())
        if settings.copy_command:
            _copy_off_the_box(path, settings)
    except (TokenboothError, OSError) as error:
        with contextlib.suppress(TokenboothError), Store(home.store) as store:
            failed = events.Event(clock.now(), "warning", "backup_failed", "backups", str(error))
            events.record(store, failed)
        raise
    note_success(home)
    return path


def _passphrase() -> str | None:
    """Without this credential, the secrets are left out."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    if not (folder and (file := Path(folder, "backup.passphrase")).exists()):
        return None
    with file.open("rb") as opened:
        return passphrase_in(opened)


def _copy_off_the_box(path: Path, settings: BackupSettings) -> None:
    """Its output and arguments may hold a password, so they stay out of the events."""
    command = [word.replace("{}", str(path)) for word in settings.copy_command]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, timeout=settings.copy_seconds)
        cause = f"exited with status {done.returncode}" if done.returncode else None
    except subprocess.TimeoutExpired:
        cause = f"took longer than {settings.copy_seconds:g} s"
    except OSError as error:
        cause = f"could not be run ({error.strerror})"
    if cause:
        raise Unavailable(
            f"{path} is written, but copy_command {cause}. See `journalctl -u tokenbooth-backup`."
        )


if __name__ == "__main__":
    try:
        box = Home.find(sys.argv[1])
        print("Wrote", run_scheduled(box, starting_settings(box).backups))
    except (TokenboothError, OSError) as failure:
        sys.exit(f"tokenbooth: {failure}")
