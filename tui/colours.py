"""The palette. Colour only ever repeats what a sign or a word says."""

from functools import cache

from textual.color import Color
from textual.theme import Theme

BACKGROUND = "#11151c"
TEXT = "#d5dae3"
DIM = "#8590a3"
FAINT = "#454f61"
CURSOR = "#27344a"
ACCENT = "#6cb6ff"
GOOD = "#6fd08c"
WARN = "#f0c05a"
BAD = "#ff7b72"
# None is green, amber or red, which stand for health.
POOLS = ("#6cb6ff", "#c49bff", "#56d4dd", "#f59ad0", "#a3b3ff", "#c8b9a6")

THEME = Theme(
    name="tokenbooth",
    primary=ACCENT,
    accent=ACCENT,
    foreground=TEXT,
    background=BACKGROUND,
    surface="#1a202b",
    panel=FAINT,
    success=GOOD,
    warning=WARN,
    error=BAD,
)


@cache
def shaded(colour: str, strength: float) -> str:
    return Color.parse(BACKGROUND).blend(Color.parse(colour), strength).hex
