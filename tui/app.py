"""The operator's screen: it follows the box, and hands each frame to the open pane."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import Screen

from appliance.client.connection import Connection, ControllerAway
from appliance.client.shapes import Pulse, TokenboothError
from tui import words
from tui.actions import alerts
from tui.colours import THEME
from tui.commands import ADMIN, ANYONE, GENERAL, PANES, Command, Form, Incident, Page
from tui.concerns import Concern
from tui.feed import Feed, Frame, off_loop
from tui.panes.base import AnyPane
from tui.panes.overview import Overview
from tui.widgets import bars
from tui.widgets.panel import Lines
from tui.widgets.table import AnyTable, Table

REFRESH_SECONDS = 2.0
# A controller that takes longer counts as away.
PATIENCE_SECONDS = 5.0
# So that a held arrow key does not become a flood of calls.
_LEAST_SECONDS = 0.1
_PANE_CLASSES = {"pools": "Pools", "tenants": "Tenants", "slo": "Slos", "gpus": "Gpus"}


class Main(Screen[None], inherit_bindings=False):
    """Keys are bound here and not on the app, so that none of them reaches through a dialog."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(each.key, f"app.{each.action}") for each in GENERAL
    ]


class OperatorScreen(App[None]):
    """`incidents` are offered under the key `i`. `note` is shown beside the box's mode."""

    CSS_PATH = "screen.tcss"
    TITLE = "Tokenbooth"
    AUTO_FOCUS = None
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(
        self,
        box: Connection,
        incidents: Sequence[tuple[str, Callable[[], str | None]]] = (),
        *,
        note: str | None = None,
    ) -> None:
        # With the terminal's own colours Textual drops them all, where it would make them grey.
        super().__init__(ansi_color=True if os.environ.get("NO_COLOR") else None)
        self.register_theme(THEME)
        self.theme = THEME.name
        self.animation_level = "none"
        self._box, self._feed, self._note = box, Feed(box), note
        self._incidents = [Incident(*incident) for incident in incidents]
        self._panes: dict[str, AnyPane] = {"overview": Overview()}
        self._current = "overview"
        self._head, self._banner, self._keys = (
            Lines(id=name) for name in ("head", "banner", "keybar")
        )
        self._body = Container(self.pane, id="body")
        self._woken = asyncio.Event()
        self._pointed_at: Concern | None = None
        self.pulse: Pulse | None = None
        self.concerns: list[Concern] = []
        # Why the box cannot be reached. What is shown meanwhile is stale.
        self.outage: str | None = None

    @property
    def pane(self) -> AnyPane:
        return self._panes[self._current]

    def get_default_screen(self) -> Screen[None]:
        return Main(id="_default")

    def compose(self) -> ComposeResult:
        yield from (self._head, self._banner, self._body, self._keys)

    def on_mount(self) -> None:
        self.pane.focus_panel(None)
        self._draw_bars()
        self.run_worker(self._follow())

    def refresh_now(self) -> None:
        self._woken.set()

    async def _follow(self) -> None:
        while True:
            self._woken.clear()
            pane = self.pane
            fetching = off_loop(partial(self._feed.fetch, pane.wish()))
            try:
                self._take(pane, await asyncio.wait_for(fetching, PATIENCE_SECONDS))
            except TimeoutError:
                self.outage = "The controller does not answer."
            except ControllerAway:
                self.outage = "No controller is running. `tokenbooth up` starts it."
            except TokenboothError as error:
                self.outage = str(error)
            self._draw_bars()
            await asyncio.sleep(_LEAST_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), REFRESH_SECONDS - _LEAST_SECONDS)

    def _take(self, pane: AnyPane, frame: Frame[Any]) -> None:
        self.pulse, self.concerns, self.outage = frame.snapshot.pulse, frame.concerns, None
        pane.show(frame)
        if self._pointed_at and pane is self.pane:
            pane.point_at(self._pointed_at)
            self._pointed_at = None

    def _draw_bars(self) -> None:
        pulse, concerns, outage = self.pulse, self.concerns, self.outage
        self._body.set_class(outage is not None, "stale")
        self._head.show(
            lambda width, _: [
                bars.pulse_line(pulse, concerns, width, stale=outage is not None),
                bars.tab_line(self._current, pulse, width, self._note),
            ]
        )
        self._banner.display = bool(outage or concerns)
        if outage:
            self._banner.show(lambda width, _: [bars.outage_line(outage, pulse, width)])
        elif concerns:
            self._banner.show(lambda width, _: [bars.concern_line(concerns, width)])
        keys = [(command.key, command.label) for command in self._offered()]
        keys += [("tab", "panel"), ("/", "filter"), ("o", "sort"), (":", "commands")]
        last = [("?", "help"), ("q", "quit")]
        self._keys.show(lambda width, _: [bars.key_line(keys, last, width)])

    def _allowed(self) -> list[Command]:
        role = self.pulse.role if self.pulse else None
        commands = [command for command in self.pane.commands() if role in command.roles]
        if self._incidents:
            choose = self._choose_incident
            commands.insert(0, Command("i", "incident", "Start an incident", lambda: choose, ADMIN))
        return commands

    def _offered(self) -> list[Command]:
        """Nothing is changed on the strength of stale data."""
        usable = (c for c in self._allowed() if self.outage is None or c.roles == ANYONE)
        return [command for command in usable if command.opening()]

    def _run(self, command: Command) -> None:
        opening = command.opening()
        if callable(opening):
            opening()
        else:
            self._open(opening)

    def _open(self, what: Form | Page | str | None) -> None:
        """A string is what a form has done."""
        if isinstance(what, Form):
            from tui.dialogs.form import FormDialog

            self.push_screen(FormDialog(what, self._box), self._open)
        elif isinstance(what, Page):
            from tui.dialogs.page import PageDialog

            self.push_screen(PageDialog(what, self._box))
        elif what:
            self.notify(words.plain(what), markup=False)
            self.refresh_now()

    def _choose_incident(self) -> None:
        from tui.dialogs.choices import IncidentDialog

        async def start(incident: Incident) -> None:
            try:
                self._open(await off_loop(incident.start) or f"Started: {incident.label}")
            except TokenboothError as error:
                self.notify(words.plain(str(error)), severity="error", markup=False)

        def chosen(incident: Incident | None) -> None:
            if incident:
                self.run_worker(start(incident))

        self.push_screen(IncidentDialog(self._incidents), chosen)

    def _table(self) -> AnyTable | None:
        tables = [panel for panel in self.pane.panels() if isinstance(panel, Table)]
        return next((table for table in tables if table.has_focus), next(iter(tables), None))

    def on_key(self, event: events.Key) -> None:
        if isinstance(self.screen, Main):
            for command in self._offered():
                if command.key == event.key:
                    self._run(command)
                    return

    def on_click(self, event: events.Click) -> None:
        if key := event.style.meta.get("key"):
            self.simulate_key(key)

    def on_pane_wants(self) -> None:
        if self.outage is None:
            self.refresh_now()

    def on_table_moved(self) -> None:
        self._draw_bars()

    def on_descendant_focus(self) -> None:
        self._draw_bars()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        if isinstance(screen, Main):
            for command in self._offered():
                yield SystemCommand(command.meaning, command.key, partial(self._run, command))
            for each in GENERAL:
                if each.action != "command_palette":
                    yield SystemCommand(
                        each.meaning, each.key, partial(self.run_action, each.action)
                    )

    async def action_open(self, name: str) -> None:
        if name not in self._panes:
            module = importlib.import_module(f"tui.panes.{name}")
            self._panes[name] = getattr(module, _PANE_CLASSES[name])()
            await self._body.mount(self._panes[name])
        if name != self._current:
            self._pointed_at = next((c for c in self.concerns[:1] if c.pane == name), None)
        self._current = name
        for pane in self._panes.values():
            pane.display = pane is self.pane
        self.pane.focus_panel(None)
        self._draw_bars()
        self.refresh_now()

    def action_panel(self, step: int) -> None:
        self.pane.focus_panel(step)

    def action_retreat(self) -> None:
        if (table := self._table()) and table.filter:
            table.set_filter("")
        else:
            self.pane.focus_panel(None)

    def action_filter(self) -> None:
        from tui.dialogs.choices import FilterDialog

        if table := self._table():
            self.push_screen(FilterDialog(table))

    def action_order(self) -> None:
        if table := self._table():
            table.order_by_next()

    def action_reverse(self) -> None:
        if table := self._table():
            table.reverse()

    def action_why(self) -> None:
        if self.outage:
            self._open(self.outage)
        else:
            self._open(alerts.why(self.concerns[0]) if self.concerns else "Nothing is wrong.")

    def action_explain(self) -> None:
        self._open(alerts.ask_what_to_explain())

    def action_help(self) -> None:
        from tui.dialogs.help import help_page

        self._open(help_page(PANES[self._current], self._allowed()))
