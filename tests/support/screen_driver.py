"""Drives the operator's screen without a terminal, and reads what it shows."""

import asyncio
import functools
import time
from contextlib import asynccontextmanager

from tui.app import OperatorScreen
from tui.words import LOADING

SMALL, LARGE = (80, 24), (200, 60)


class Driver:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    def strips(self):
        with self.app._context():
            return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "".join(strip.text.rstrip() + "\n" for strip in self.strips())

    @property
    def cursors(self):
        """The rows under each table's cursor."""
        return [line.partition("▸")[2] for line in self.text.splitlines() if "▸" in line]

    async def until(self, condition, seconds=60):
        """A string is waited for on the screen."""
        holds = (lambda: condition in self.text) if isinstance(condition, str) else condition
        deadline = time.monotonic() + seconds
        while self._between_layouts() or not holds():
            assert time.monotonic() < deadline, f"gave up waiting for {condition}:\n{self.text}"
            await self.pilot.pause(0.02)

    def _between_layouts(self):
        """Until the next layout `text` mixes two frames, which no terminal is ever sent."""
        parts = self.app.screen.walk_children(with_self=True)
        return any(part._layout_required or part.message_queue_size for part in parts)

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settle()

    async def type(self, text):
        """Over what the field holds."""
        field = self.app.focused
        await self.pilot.press("end", "ctrl+u")
        await self.until(lambda: field.value == "")
        await self.pilot.press(*text)
        await self.until(lambda: field.value == text)

    async def click(self, text):
        y, line = next((y, line) for y, line in enumerate(self.text.splitlines()) if text in line)
        await self.pilot.click(offset=(line.index(text), y))
        await self.settle()

    async def refresh(self):
        """Twice, since the first may have been under way already."""
        for _ in range(2):
            before = self.app.pane.frame
            self.app.refresh_now()
            await self.until(lambda before=before: self.app.pane.frame is not before)
        await self.settle()

    async def settle(self):
        await self.pilot.pause(0)
        await self.until(
            lambda: self.app.outage or (self.app.pane.frame and LOADING not in self.text)
        )
        await self.until(lambda: self.app.focused)
        await self.pilot.pause(0)


@asynccontextmanager
async def opened(box, *keys, size=SMALL, **options):
    app = OperatorScreen(box, **options)
    app.NOTIFICATION_TIMEOUT = 600
    async with app.run_test(size=size, notifications=True) as pilot:
        driver = Driver(app, pilot)
        await driver.settle()
        await driver.press(*keys)
        yield driver


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(test(*arguments, **named))

    return run
