"""The timer's backup: rotation, the copy command, and the alert when it is stale."""

import pytest

from appliance import clock
from appliance.errors import Invalid, Unavailable
from appliance.host.backup import archive
from appliance.host.backup.freshness import alert_if_stale, expect_backups
from appliance.host.backup.scheduled import run_scheduled
from appliance.host.backup.tuning import BackupSettings
from appliance.host.settings import load_settings
from appliance.observe import events

HOUR = 60 * clock.MINUTE


def alerts(home, store, hours):
    alert_if_stale(home, store, BackupSettings(), clock.now() + hours * HOUR)
    return [event.kind for event in events.latest(store, 10) if event.severity == "alert"]


def test_each_is_copied_and_only_the_oldest_automatic_ones_go(home, tmp_path):
    folder, away = tmp_path / "backups", tmp_path / "off the box"
    for each in (folder, away):
        each.mkdir()
    (by_hand := folder / "tokenbooth-20200101T000000Z.tar.gz").touch()
    settings = BackupSettings(folder=str(folder), keep=2, copy_command=("cp", "{}", str(away)))
    made = [run_scheduled(home, settings) for _ in range(3)]
    assert set(folder.iterdir()) == {by_hand, *made[1:]}
    assert [archive.read_head(away / path.name).sealed for path in made] == [None] * 3


@pytest.mark.parametrize("program", ["false", "no-such-program"])
def test_a_failed_copy_is_told_and_is_no_success(home, store, tmp_path, program):
    settings = BackupSettings(folder=str(tmp_path), copy_command=(program, "{}", "a-password"))
    with pytest.raises(Unavailable, match="copy_command"):
        run_scheduled(home, settings)
    [event] = events.latest(store, 10)
    assert (event.kind, "a-password" in event.message) == ("backup_failed", False)
    assert not (home.run / "last-backup").exists()


def test_the_alert_comes_once_a_day_and_only_where_backups_are_expected(home, store):
    assert alerts(home, store, 1000) == []
    expect_backups(home)
    assert alerts(home, store, 35) == []
    assert alerts(home, store, 37) == alerts(home, store, 50) == ["backup_stale"]
    assert alerts(home, store, 62) == ["backup_stale"] * 2


def test_a_copy_command_that_would_copy_nothing_is_refused(home):
    home.settings.write_text('[backups]\ncopy_command = ["cp {} /mnt"]\n')
    with pytest.raises(Invalid, match="program and its arguments"):
        load_settings(home)
