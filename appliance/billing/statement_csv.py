"""A statement as one flat table. Its `amount` column adds up from opening to closing."""

import csv
import io
from collections.abc import Iterator

from appliance.billing.money import format_amount
from appliance.billing.statements import Statement

_COLUMNS = (
    *("tenant", "month", "status", "line", "day", "description", "reference", "funding", "key_id"),
    *("requests", "prompt_tokens", "cached_tokens", "completion_tokens"),
    *("input_price", "cached_price", "output_price", "amount", "currency"),
)
_MONEY = {"input_price", "cached_price", "output_price", "amount"}
# With the full-width forms, which some spreadsheets take for the same signs.
_FORMULA_STARTS = tuple("=+-@\t\r＝＋－＠")

_Row = dict[str, str | int | None]


def statement_csv(statement: Statement) -> str:
    output = io.StringIO()
    # Everything is quoted, so a name stays one cell where ';' is the separator too.
    writer = csv.DictWriter(output, _COLUMNS, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    common: _Row = {
        "tenant": statement.tenant,
        "month": statement.month,
        "status": "closed" if statement.closed else "open",
        "currency": statement.currency,
    }
    for row in _rows(statement):
        writer.writerow({name: _cell(name, value) for name, value in (common | row).items()})
    return output.getvalue()


def _cell(column: str, value: str | int | None) -> str | int | None:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
    return format_amount(value) if value is not None and column in _MONEY else value


def _rows(statement: Statement) -> Iterator[_Row]:
    yield {"line": "opening_balance", "amount": statement.opening_balance_nano}
    yield {"line": "opening_arrears", "amount": -statement.opening_arrears_nano}
    for entry in statement.credits:
        yield {
            "line": entry.kind,
            "day": entry.day,
            "description": entry.reason,
            "reference": entry.charge or entry.reference,
            "funding": entry.funding,
            "amount": entry.amount_nano,
        }
    for fee in statement.fees:
        yield {
            "line": "fee",
            "day": fee.day,
            "description": fee.name,
            "reference": fee.reference,
            "amount": -fee.amount_nano,
        }
    for used in statement.usage:
        yield {
            "line": "usage",
            "description": used.description,
            "key_id": used.key_id,
            "requests": used.requests,
            "prompt_tokens": used.prompt_tokens,
            "cached_tokens": used.cached_tokens,
            "completion_tokens": used.completion_tokens,
            "input_price": used.input_nano,
            "cached_price": used.cached_nano,
            "output_price": used.output_nano,
            "amount": -used.cost_nano,
        }
    yield {"line": "closing_balance", "amount": statement.closing_balance_nano}
    yield {"line": "closing_arrears", "amount": -statement.closing_arrears_nano}
