"""A table that formats only the rows in view, and keeps its cursor on a row's identity.

Textual's DataTable measures every cell of every row, which is too slow for a thousand tenants
that change every two seconds, and it cannot drop columns to fit a narrow window.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rich.text import Text
from textual import events
from textual.message import Message

from tui import words
from tui.colours import CURSOR, DIM
from tui.drawing import fit
from tui.widgets.panel import Panel

Row = TypeVar("Row")

_MARGIN = 2
_LEAST_FILL = 28


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    cell: Callable[[Row], Text | str]
    # What a column of figures is sorted by, largest first. Others are sorted by their text.
    figure: Callable[[Row], float | None] | None = None
    # Where they do not all fit, the highest goes first. 0 always stays.
    spare: int = 0
    widest: int = 32
    # It takes the room that is left.
    fills: bool = False

    def text(self, row: Row) -> Text:
        cell = self.cell(row)
        return words.styled(cell) if isinstance(cell, str) else cell


class Table(Panel, Generic[Row]):
    class Moved(Message):
        """The cursor is on another row."""

    def __init__(
        self,
        title: str,
        name: str,
        columns: Sequence[Column[Row]],
        key: Callable[[Row], object],
        *,
        empty: str,
        searched: Callable[[Row], str] | None = None,
    ) -> None:
        super().__init__(title, name)
        self.columns, self.empty = columns, empty
        self.filter = ""
        self._key = key
        self._searched = searched or self._all_text
        self._given: Sequence[Row] | None = None
        self.rows: list[Row] = []
        self._cursor = 0
        self._order: int | None = None
        self._reversed = False
        # A column never narrows until the window changes, so that figures do not jump about.
        self._widths: dict[int, int] = {}
        self._laid_out: dict[int, int] = {}
        self._gap = 1

    @property
    def selected(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    def update(self, rows: Sequence[Row] | None) -> None:
        """None: they are not known yet."""
        self._given = rows
        self._arrange()

    def set_filter(self, text: str) -> None:
        self.filter = text.strip()
        self._arrange()

    def select(self, wanted: Callable[[Row], bool]) -> None:
        if (found := next((n for n, row in enumerate(self.rows) if wanted(row)), None)) is not None:
            self.action_move(found - self._cursor)

    def order_by_next(self) -> None:
        """After the last column comes the order that it began with."""
        later = (n for n in self._laid_out if self._order is None or n > self._order)
        self._order, self._reversed = next(later, None), False
        self._arrange()

    def reverse(self) -> None:
        self._reversed = not self._reversed
        self._arrange()

    def action_move(self, lines: int) -> None:
        cursor = max(0, min(len(self.rows) - 1, self._cursor + lines))
        if cursor != self._cursor:
            self._cursor = cursor
            self.redraw()
            self.post_message(self.Moved())

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) is None:
            return
        if at.y:
            self.action_move(self.top + at.y - 1 - self._cursor)
            return
        edge = _MARGIN
        for number, width in self._laid_out.items():
            if at.x < (edge := edge + width + self._gap):
                self._reversed = number == self._order and not self._reversed
                self._order = number
                self._arrange()
                return

    def on_resize(self) -> None:
        self._widths.clear()

    def visible_lines(self, width: int, height: int) -> Sequence[Text]:
        room = max(1, height - 1)
        self.top = max(0, min(self.top, self._cursor, len(self.rows) - room))
        self.top = max(self.top, self._cursor - room + 1)
        where = f"{self._cursor + 1} of {len(self.rows):,}" if len(self.rows) > room else ""
        self.place(" ".join(filter(None, (where, self.filter and f"/{self.filter}"))))
        if not self.rows:
            nothing = "Nothing matches the filter. Esc clears it." if self._given else self.empty
            return [words.styled(words.LOADING if self._given is None else nothing, DIM)]
        cells = [[c.text(row) for c in self.columns] for row in self.rows[self.top :][:room]]
        titles = [self._heading(number) for number in range(len(self.columns))]
        self._lay_out([titles, *cells], width)
        lines = [self._line(texts, "  ", width) for texts in (titles, *cells)]
        current = self._cursor - self.top
        lines[current + 1] = self._line(cells[current], "▸ ", width)
        if self.has_focus:
            lines[current + 1].stylize("reverse" if self.app.no_color else f"on {CURSOR}")
        return lines

    def _arrange(self) -> None:
        before = None if self.selected is None else self._key(self.selected)
        wanted = self.filter.casefold().split()
        self.rows = [
            row
            for row in self._given or ()
            if all(word in self._searched(row).casefold() for word in wanted)
        ]
        self._sort()
        keys = [self._key(row) for row in self.rows]
        if before in keys:
            self._cursor = keys.index(before)
        else:
            self._cursor = max(0, min(self._cursor, len(keys) - 1))
            if keys or before is not None:
                self.post_message(self.Moved())
        self.redraw()

    def _sort(self) -> None:
        if self._order is None:
            self.rows = self.rows[::-1] if self._reversed else self.rows
            return
        column, sign = self.columns[self._order], 1 if self._reversed else -1
        if (figure := column.figure) is None:
            self.rows.sort(key=lambda r: column.text(r).plain.casefold(), reverse=self._reversed)
        else:
            # What is unknown comes last either way.
            self.rows.sort(key=lambda r: (1, 0) if (v := figure(r)) is None else (0, sign * v))

    def _heading(self, number: int) -> Text:
        column = self.columns[number]
        if number != self._order:
            return words.styled(column.title, DIM)
        falling = (column.figure is not None) != self._reversed
        return words.styled(column.title + ("↓" if falling else "↑"), "bold")

    def _lay_out(self, lines: list[list[Text]], width: int) -> None:
        for number, column in enumerate(self.columns):
            widest = _LEAST_FILL if column.fills else min(column.widest, width // 4)
            needed = min(max(widest, len(column.title) + 1), max(t[number].cell_len for t in lines))
            self._widths[number] = max(needed, self._widths.get(number, 0))
        shown, room = dict(self._widths), width - _MARGIN
        for number in sorted(shown, key=lambda n: -self.columns[n].spare):
            crowded = sum(shown.values()) + len(shown) - 1 > room
            if crowded and self.columns[number].spare and number != self._order:
                del shown[number]
        slack, gaps = room - sum(shown.values()), max(1, len(shown) - 1)
        filling = next((number for number in shown if self.columns[number].fills), None)
        self._gap = max(1, min(3 if filling is None else 2, slack // gaps))
        if filling is not None:
            shown[filling] += max(0, slack - self._gap * gaps)
        self._laid_out = shown

    def _line(self, texts: list[Text], margin: str, width: int) -> Text:
        cells = (
            fit(texts[number], cell_width, right=self.columns[number].figure is not None)
            for number, cell_width in self._laid_out.items()
        )
        return fit(Text(margin) + Text(" " * self._gap).join(cells), width)

    def _all_text(self, row: Row) -> str:
        return " ".join(column.text(row).plain for column in self.columns)


AnyTable = Table[Any]
