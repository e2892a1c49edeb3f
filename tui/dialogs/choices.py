"""The filter's line, and the list of incidents."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, Label, OptionList

from tui import words
from tui.commands import Incident
from tui.widgets.table import AnyTable


class FilterDialog(ModalScreen[None]):
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "clear")]

    def __init__(self, table: AnyTable) -> None:
        super().__init__()
        self._table = table

    def compose(self) -> ComposeResult:
        hint = f"filter {self._table.title.lower()}: Enter keeps it, Esc clears it"
        yield Horizontal(Label(" / "), Input(self._table.filter, hint, compact=True))

    def on_input_changed(self, event: Input.Changed) -> None:
        self._table.set_filter(event.value)

    def on_input_submitted(self) -> None:
        self.dismiss()

    def action_clear(self) -> None:
        self._table.set_filter("")
        self.dismiss()


class IncidentDialog(ModalScreen[Incident | None]):
    AUTO_FOCUS = "OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss")]

    def __init__(self, incidents: Sequence[Incident]) -> None:
        super().__init__()
        self._incidents = incidents

    def compose(self) -> ComposeResult:
        labels = (Content(words.plain(incident.label)) for incident in self._incidents)
        choices = OptionList(*labels, classes="dialog")
        choices.border_title = "Start an incident"
        choices.border_subtitle = "enter starts · esc closes"
        yield choices

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._incidents[event.option_index])
