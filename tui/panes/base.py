"""What the five screens share."""

from abc import abstractmethod
from datetime import datetime
from typing import Any, ClassVar, Generic

from textual import events
from textual.containers import Container
from textual.message import Message

from tui.commands import Command
from tui.concerns import Concern
from tui.feed import Frame, Shown, Wish
from tui.widgets.panel import Panel

# From this size on, a screen shows all its panels at once.
ROOMY = (140, 40)


class Pane(Container, Generic[Shown]):
    # In a small window these panels take turns in one place.
    SHARING: ClassVar[tuple[str, ...]] = ()

    class Wants(Message):
        """Its wish has changed."""

    def __init__(self) -> None:
        super().__init__()
        self.frame: Frame[Shown] | None = None
        self._front = next(iter(self.SHARING), None)

    @abstractmethod
    def wish(self) -> Wish[Shown]: ...

    @abstractmethod
    def draw(self, frame: Frame[Shown]) -> None: ...

    @abstractmethod
    def commands(self) -> list[Command]: ...

    def panels(self) -> list[Panel]:
        """In the order of the Tab key. The first has the focus at first."""
        panels = {panel.id: panel for panel in self.query(Panel)}
        sharing = [panels.pop(name) for name in self.SHARING]
        return [*panels.values(), *sharing]

    def point_at(self, concern: Concern) -> None:
        """Puts the cursor on what a concern is about."""

    @property
    def is_roomy(self) -> bool:
        return self.app.size.width >= ROOMY[0] and self.app.size.height >= ROOMY[1]

    def now(self) -> datetime:
        """By the box's clock, so that stale data does not seem to age."""
        assert self.frame
        return self.frame.snapshot.pulse.at

    def show(self, frame: Frame[Shown]) -> None:
        self.frame = frame
        self.draw(frame)

    def focus_panel(self, step: int | None) -> None:
        """None: the first."""
        panels = self.panels()
        current = next((n for n, panel in enumerate(panels) if panel.has_focus), 0)
        panel = panels[0 if step is None else (current + step) % len(panels)]
        self._bring_up(panel)
        self.screen.set_focus(panel)

    def on_mount(self) -> None:
        self._arrange()

    def on_resize(self) -> None:
        self._arrange()
        if self.frame:
            self.draw(self.frame)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(event.widget, Panel):
            self._bring_up(event.widget)

    def on_table_moved(self) -> None:
        if self.frame:
            self.draw(self.frame)

    def _bring_up(self, panel: Panel) -> None:
        if panel.id in self.SHARING and panel.id != self._front:
            self._front = panel.id
            self._arrange()

    def _arrange(self) -> None:
        self.set_class(self.is_roomy, "roomy")
        sharing = [panel for panel in self.query(Panel) if panel.id in self.SHARING]
        for panel in sharing:
            panel.display = self.is_roomy or panel.id == self._front
            others = ", ".join(other.title for other in sharing if other is not panel)
            panel.hint("" if self.is_roomy else f"tab: {others}")


AnyPane = Pane[Any]
