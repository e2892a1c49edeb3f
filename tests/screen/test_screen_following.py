"""How the screen keeps up with the box, and how one moves about in it."""

import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from appliance.client.connection import ControllerAway
from appliance.errors import Unavailable
from tests.support.screen_driver import LARGE, SMALL, on_a_loop, opened
from tests.support.screen_sample import ALERTS, EVENTS, NOW, ago, tenant
from tests.support.shared_data import ROOT
from tui import app, words


@on_a_loop
async def test_data_is_marked_stale_while_the_controller_is_away(sample):
    sample.alerts, sample.troubles = [], []
    async with opened(sample, "3") as screen:
        assert "HEALTHY" in screen.text
        sample.failure = ControllerAway("gone")
        screen.app.refresh_now()
        await screen.until("Stale since 15:09:26. No controller is running.")
        await screen.press("t")
        assert "STALE" in screen.text
        assert "8,120.55" in screen.text
        assert "HEALTHY" not in screen.text
        assert "top up" not in screen.text.lower()
        sample.failure, sample.now = None, ago(-60)
        await screen.until("HEALTHY")
        assert "Stale" not in screen.text
        assert "t top up" in screen.text


@on_a_loop
async def test_it_opens_before_the_controller_and_waits_for_it(sample):
    sample.failure = ControllerAway("gone")
    async with opened(sample, *"2345?q1w") as screen:
        assert "NOT CONNECTED" in screen.text
        assert "tok/s" not in screen.text
        sample.failure = None
        await screen.until("14.3k tok/s")


@on_a_loop
async def test_a_frozen_controller_freezes_no_key(sample, monkeypatch):
    thawed, answer = threading.Event(), sample._screens_tenants
    async with opened(sample, "3") as screen:
        monkeypatch.setattr(app, "PATIENCE_SECONDS", 0.05)
        sample._screens_tenants = lambda tenant: thawed.wait() and answer(tenant)
        await screen.until("The controller does not answer.")
        await screen.press("down")
        assert "birch-labs" in screen.cursors[0]
    thawed.set()


@on_a_loop
async def test_the_box_is_not_called_healthy_while_alerts_are_unread_or_silenced(sample):
    sample.troubles, sample.alerts = [], [replace(ALERTS[0], silenced_until=NOW)]
    async with opened(sample) as screen:
        assert "TROUBLE" in screen.text
        assert "silenced" in screen.text
        sample.failure, sample.failing = Unavailable("no"), "/alerts"
        await screen.refresh()
        assert "WARNING" in screen.text
        assert "They cannot be read" in screen.text


@on_a_loop
async def test_the_cursor_stays_on_its_row_as_rows_come_go_and_change_places(sample):
    async with opened(sample, "3", "down", "down") as screen:
        sample.tenants[2] = replace(sample.tenants[2], today_nano=0)
        sample.tenants[:1] = [tenant(f"new-{n}", 5, 900, 1, 1) for n in range(1000)]
        await screen.refresh()
        assert "cobalt" in screen.cursors[0]
        assert "1007 of 1,008" in screen.text
        await screen.press("1", "3")
        assert "cobalt" in screen.cursors[0]


@on_a_loop
async def test_filtering_and_sorting(sample):
    async with opened(sample, "3", "/", *"ARR", "enter") as screen:
        assert "heron" in screen.cursors[0]
        assert "cobalt" not in screen.text
        await screen.press("escape")
        assert "cobalt" in screen.text
        assert "heron" in screen.cursors[0]
        table = screen.app.pane.panels()[0]
        await screen.click("DAYS")
        assert [row.name for row in table.rows[:2]] == ["fjord", "cobalt"]
        await screen.press("O")
        # What is unknown is last either way.
        assert [table.rows[n].name for n in (0, -1)] == ["heron", "iris"]
        await screen.press("o")
        assert "REFUSED↓" in screen.text


@on_a_loop
async def test_the_mouse_picks_tabs_rows_and_keys(sample):
    async with opened(sample) as screen:
        await screen.click("3 Tenants")
        await screen.until("Account · acme")
        await screen.click("dune-search")
        await screen.click("s suspend")
        await screen.until("Suspend dune-search")
        await screen.click("Enter: confirm")
        await screen.until("dune-search is suspended.")


@pytest.mark.parametrize("name", ["[b]x[/b] [@click=app.quit]y", "a\x1b[2Jb\u202e", "東京" * 40])
@on_a_loop
async def test_what_users_typed_stays_text(sample, name):
    sample.tenants[0] = replace(sample.tenants[0], name=name)
    sample.events = [replace(EVENTS[0], subject=name, message=name)]
    shown = words.plain(name)[:14]
    async with opened(sample, size=(140, 40)) as screen:
        for key, times in (("1", 3), ("3", 4), ("r", 1)):
            await screen.press(key)
            assert screen.text.count(shown[:8]) >= times
            assert "\x1b" not in screen.text
            assert "\u202e" not in screen.text
            assert {strip.cell_length for strip in screen.strips()} == {140}
        assert f"Rotate the salts of {shown}" in screen.text


@on_a_loop
async def test_an_empty_simulated_box_says_so_at_any_size(sample):
    sample.mode, sample.pools, sample.tenants, sample.gpus = "simulated", [], [], []
    async with opened(sample) as screen:
        for key, says in zip(
            "1235", ("No tenant", "No pools", "No tenants", "No NVIDIA"), strict=True
        ):
            await screen.press(key)
            assert says in screen.text
            assert "SIMULATED" in screen.text


@on_a_loop
async def test_it_follows_the_windows_size_and_survives_a_tiny_one(sample):
    async with opened(sample, size=(20, 8)) as screen:
        await screen.pilot.press(*"45123")
        await screen.pilot.resize_terminal(*LARGE)
        await screen.until(
            lambda: "Requests · acme" in screen.text and "Keys · acme" in screen.text
        )
        await screen.press("shift+tab")
        await screen.pilot.resize_terminal(*SMALL)
        await screen.until(lambda: "Account · acme" not in screen.text)
        assert "Keys · acme" in screen.text


def test_the_first_screen_imports_nothing_heavy():
    heavy = ["duckdb", "pandas", "litestar", "cryptography", "tokenizers", "tui.panes.tenants"]
    script = f"import sys, appliance.cli.tui, tui.app; print(set({heavy}) & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (words.count, None, "?"),
        (words.count, 0.2, "0.2"),
        (words.count, 9999.6, "10k"),
        (words.count, 999_600, "1M"),
        (words.money, 1, "<0.0001"),
        (words.money, 8_603_760, "0.0086"),
        (words.money, -1234 * 10**9, "-1,234.00"),
        (words.latency, 0.9996, "1.0 s"),
    ],
)
def test_figures(write, value, text):
    assert write(value) == text
