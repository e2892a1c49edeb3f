"""Lengths of time, as people type and read them."""

import re

import click

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|d)")


def _seconds(text: str) -> float:
    if not (match := _DURATION.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a length of time. Write 50ms, 1.5s, 30m, 2h or 7d.")
    return round(float(match[1]) * _UNITS[match[2]], 6)


# A type of parameter, in seconds.
DURATION = click.types.FuncParamType(_seconds)
DURATION.name = "duration"


def duration_text(seconds: float) -> str:
    for unit, size in reversed(_UNITS.items()):
        if seconds >= size * (1 if size <= 1 else 2):
            return f"{seconds / size:.3g}{unit}"
    return "0s" if not seconds else "<1ms"


def age_text(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
