"""When the timer's backup last succeeded, and the alert when that is too long ago."""

from pathlib import Path

from appliance import clock
from appliance.host.backup.tuning import BackupSettings
from appliance.host.home import Home
from appliance.observe import events
from appliance.store.database import Store


def _mark(home: Home) -> Path:
    return home.run / "last-backup"


def expect_backups(home: Home) -> None:
    """Starts the clock. A box with no timer has none, and raises no alert."""
    if not _mark(home).exists():
        note_success(home)


def note_success(home: Home) -> None:
    _mark(home).touch(mode=0o600)


def alert_if_stale(home: Home, store: Store, settings: BackupSettings, now: clock.Micros) -> None:
    """Once a day, for as long as it lasts."""
    try:
        last = _mark(home).stat().st_mtime_ns // 1000
    except FileNotFoundError:
        return
    hours = (now - last) / clock.HOUR
    told = "SELECT 1 FROM events WHERE kind = 'backup_stale' AND at > ?"
    if hours > settings.stale_hours and not store.value(told, [max(last, now - clock.DAY)]):
        message = (
            f"No backup has succeeded for {hours:.0f} hours. "
            "See `journalctl -u tokenbooth-backup`, and try `systemctl start tokenbooth-backup`."
        )
        events.record(store, events.Event(now, "alert", "backup_stale", "backups", message))
