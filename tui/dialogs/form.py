"""Asks before anything is changed, and stays open with the cause if the change is refused."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label

from appliance.client.connection import Connection
from appliance.client.shapes import TokenboothError
from tui import words
from tui.commands import Form, Page
from tui.feed import off_loop


class FormDialog(ModalScreen[str | Page | Form | None]):
    AUTO_FOCUS = "Input, #confirm"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel"),
        Binding("down", "app.focus_next"),
        Binding("up", "app.focus_previous"),
    ]

    def __init__(self, form: Form, box: Connection) -> None:
        super().__init__()
        self._form, self._box = form, box
        self._outcome = Label(id="outcome")
        self._is_sending = False

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title = Content(words.plain(self._form.title))
            yield Label(Content(words.plain(self._form.consequence)), id="consequence")
            for field in self._form.fields:
                with Horizontal(classes="field"):
                    yield Label(Content(field.label))
                    yield Input(field.value, field.hint, name=field.name, compact=True)
            yield self._outcome
            with Horizontal(id="buttons"):
                yield Button("Enter: confirm", "primary", id="confirm", compact=True)
                yield Button("Esc: cancel", id="cancel", compact=True)

    def on_mount(self) -> None:
        # While a button shows that it was pressed, it ignores Enter.
        self.query_one("#confirm", Button).active_effect_duration = 0

    def on_input_submitted(self) -> None:
        self._confirm()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "confirm":
            self._confirm()
        else:
            self.action_cancel()

    def action_cancel(self) -> None:
        """What has been sent cannot be called back, so its outcome is waited for."""
        if not self._is_sending:
            self.dismiss(None)

    def _confirm(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            self._outcome.update("Sending…")
            self.run_worker(self._send())

    async def _send(self) -> None:
        answers = {field.name or "": field.value.strip() for field in self.query(Input)}
        try:
            outcome = await off_loop(lambda: self._form.submit(self._box, answers))
        except TokenboothError as error:
            self._outcome.update(Content.styled(f"✗ {words.plain(str(error))}", "$error"))
            self._is_sending = False
        else:
            if isinstance(outcome, str) and self._box.gateway_lagging:
                outcome += " The gateway has not picked it up yet."
            self.dismiss(outcome)
