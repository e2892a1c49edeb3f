"""A framed stretch of lines. Only the lines that changed are drawn again, which spares SSH."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from tui import words
from tui.colours import DIM

# Gives the lines for a width and a height. They may be more, and are then scrolled.
Draw = Callable[[int, int], Sequence[Text]]

_FAR = 10**9


class Lines(Widget):
    def __init__(self, *, id: str | None = None, classes: str | None = None) -> None:  # noqa: A002
        super().__init__(id=id, classes=classes)
        self._draw: Draw = lambda _width, _height: []
        self._shown: Sequence[Text] = []

    def show(self, draw: Draw) -> None:
        self._draw = draw
        self.redraw()

    def say(self, text: str) -> None:
        self.show(lambda _width, _height: [words.styled(text, DIM)])

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        before, self._shown = self._shown, self.visible_lines(width, height)
        changed = [
            Region(0, y, width, 1)
            for y in range(max(len(before), len(self._shown)))
            if before[y : y + 1] != self._shown[y : y + 1]
        ]
        if changed:
            self.refresh(*changed)

    def visible_lines(self, width: int, height: int) -> Sequence[Text]:
        return self._draw(width, height)[:height]

    def render_line(self, y: int) -> Strip:
        line = self._shown[y] if y < len(self._shown) else Text()
        strip = Strip(line.render(self.app.console), line.cell_len).simplify()
        return strip.crop_extend(0, self.size.width, None).apply_style(self.rich_style)

    def on_resize(self) -> None:
        self.redraw()

    def on_show(self) -> None:
        self.redraw()


class Panel(Lines, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home,g", f"move(-{_FAR})"),
        Binding("end,G", f"move({_FAR})"),
    ]

    def __init__(self, title: str, name: str, *, at_end: bool = False) -> None:
        """`at_end`: it keeps to its last line, as a log does, until it is scrolled away."""
        super().__init__(id=name)
        self.title = title
        self.top = _FAR if at_end else 0
        self._keeps_to_end = at_end
        self._last_top = 0
        self._captions = ("", "")
        self._aside, self._hint, self._place = "", "", ""
        self._caption()

    def describe(self, aside: str) -> None:
        """Follows the title."""
        self._aside = aside
        self._caption()

    def hint(self, hint: str) -> None:
        self._hint = hint
        self._caption()

    def place(self, place: str) -> None:
        self._place = place
        self._caption()

    def visible_lines(self, width: int, height: int) -> Sequence[Text]:
        lines = self._draw(width, height)
        last = max(0, len(lines) - height)
        top = max(0, min(self.top, last))
        self.top = _FAR if self._keeps_to_end and top == last else top
        self._last_top = last
        self.place(f"{top + 1}-{top + height} of {len(lines)}" if last else "")
        return lines[top : top + height]

    def action_move(self, lines: int) -> None:
        self.top = min(self.top, self._last_top) + lines
        self.redraw()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 1))

    def on_focus(self) -> None:
        self.call_later(self.redraw)

    def on_blur(self) -> None:
        self.call_later(self.redraw)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop()
        self.action_move(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop()
        self.action_move(-1)

    def _caption(self) -> None:
        above = " · ".join(filter(None, (self.title, self._aside)))
        below = " · ".join(filter(None, (self._place, self._hint)))
        if (above, below) != self._captions:
            self._captions = above, below
            self.border_title = Content(words.plain(above))
            self.border_subtitle = Content(words.plain(below)) if below else None
