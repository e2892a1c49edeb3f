"""Writes the screens' snapshots and the README's screenshot: `scripts/screenshots [FOLDER]`.

With a folder, it also writes every screen there as a picture.
"""

import asyncio
import sys
from html import escape
from pathlib import Path

from rich.cells import cell_len

from tests.support.screen_driver import LARGE, SMALL, opened
from tests.support.screen_sample import SampleBox
from tests.support.shared_data import ROOT
from tui import colours

SNAPSHOTS = ROOT / "tests/screen/snapshots"
SCREENSHOT = ROOT / "docs/tui.svg"
# The keys that lead to each, from the start.
VIEWS = {
    "overview": "",
    "pools": "2",
    "pools-rollout": "2 down shift+tab",
    "tenants": "3",
    "tenants-keys": "3 shift+tab",
    "slo": "4",
    "gpus": "5",
    "explain": "w",
    "top-up": "3 t",
}
CASES = {
    f"{view}-{w}x{h}": (keys, (w, h)) for view, keys in VIEWS.items() for w, h in (SMALL, LARGE)
}

_WIDTH, _HEIGHT, _EDGE = 9, 20, 10
# Fonts differ in how these fill a cell, so they are drawn: as x, y, width and height in a cell.
_SHAPES = {
    **{c: [(0, 20 - 2.5 * n, 9, 2.5 * n)] for n, c in enumerate("▁▂▃▄▅▆▇█", 1)},
    "▌": [(0, 0, 4, 20)],
    "■": [(1, 6, 7, 8)],
}
for _signs, _thick in (("─│╭╮╰╯", 1), ("━┃┏┓┗┛", 2)):
    _left, _right = (0, 10, 4 + _thick, _thick), (4, 10, 5, _thick)
    _up, _down = (4, 0, _thick, 10), (4, 10, _thick, 10)
    _parts = [(0, 10, 9, _thick)], [(4, 0, _thick, 20)], [_right, _down], [_left, _down]
    _SHAPES |= zip(_signs, [*_parts, [_right, _up], [_left, _up]], strict=True)


def picture(strips):
    """An SVG that needs no particular font: each character is put in its cell."""
    backs, shapes, texts = [], {}, []
    for row, strip in enumerate(strips):
        x, y = _EDGE, _EDGE + row * _HEIGHT
        for text, style, _ in strip.simplify():
            ink, paper = _hex(style.color, colours.TEXT), _hex(style.bgcolor, colours.BACKGROUND)
            ink, paper = (paper, ink) if style.reverse else (ink, paper)
            if paper != colours.BACKGROUND:
                size = f'width="{cell_len(text) * _WIDTH}" height="{_HEIGHT}"'
                backs.append(f'<rect x="{x}" y="{y}" {size} fill="{paper}"/>')
            letters = []
            for character in text:
                for left, top, width, height in _SHAPES.get(character, ()):
                    outline = f"M{x + left} {y + top:g}h{width}v{height:g}h-{width}z"
                    shapes.setdefault(ink, []).append(outline)
                if character not in _SHAPES and character != " ":
                    letters.append(f'<tspan x="{x}">{escape(character)}</tspan>')
                x += cell_len(character) * _WIDTH
            if letters:
                weight = ' font-weight="bold"' if style.bold else ""
                texts.append(f'<text y="{y + 15}" fill="{ink}"{weight}>{"".join(letters)}</text>')
    width, height = strips[0].cell_length * _WIDTH + 2 * _EDGE, len(strips) * _HEIGHT + 2 * _EDGE
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-size="15" '
        "font-family=\"Menlo, 'DejaVu Sans Mono', Consolas, monospace\">",
        "<title>Tokenbooth's screen, with sample data</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{colours.BACKGROUND}"/>',
        *backs,
        *(f'<path fill="{ink}" d="{"".join(outlines)}"/>' for ink, outlines in shapes.items()),
        *texts,
        "</svg>\n",
    ]
    return "\n".join(parts)


def _hex(colour, otherwise):
    return otherwise if colour is None or colour.is_default else colour.get_truecolor().hex


async def look(keys, size):
    """The screen as text, and as a picture."""
    async with opened(SampleBox(), *keys.split(), size=size, note="SAMPLE DATA") as screen:
        return screen.text, picture(screen.strips())


async def screenshot():
    return (await look("", (160, 42)))[1]


async def main(folder=None):
    SNAPSHOTS.mkdir(parents=True, exist_ok=True)
    for name, case in CASES.items():
        text, svg = await look(*case)
        (SNAPSHOTS / f"{name}.txt").write_text(text)
        if folder:
            Path(folder, f"{name}.svg").write_text(svg)  # noqa: ASYNC240
    SCREENSHOT.write_text(await screenshot())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
