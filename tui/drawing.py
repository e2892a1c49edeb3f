"""Bars, charts and lists of facts, as lines of text."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from rich.console import Console
from rich.text import Text

from tui import words
from tui.colours import ACCENT, BAD, DIM, FAINT, WARN, shaded

Series = Sequence[float | None]

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_AXIS_WIDTH = 8
_WRAPPER = Console(width=200, color_system=None)


def pressure(share: float | None, calm: str = ACCENT) -> str:
    """The colour of something that is so full."""
    return calm if share is None or share < 0.8 else WARN if share < 0.95 else BAD


def bar(share: float | None, width: int, colour: str | None = None) -> Text:
    if share is None:
        return words.styled(words.UNKNOWN.ljust(width), DIM)
    full = min(width, max(share > 0, round(share * width)))
    return Text.assemble(("■" * full, colour or pressure(share)), ("·" * (width - full), FAINT))


def fit(text: Text, width: int, *, right: bool = False) -> Text:
    fitted = text.copy()
    fitted.truncate(max(0, width), overflow="ellipsis")
    (fitted.pad_left if right else fitted.pad_right)(max(0, width - fitted.cell_len))
    return fitted


def apart(left: Text, right: Text, width: int) -> Text:
    """The left gives way."""
    return fit(left, width - right.cell_len - 1) + " " + right


def wrapped(text: Text, width: int, lead: Text | str = "") -> list[Text]:
    """Later lines are indented as far as `lead` reaches."""
    first = Text.assemble(lead)
    lines = text.wrap(_WRAPPER, max(10, width - first.cell_len), overflow="fold")
    indent = Text(" " * first.cell_len)
    return [(indent if number else first) + line for number, line in enumerate(lines)]


def facts(pairs: Iterable[tuple[str, Text | str]], width: int) -> list[Text]:
    listed = list(pairs)
    label_width = max((len(label) for label, _ in listed), default=0) + 2
    return [
        line
        for label, value in listed
        for line in wrapped(
            words.styled(value) if isinstance(value, str) else value,
            width,
            words.styled(label.ljust(label_width), DIM),
        )
    ]


def side_by_side(blocks: Sequence[Sequence[Text]], width: int, gap: int = 1) -> list[Text]:
    """Each block gets `width` cells."""
    return [
        Text(" " * gap).join(fit(b[line] if line < len(b) else Text(), width) for b in blocks)
        for line in range(max(map(len, blocks), default=0))
    ]


def chart(
    series: Series,
    step_seconds: int,
    size: tuple[int, int],
    label: Callable[[float], str],
    colour: Callable[[float], str] = lambda _: ACCENT,
    *,
    least_top: float = 0,
    whole: bool = False,
) -> list[Text]:
    """Columns from 0 up, the newest on the right, with a dot where there is no value.

    It shows the latest steps that fit. With `whole` it shows all, and a column is its steps' peak.
    """
    width, height = max(1, size[0] - _AXIS_WIDTH), size[1]
    shown = series if whole else series[-width:]
    values = _resampled(shown, width)
    top = max([least_top, *(value for value in values if value is not None)])
    rows = max(1, height - (height > 4))
    eighths = [max(1, round(value / top * rows * 8)) if value else 0 for value in values]
    lines = []
    for row in reversed(range(rows)):
        mark = label(top) if row == rows - 1 and top else "0" if row == 0 else ""
        line = words.styled(f"{mark:>{_AXIS_WIDTH - 1}} ", DIM)
        cells = []
        for value, level in zip(values, eighths, strict=True):
            if value:
                block = _EIGHTHS[min(8, max(0, level - row * 8))]
                cells.append((block, shaded(colour(value), 0.55 + 0.45 * (row + 1) / rows)))
            else:
                cells.append((" " if row else "·" if value is None else "_", FAINT))
        # One span for each run of a colour: a span a cell costs many times as much to draw.
        for style, run in groupby(cells, key=itemgetter(1)):
            line.append("".join(block for block, _ in run), style)
        lines.append(line)
    if rows < height:
        began = words.styled(f"{'':{_AXIS_WIDTH}}{words.span(len(shown) * step_seconds)} ago", DIM)
        lines.append(apart(began, words.styled("now", DIM), size[0]))
    return lines


def _resampled(series: Series, width: int) -> list[float | None]:
    edges = [column * len(series) // width for column in range(width + 1)]
    groups = (series[edges[c] : max(edges[c] + 1, edges[c + 1])] for c in range(width))
    return [max((v for v in group if v is not None), default=None) for group in groups]
