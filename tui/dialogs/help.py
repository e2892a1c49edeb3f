"""The help, which lists only what this operator may do."""

from collections.abc import Sequence

from rich.text import Text

from tui import words
from tui.colours import ACCENT
from tui.commands import GENERAL, Command, Page
from tui.drawing import wrapped

_MOVING = [
    ("↑ ↓ j k", "Move; also PgUp, PgDn, Home, End and the wheel"),
    ("click", "Pick a tab, a row or a key; a column's title sorts by it"),
]
_SIGNS = [
    ("● ▲ ✗ ○", "Well; worth a look; wrong; off or unknown"),
    ("? -", "Not known; nothing to measure"),
    ("· _", "In a chart: no value; zero"),
    ("2.0×", "Burn: at 1× the error budget lasts exactly its period"),
]


def help_page(title: str, commands: Sequence[Command]) -> Page:
    sections = {
        title: [(command.key, command.meaning) for command in commands],
        "Everywhere": [*((each.key, each.meaning) for each in GENERAL), *_MOVING],
        "Signs": _SIGNS,
    }

    def layout(width: int) -> list[Text]:
        lines = []
        for heading, entries in sections.items():
            lines += [Text(), words.styled(heading, "bold")] if entries else []
            for key, meaning in entries:
                lines += wrapped(words.styled(meaning), width, words.styled(f"  {key:<11}", ACCENT))
        return lines[1:]

    return Page("Help", lambda _: layout)
