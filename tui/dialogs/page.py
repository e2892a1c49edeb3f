"""Something to read over the whole window: an explanation, a log, the help."""

import asyncio
from functools import cache
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from appliance.client.connection import Connection
from appliance.client.shapes import TokenboothError
from tui import words
from tui.colours import BAD
from tui.commands import Layout, Page
from tui.drawing import wrapped
from tui.feed import off_loop
from tui.widgets.panel import Panel

_FOLLOW_SECONDS = 2


class PageDialog(ModalScreen[None]):
    AUTO_FOCUS = "Panel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,enter", "dismiss")]

    def __init__(self, page: Page, box: Connection) -> None:
        super().__init__()
        self._page, self._box = page, box
        self._panel = Panel(page.title, "page", at_end=page.follow)

    def compose(self) -> ComposeResult:
        yield self._panel

    def on_mount(self) -> None:
        self._panel.hint("esc closes")
        self._panel.say(words.LOADING)
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        await self._load()
        while self._page.follow:
            await asyncio.sleep(_FOLLOW_SECONDS)
            await self._load()

    async def _load(self) -> None:
        try:
            layout = cache(await off_loop(lambda: self._page.load(self._box)))
        except TokenboothError as error:
            layout = cache(_failure(str(error)))
        self._panel.show(lambda width, _: layout(width))


def _failure(cause: str) -> Layout:
    return lambda width: wrapped(words.signed(cause, BAD), width)
