"""How the admin API's answers look in a notebook. Every piece of text is escaped."""

import html
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct, structs

from appliance.billing.money import format_amount
from appliance.library.extra import require_extra
from appliance.observe.alerts.views import Route
from appliance.observe.webhooks import SetWebhook
from appliance.tenants.keys import IssuedKey
from appliance.tenants.operators import IssuedToken

if TYPE_CHECKING:
    import pandas

Item = TypeVar("Item", bound=Struct)

_MOST_ROWS = 200
# A notebook is saved with its outputs, and then shared.
_SECRETS: dict[type, str] = {
    IssuedKey: "key",
    IssuedToken: "token",
    Route: "secret",
    SetWebhook: "secret",
}
# Without these classes, text between two dollar signs would be set as a formula.
_TABLE = '<table class="tex2jax_ignore mathjax_ignore">'
_LEFT = ' style="text-align: left"'


class Listing(list[Item]):
    """A list that a notebook shows as a table. A column can be a path, as `reading.watts`."""

    def __init__(self, items: Iterable[Item], columns: Sequence[str]) -> None:
        super().__init__(items)
        self.columns = columns

    def df(self) -> "pandas.DataFrame":
        """Every field, with amounts as whole nano-units."""
        require_extra("pandas")
        import pandas

        return pandas.DataFrame([structs.asdict(item) for item in self])

    def _repr_html_(self) -> str:
        return _rows_html(self, self.columns)


class Collection(Generic[Item]):
    """Asks the box each time that it is iterated or shown."""

    @abstractmethod
    def list(self) -> Listing[Item]: ...

    def __iter__(self) -> Iterator[Item]:
        return iter(self.list())

    def __len__(self) -> int:
        return len(self.list())

    def df(self) -> "pandas.DataFrame":
        return self.list().df()

    def _repr_html_(self) -> str:
        return self.list()._repr_html_()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: see .list()>"


def facts_html(facts: Mapping[str, object]) -> str:
    rows = (f"<tr><th{_LEFT}>{_label(name)}</th>{_cell(name, v)}</tr>" for name, v in facts.items())
    return f"{_TABLE}{''.join(rows)}</table>"


def struct_html(item: Struct) -> str | None:
    """None for another library's struct, which IPython then shows in its own way."""
    if not type(item).__module__.startswith("appliance."):
        return None
    return facts_html(structs.asdict(_masked(item)))


def teach_ipython() -> None:
    """The answers stay the admin client's own types, and still show as tables."""
    if shell := "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        formatters = shell.display_formatter.formatters
        formatters["text/html"].for_type(Struct, struct_html)
        for shape in _SECRETS:
            formatters["text/plain"].for_type(shape, _print_masked)


def _print_masked(item: Struct, printer: Any, _: bool) -> None:
    printer.text(repr(_masked(item)))


def _masked(item: Struct) -> Struct:
    field = _SECRETS.get(type(item))
    if field is None or getattr(item, field) is None:
        return item
    return structs.replace(item, **{field: f"(hidden: read .{field})"})


def _rows_html(items: Sequence[Struct], columns: Sequence[str]) -> str:
    if not items:
        return "<p>None.</p>"
    head = "".join(f"<th{_LEFT}>{_label(name.rpartition('.')[2])}</th>" for name in columns)
    rows = "".join(
        f"<tr>{''.join(_cell(name, attrgetter(name)(item)) for name in columns)}</tr>"
        for item in items[:_MOST_ROWS]
    )
    more = f"<p>{len(items) - _MOST_ROWS:,} more.</p>" if len(items) > _MOST_ROWS else ""
    return f"{_TABLE}<thead><tr>{head}</tr></thead>{rows}</table>{more}"


def _label(name: str) -> str:
    return html.escape(name.removesuffix("_nano"))


def _cell(name: str, value: object) -> str:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return f"<td{'' if is_number else _LEFT}>{_value_html(name, value)}</td>"


def _value_html(name: str, value: object) -> str:
    match value:
        case None | [] | "":
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return format_amount(value) if name.endswith("_nano") else f"{value:,}"
        case float():
            return f"{value:,.4f}".rstrip("0").rstrip(".")
        case datetime():
            return f"{value:%Y-%m-%d %H:%M:%S} UTC"
        case Struct():
            return f"<details><summary>Show</summary>{struct_html(value)}</details>"
        case Mapping():
            return facts_html(value) if value else "–"
        case [Struct() as first, *_]:
            table = _rows_html(value, first.__struct_fields__)  # type: ignore[arg-type]
            return f"<details><summary>Show</summary>{table}</details>"
        case [*parts]:
            return ", ".join(_value_html(name, part) for part in parts)
    return html.escape(str(value))
