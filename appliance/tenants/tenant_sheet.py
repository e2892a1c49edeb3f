"""Reads tenants from a sheet. It touches no store, and guesses nothing."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, get_args

from msgspec import Struct

from appliance.billing.credit_entries import Funding
from appliance.billing.money import parse_amount
from appliance.errors import Conflict, Invalid, did_you_mean
from appliance.tenants.checks import LIMIT_NAMES, refuse_secret
from appliance.tenants.sheet_numbers import Mark, evident_mark, read_number, refuse_rounded
from appliance.tenants.sheets import Line, Sheet, find_sheet
from appliance.tenants.tenants import NewTenant, Tier, check_name, check_terms

MOST_ROWS = 5_000
# A cell of notes can span lines.
_MOST_LINES = 10 * MOST_ROWS
_FILLED_LINE = re.compile(r"\w[^\r\n]*")

_AMOUNTS = ("credit", "budget", "credit_line")
_NUMBERS = (*LIMIT_NAMES, *_AMOUNTS, "weight")
_CHOICES: dict[str, dict[str, object]] = {
    "tier": {tier: tier for tier in get_args(Tier)},
    "funding": {funding: funding for funding in get_args(Funding)},
    "always_usage": {"yes": True, "no": False, "true": True, "false": False, "1": True, "0": False}
    | {"y": True, "n": False},
}
COLUMNS = ("name", *_NUMBERS, *_CHOICES, "contact", "external_id")
_HEADINGS = {column.replace("_", ""): column for column in COLUMNS} | {
    **dict.fromkeys(["tenant", "tenantname"], "name"),
    **dict.fromkeys(["openingcredit", "openingbalance", "balance"], "credit"),
    "monthlybudget": "budget",
    "email": "contact",
}
_UNIT = re.compile(r"\s*[(\[]([A-Za-z]{3})[)\]]$")
_NOT_A_TENANT = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt):?|[-=_ ]+|#.*", re.IGNORECASE
)
_NO_VALUE = re.compile(r"#[A-Z/0]+[!?]?|#+|n/?a|null|none|nan|\\N|[-–—]", re.IGNORECASE)


class ImportOrder(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    csv: str
    dry_run: bool = False
    # None: as the file's own numbers show.
    decimal_mark: Mark | None = None
    # For rows that name none.
    funding: Funding = "paid"
    ignored_columns: tuple[str, ...] = ()


class TenantRow(Struct, frozen=True, kw_only=True):
    line: int
    tenant: NewTenant
    # The terms that the row fills in.
    given: tuple[str, ...]
    credit_nano: int
    funding: Funding


@contextmanager
def on_line(number: int) -> Iterator[None]:
    try:
        yield
    except (Invalid, Conflict) as error:
        raise type(error)(f"Line {number}: {error} Nothing was imported.") from None


def read_tenants(order: ImportOrder, currency: str) -> list[TenantRow]:
    # Before it is parsed: a million short rows would busy the controller for half a minute.
    if any(islice(_FILLED_LINE.finditer(order.csv), _MOST_LINES, None)):
        raise Invalid(f"The file has over {_MOST_LINES:,} lines. Give up to {MOST_ROWS:,} tenants.")
    sheet = find_sheet(order.csv, _header_score)
    if sheet is None:
        raise Invalid(
            "The file has no header row with a column 'name'. "
            f"Add one; the other columns can be {', '.join(COLUMNS[1:])}."
        )
    with on_line(sheet.header.number):
        columns = _columns(sheet, order.ignored_columns, currency)
    records = list(_records(sheet, columns))
    if not 0 < len(records) <= MOST_ROWS:
        raise Invalid(f"The file has {len(records):,} tenants. Give from 1 to {MOST_ROWS:,}.")
    mark = order.decimal_mark or evident_mark(
        (cells[column], column in LIMIT_NAMES)
        for _, cells in records
        for column in cells.keys() & _NUMBERS
    )
    rows = []
    for number, cells in records:
        with on_line(number):
            values = {
                column: _value(column, text, mark, currency) for column, text in cells.items()
            }
            rows.append(_row(number, values, order.funding))
    return rows


def _squeezed(heading: str) -> str:
    return re.sub(r"[\W_]", "", _UNIT.sub("", heading).casefold())


def _header_score(cells: list[str]) -> int:
    known = {_HEADINGS.get(_squeezed(cell)) for cell in cells} - {None}
    return len(known) if "name" in known else 0


def _columns(sheet: Sheet, ignored: tuple[str, ...], currency: str) -> dict[int, str | None]:
    """By position. None is a column that is left out on purpose."""
    columns: dict[int, str | None] = {}
    for place, heading in enumerate(sheet.header.cells):
        column = _HEADINGS.get(_squeezed(heading))
        if heading and _squeezed(heading) in map(_squeezed, ignored):
            columns[place] = None
        elif column in columns.values() and column is not None:
            raise Invalid(f"Two columns give the {column}. Remove one.")
        elif column is not None:
            if (unit := _UNIT.search(heading)) and unit[1].upper() != currency:
                raise Invalid(f"The column {heading!r} is not in {currency}. Convert it.")
            columns[place] = column
        elif heading:
            refuse_secret("header", heading)
            raise Invalid(
                f"The column {heading[:80]!r} is not known.{did_you_mean(heading[:80], COLUMNS)} "
                "Rename it, or leave it out with --ignore."
            )
        elif place == 0 and _numbers_the_rows(sheet.lines):
            columns[place] = None
    return columns


def _numbers_the_rows(lines: list[Line]) -> bool:
    firsts = [line.cells[0] for line in lines if any(line.cells)]
    return any(firsts == [str(n + start) for n in range(len(firsts))] for start in (0, 1))


def _records(sheet: Sheet, columns: dict[int, str | None]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each tenant's line, and its cells that are filled."""
    width, after_gap = len(sheet.header.cells), False
    for line in sheet.lines:
        if not any(line.cells) or line.cells == sheet.header.cells:
            after_gap = True
            continue
        filled = {place: text for place, text in enumerate(line.cells) if text}
        cells = {column: text for place, text in filled.items() if (column := columns.get(place))}
        with on_line(line.number):
            if filled.keys() - columns.keys():
                raise Invalid(
                    "It has a value under no heading. Put quotes round any cell that holds the "
                    "separator, or give the column a heading."
                )
            if "name" not in cells:
                raise Invalid("It has no name. Give one, or remove the row.")
            refuse_secret("row", " ".join(filled.values()))
            lone = len(filled) == 1 and len(columns) > 1 and (after_gap or len(line.cells) < width)
            if lone or _NOT_A_TENANT.fullmatch(cells["name"]):
                raise Invalid(
                    f"{cells['name'][:80]!r} looks like a note or a total. Remove the row; "
                    "if it is a tenant, use `tokenbooth tenant add`."
                )
        after_gap = False
        yield line.number, cells


def _value(column: str, text: str, mark: Mark | None, currency: str) -> object:
    try:
        if _NO_VALUE.fullmatch(text) and (column != "name" or text.startswith("#")):
            raise Invalid("is not a value. Correct it, or leave the cell empty.")
        if choices := _CHOICES.get(column):
            if text.casefold() not in choices:
                raise Invalid(f"is not known. Write one of {', '.join(choices)}.")
            return choices[text.casefold()]
        if column not in _NUMBERS:
            refuse_rounded(text)
            return unicodedata.normalize("NFC", text)
        unit = currency if column in _AMOUNTS else None
        number = read_number(text, mark, whole=column in LIMIT_NAMES, currency=unit)
    except Invalid as error:
        raise Invalid(f"The {column.replace('_', ' ')} {text[:80]!r} {error}") from None
    if column in _AMOUNTS:
        return parse_amount(number)
    return int(number) if column in LIMIT_NAMES else float(number)


def _row(line: int, values: dict[str, Any], funding: Funding) -> TenantRow:
    credit, funding = values.pop("credit", 0), values.pop("funding", funding)
    terms = {f"{name}_nano" if name in _AMOUNTS else name: value for name, value in values.items()}
    tenant = NewTenant(**terms)
    check_name(tenant.name)
    check_terms(tenant)
    given = tuple(term for term in terms if term != "name")
    return TenantRow(line=line, tenant=tenant, given=given, credit_nano=credit, funding=funding)
