"""What a key can do. The key bar, the palette and the help are all made from these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rich.text import Text

from appliance.client.connection import Connection

Subject = TypeVar("Subject")
Answers = Mapping[str, str]
# Gives the lines for a width.
Layout = Callable[[int], list[Text]]

ADMIN = ("admin",)
BILLING = ("admin", "billing")
ANYONE = ("admin", "billing", "read-only")


class Field(NamedTuple):
    name: str
    label: str
    value: str = ""
    hint: str = ""


@dataclass(frozen=True)
class Page:
    """Something to read. `load` runs in a thread."""

    title: str
    load: Callable[[Connection], Layout]
    # It is loaded again and again, and opens at its end.
    follow: bool = False


@dataclass(frozen=True)
class Form:
    """Nothing is sent until it is confirmed.

    `submit` runs in a thread. It says what it did, or gives what is to open next.
    """

    title: str
    consequence: str
    submit: Callable[[Connection, Answers], "str | Page | Form"]
    fields: Sequence[Field] = ()


@dataclass(frozen=True)
class Command:
    key: str
    label: str
    meaning: str
    # What the key would open or call now. None where it does not apply to what is selected.
    opening: Callable[[], Form | Page | Callable[[], None] | None]
    roles: tuple[str, ...] = ADMIN


class Incident(NamedTuple):
    """`start` runs in a thread. What it returns is shown to the operator."""

    label: str
    start: Callable[[], str | None]


def upon(
    selected: Callable[[], Subject | None], make: Callable[[Subject], Form | Page | None]
) -> Callable[[], Form | Page | None]:
    """The form keeps the subject that it was made for, wherever a refresh moves the cursor."""
    return lambda: None if (subject := selected()) is None else make(subject)


class General(NamedTuple):
    """A key that works on every screen, with the name of the app's action."""

    key: str
    action: str
    meaning: str


PANES = {
    "overview": "Overview",
    "pools": "Pools",
    "tenants": "Tenants",
    "slo": "SLO",
    "gpus": "GPUs",
}
GENERAL = (
    *(
        General(str(number), f"open('{name}')", f"Go to {title}")
        for number, (name, title) in enumerate(PANES.items(), 1)
    ),
    General("w", "why", "Why: explain the most urgent alert or trouble"),
    General("E", "explain", "Explain an alert, a request or a pool by its id"),
    General("tab", "panel(1)", "Next panel; in a small window it also brings up hidden ones"),
    General("shift+tab", "panel(-1)", "Previous panel"),
    General("escape", "retreat", "Clear the filter, or go back to the first panel"),
    General("/", "filter", "Filter the table"),
    General("o", "order", "Sort the table by its next column"),
    General("O", "reverse", "Reverse the order"),
    General(":", "command_palette", "Search the commands"),
    General("?", "help", "Help"),
    General("q", "quit", "Quit; the box keeps running"),
)
