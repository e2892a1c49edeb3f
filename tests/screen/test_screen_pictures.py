"""After a change that is meant, run `scripts/screenshots` and look at the difference."""

import pytest

from tests.support.screen_driver import on_a_loop, opened
from tests.support.screen_pictures import CASES, SCREENSHOT, SNAPSHOTS, look, screenshot


@pytest.mark.parametrize("name", CASES)
@on_a_loop
async def test_a_screen_is_as_in_its_snapshot(name):
    text, _ = await look(*CASES[name])
    assert text == (SNAPSHOTS / f"{name}.txt").read_text()


@on_a_loop
async def test_the_screenshot_is_current_labelled_and_fetches_nothing():
    svg = await screenshot()
    assert svg == SCREENSHOT.read_text()
    assert "sample data" in svg
    assert svg.count("http") == 1
    assert "url(" not in svg


@on_a_loop
async def test_without_colour_nothing_is_lost_and_the_cursor_still_shows(sample, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with opened(sample, "5", note="SAMPLE DATA") as screen:
        assert screen.text == (SNAPSHOTS / "gpus-80x24.txt").read_text()
        segments = [segment for strip in screen.strips() for segment in strip]
        await screen.press("u")
        marked = [s.text for strip in screen.strips() for s in strip if s.style.reverse]
        assert any("confirm" in text for text in marked)
    colours = {c for s in segments for c in (s.style.color, s.style.bgcolor) if c}
    assert all(colour.is_default for colour in colours)
    assert any("▸" in segment.text and segment.style.reverse for segment in segments)
