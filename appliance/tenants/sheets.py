"""Finds the table in a CSV file, however a spreadsheet saved it."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from appliance.errors import Invalid

_SEPARATORS = (",", ";", "\t", "|")
_MOST_TITLE_ROWS = 30
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Western text has few accents in a row, and none of the bytes that Mac and DOS use for them.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{3}|[\x81-\x90\x98-\x9f\xa1\xa2\xa4-\xbf]")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_FORCED_TEXT = re.compile(r"""="(.*)"|'([=+\-@0-9].*)""")


class Line(Struct, frozen=True):
    number: int
    cells: list[str]


class Sheet(Struct, frozen=True):
    header: Line
    # With the empty ones.
    lines: list[Line]


def decode(content: bytes, encoding: str | None) -> tuple[str, bool]:
    """The text, and whether it was taken to be Windows-1252 for want of anything better."""
    if content.startswith(_WORKBOOKS):
        raise Invalid("That is a workbook. Save its sheet as 'CSV UTF-8' and import that.")
    marked = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    try:
        if marked is None and encoding is None and b"\0" in content[:4]:
            marked = "utf-16-be" if content[0] == 0 else "utf-16-le"
        return content.decode(marked or encoding or "utf-8"), False
    except UnicodeDecodeError as error:
        if not (marked or encoding or _NOT_WESTERN.search(content)):
            return content.decode("cp1252"), True
        line = content.count(b"\n", 0, error.start) + 1
        raise Invalid(
            f"Line {line} is not {marked or encoding or 'UTF-8'} text. Save the file as "
            "'CSV UTF-8', or name its encoding with --encoding."
        ) from None
    except (LookupError, ValueError):
        raise Invalid(f"{encoding!r} is not an encoding. Give one like cp1250.") from None


def find_sheet(text: str, score: Callable[[list[str]], int]) -> Sheet | None:
    """The header is the early row that scores highest, under whichever separator gives it that."""
    text = text.rstrip("\x1a")
    best, found = 0, None
    for separator in _SEPARATORS:
        for line in _early_lines(text, separator):
            if (points := score(line.cells)) > best:
                best, found = points, (separator, line)
    if found is None:
        return None
    separator, header = found
    lines = _lines(text, separator, strict=True, skip=header.number - 1)
    return Sheet(next(lines), list(lines))


def _early_lines(text: str, separator: str) -> Iterator[Line]:
    lines = _lines(text, separator, strict=False, skip=0)
    try:
        yield from (line for _, line in zip(range(_MOST_TITLE_ROWS), lines, strict=False))
    except Invalid:
        return


def _lines(text: str, separator: str, *, strict: bool, skip: int) -> Iterator[Line]:
    source = io.StringIO(text.lstrip("\ufeff"), newline=None).readlines()[skip:]
    if strict:
        # Padding after a closing quote is harmless, and would otherwise be an error.
        padded = re.compile(f'" +(?={re.escape(separator)}|$)')
        source = [padded.sub('"', line) if '""' not in line else line for line in source]
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict)
    number = skip + 1
    try:
        for cells in reader:
            yield Line(number, [_plain(cell) for cell in cells])
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"Line {number} is not valid CSV ({error}). Check its quotes.") from None


def _plain(cell: str) -> str:
    text = cell.translate(_INVISIBLE).replace("\u00a0", " ").strip()
    forced = _FORCED_TEXT.fullmatch(text)
    return (forced[1] or forced[2] or "") if forced else text
