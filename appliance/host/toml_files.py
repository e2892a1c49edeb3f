"""Reads a TOML file that a person wrote into a typed struct.

A mistake is reported as `PATH, line N: what is wrong`.
"""

import math
import re
import tomllib
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from appliance.errors import Invalid, NotFound
from appliance.host.toml_mistakes import (
    KeyPath,
    Mistake,
    line_of,
    shape_mistake,
    syntax_mistake,
)
from appliance.host.user_files import saved_text

Shape = TypeVar("Shape")

# A row of nines that means "no limit" is read as this, which fits the store's integers.
_LARGEST_NUMBER = 10**15
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_toml(path: Path, shape: type[Shape]) -> Shape:
    try:
        return _convert(_decode(path.read_bytes()), shape)
    except FileNotFoundError as error:
        raise NotFound(f"There is no file {path}. Check the path.") from error
    except OSError as error:
        raise Invalid(f"Cannot read {path} ({error.strerror}).") from error
    except Mistake as mistake:
        place = f"{path}, line {mistake.line}" if mistake.line else str(path)
        raise Invalid(f"{place}: {mistake.what}") from None


def _decode(content: bytes) -> str:
    try:
        text = saved_text(content, "surrogateescape")
    except UnicodeError:
        raise Mistake(None, "this is not readable text. Save it as UTF-8.") from None
    # Joined files have a mark on a later line too, and some DOS tools end a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).rstrip("\x1a")


def _convert(text: str, shape: type[Shape]) -> Shape:
    try:
        # A price must not pass through a binary float.
        document = tomllib.loads(text, parse_float=Decimal)
    except tomllib.TOMLDecodeError as error:
        raise syntax_mistake(text, str(error)) from None
    except (ArithmeticError, ValueError, RecursionError):
        raise Mistake(None, "a value in it is too large or too deeply nested.") from None
    for keys, value in _values(document, ()):
        # An older encoding does no harm in a comment, but in a value it would be a guess.
        if isinstance(value, str) and _UNDECODED_BYTE.search(value):
            raise Mistake(line_of(text, keys), "this is not UTF-8. Save the file as UTF-8.")
        if isinstance(value, Decimal) and not math.isfinite(value):
            raise Mistake(line_of(text, keys), "this must be a finite number.")
    try:
        return msgspec.convert(_bounded(document), shape)
    except msgspec.ValidationError as error:
        raise shape_mistake(text, shape, str(error)) from None


def _bounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_bounded(inner) for inner in value]
    if isinstance(value, int | Decimal) and not -_LARGEST_NUMBER <= value <= _LARGEST_NUMBER:
        return type(value)(_LARGEST_NUMBER if value > 0 else -_LARGEST_NUMBER)
    return value


def _values(value: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    """Every name and every plain value, each with the keys that lead to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield (*keys, key), key
            yield from _values(inner, (*keys, key))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _values(inner, (*keys, index))
    else:
        yield keys, value
