"""Tenants: live use against limits, money, refusals, keys and running requests."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container

from appliance.client import screens
from appliance.client.shapes import (
    KeyLine,
    RunningRequest,
    TenantDetail,
    TenantLine,
    TenantsSnapshot,
)
from tui import words
from tui.actions import alerts, tenants
from tui.colours import BAD, DIM, GOOD, WARN
from tui.commands import ANYONE, BILLING, Command, Form, upon
from tui.drawing import apart, bar, pressure, side_by_side
from tui.feed import Frame, Wish
from tui.panes.base import Pane
from tui.widgets.panel import Panel
from tui.widgets.table import Column, Table

_FEW_DAYS = 3


class Tenants(Pane[TenantsSnapshot]):
    SHARING = ("account", "requests", "keys")

    def __init__(self) -> None:
        super().__init__()
        self._tenants = Table(
            "Tenants",
            "tenants",
            _COLUMNS,
            lambda tenant: tenant.name,
            empty="No tenants. `tokenbooth tenant add` makes one.",
            searched=lambda tenant: f"{tenant.name} {tenant.tier} {_state(tenant)[0]}",
        )
        self._account = Panel("Account", "account")
        self._keys = Table("Keys", "keys", self._key_columns(), lambda k: k.id, empty="No keys.")
        self._requests = Table(
            "Requests",
            "requests",
            self._request_columns(),
            lambda r: r.id,
            empty="None is running.",
        )

    def compose(self) -> ComposeResult:
        yield self._tenants
        yield Container(self._account, self._requests, self._keys, id="details")

    def wish(self) -> Wish[TenantsSnapshot]:
        tenant = self._tenants.selected
        return Wish(partial(screens.tenants, tenant=tenant.name if tenant else None))

    def commands(self) -> list[Command]:
        def tenant() -> TenantLine | None:
            return self._tenants.selected

        def key() -> KeyLine | None:
            return self._keys.selected if self._keys.has_focus else None

        def request() -> RunningRequest | None:
            return self._requests.selected if self._requests.has_focus else None

        explain = upon(request, lambda chosen: alerts.explanation(chosen.id))
        return [
            Command("x", "revoke", "Revoke the key, in Keys", upon(key, self._revoke)),
            Command(
                "x", "cancel", "Cancel the request, in Requests", upon(request, tenants.cancel)
            ),
            Command("e", "explain", "Explain the request, in Requests", explain, ANYONE),
            Command("t", "top up", "Top up the tenant", upon(tenant, self._top_up), BILLING),
            Command("s", "suspend", "Suspend the tenant", upon(tenant, tenants.suspend)),
            Command("u", "resume", "Resume the tenant", upon(tenant, tenants.resume)),
            Command("r", "rotate salt", "Rotate the tenant's salts", upon(tenant, tenants.rotate)),
        ]

    def draw(self, frame: Frame[TenantsSnapshot]) -> None:
        everyone, detail = frame.snapshot.tenants, frame.snapshot.detail
        busy = sum(1 for tenant in everyone if tenant.tokens or tenant.streams)
        self._tenants.describe(
            f"{busy:,} of {len(everyone):,} busy · {frame.snapshot.pulse.currency}"
        )
        # By what they have spent today, which unlike their use does not jump about.
        self._tenants.update(sorted(everyone, key=lambda tenant: -tenant.today_nano))
        self._tenants.styles.height = len(everyone) + 3
        tenant = self._tenants.selected
        for panel in (self._account, self._keys, self._requests):
            panel.describe(tenant.name if tenant else "")
        if tenant and detail and detail.name == tenant.name:
            self._account.show(lambda width, _: _account_lines(tenant, detail, width))
            self._keys.update(sorted(detail.keys, key=lambda key: key.state != "active"))
            self._requests.update(detail.requests)
            return
        # Another tenant's keys must never be under the cursor.
        self._account.say(words.LOADING if tenant else "")
        self._keys.update(None if tenant else [])
        self._requests.update(None if tenant else [])
        if tenant:
            self.post_message(self.Wants())

    def _top_up(self, tenant: TenantLine) -> Form | None:
        return tenants.top_up(tenant, self.frame.snapshot.pulse.currency) if self.frame else None

    def _revoke(self, key: KeyLine) -> Form | None:
        return tenants.revoke(key, owner.name) if (owner := self._tenants.selected) else None

    def _key_columns(self) -> list[Column[KeyLine]]:
        def last_use(key: KeyLine) -> str:
            if key.last_used_at:
                return f"{words.age(key.last_used_at, self.now())} ago"
            return key.last_used_day or "never"

        def recency(key: KeyLine) -> float | None:
            if key.last_used_at:
                return float(f"{key.last_used_at:%Y%m%d.%H%M%S}")
            return float(key.last_used_day.replace("-", "")) if key.last_used_day else None

        return [
            Column("KEY", lambda k: k.id),
            Column("NAME", lambda k: k.name or words.NOTHING),
            Column("SCOPES", lambda k: " ".join(k.scopes), spare=1),
            Column("STATE", lambda k: words.signed(k.state, GOOD if k.state == "active" else DIM)),
            Column("LAST USE", last_use, recency),
        ]

    def _request_columns(self) -> list[Column[RunningRequest]]:
        def seconds(request: RunningRequest) -> float:
            return (self.now() - request.admitted_at).total_seconds()

        def state(request: RunningRequest) -> Text | str:
            if request.cancelled or request.engine_id is None:
                return words.styled("cancelled" if request.cancelled else "queued", WARN)
            return f"engine {request.engine_id}"

        return [
            # The start of an id is its time, which neighbours share.
            Column("REQUEST", lambda r: f"…{r.id[-12:]}"),
            Column("MODEL", lambda r: r.model),
            Column("KEY", lambda r: r.key_id, spare=2),
            Column("ON", state),
            Column("FOR", lambda r: words.span(seconds(r)), seconds),
            Column("PROMPT", lambda r: words.count(r.prompt_tokens), lambda r: r.prompt_tokens),
            Column(
                "OUTPUT", lambda r: words.count(r.completion_tokens), lambda r: r.completion_tokens
            ),
            Column("HELD", lambda r: words.money(r.hold_nano), lambda r: r.hold_nano, spare=1),
        ]


def _state(tenant: TenantLine) -> tuple[str, str]:
    if tenant.state != "active":
        return tenant.state, WARN if tenant.state == "suspended" else DIM
    if tenant.arrears_nano:
        return "arrears", BAD
    low = tenant.days_left is not None and tenant.days_left < _FEW_DAYS
    return ("low", WARN) if low else ("active", GOOD)


def _uses(tenant: TenantLine) -> list[tuple[str, int, int | None]]:
    limits = tenant.limits
    return [
        ("Requests/min", tenant.requests, limits.rpm),
        ("Tokens/min", tenant.tokens, limits.tpm),
        ("Streams", tenant.streams, limits.streams),
    ]


def _of_limit(used: int, limit: int | None) -> Text:
    figure = words.styled(words.count(used), pressure(used / limit, "") if limit else "")
    return figure + words.styled(f"/{words.count(limit) if limit else '∞'}", DIM)


def _fullest(tenant: TenantLine) -> float:
    return max((used / limit for _, used, limit in _uses(tenant) if limit), default=0)


def _days(days: float | None) -> Text:
    if days is None:
        return words.styled(words.NOTHING, DIM)
    text = ">999" if days > 999 else f"{days:.0f}" if days >= 10 else f"{days:.1f}"
    return words.styled(text, WARN if days < _FEW_DAYS else "")


def _if_any(amount: int, text: str, colour: str) -> Text:
    return words.styled(text, colour) if amount else words.styled("0", DIM)


_COLUMNS: list[Column[TenantLine]] = [
    Column("TENANT", lambda t: t.name),
    Column("STATE", lambda t: words.signed(*_state(t))),
    Column("TIER", lambda t: t.tier, spare=6),
    Column("OF LIMIT", lambda t: bar(_fullest(t), 8), _fullest),
    Column("REQ/MIN", lambda t: _of_limit(t.requests, t.limits.rpm), lambda t: t.requests, spare=5),
    Column("TOK/MIN", lambda t: _of_limit(t.tokens, t.limits.tpm), lambda t: t.tokens, spare=2),
    Column(
        "STREAMS", lambda t: _of_limit(t.streams, t.limits.streams), lambda t: t.streams, spare=4
    ),
    Column("TODAY", lambda t: words.money(t.today_nano), lambda t: t.today_nano),
    Column("BALANCE", lambda t: words.money(t.balance_nano), lambda t: t.balance_nano),
    Column("DAYS", lambda t: _days(t.days_left), lambda t: t.days_left),
    Column(
        "ARREARS",
        lambda t: _if_any(t.arrears_nano, words.money(t.arrears_nano), BAD),
        lambda t: t.arrears_nano,
        spare=3,
    ),
    Column(
        "REFUSED",
        lambda t: _if_any(t.refused, words.count(t.refused), WARN),
        lambda t: t.refused,
        spare=1,
    ),
]


def _account_lines(tenant: TenantLine, detail: TenantDetail, width: int) -> list[Text]:
    half = (width - 3) // 2

    def line(label: str, figure: Text | str) -> Text:
        return apart(words.styled(label, DIM), Text.assemble(figure), half)

    use = [
        apart(
            words.styled(f"{label:<13}", DIM)
            + bar(used / limit if limit else 0, max(4, half - 26)),
            _of_limit(used, limit),
            half,
        )
        for label, used, limit in _uses(tenant)
    ]
    use.append(
        line("Refused in the last hour", _if_any(tenant.refused, f"{tenant.refused:,}", WARN))
    )
    use += [line(f"  {code}", f"{times:,}") for code, times in detail.refusals.items()]
    budget = "" if detail.budget_nano is None else f" of {words.money(detail.budget_nano)}"
    funds = [
        line("Balance", words.money(tenant.balance_nano)),
        line("Days left at this pace", _days(tenant.days_left)),
        line("Arrears", _if_any(tenant.arrears_nano, words.money(tenant.arrears_nano), BAD)),
        line("Held", words.money(detail.held_nano)),
        line("Credit line", words.money(detail.credit_line_nano)),
        line("This month", words.money(detail.month_spent_nano) + budget),
    ]
    return side_by_side([use, funds], half, gap=3)
