"""Service levels: burn for each window, budget left, and history."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container

from appliance.client import screens
from appliance.client.shapes import History, Percentiles, Slo, SloReport, Snapshot
from tui import words
from tui.actions import alerts
from tui.colours import BAD, DIM, GOOD
from tui.commands import ANYONE, Command, Page
from tui.drawing import chart, facts
from tui.feed import Frame, HistoryQuery, Wish
from tui.panes.base import Pane
from tui.widgets import burn
from tui.widgets.lists import concern_table
from tui.widgets.panel import Panel
from tui.widgets.table import Column, Table

# Minutes in all, and in a step.
_RANGES = {"hour": (60, 1), "day": (1440, 15), "28 days": (28 * 1440, 360)}
_WINDOWS = {"5m": 0, "30m": 4, "1h": 0, "2h": 7, "6h": 1, "1d": 5, "3d": 2}


class Slos(Pane[Snapshot]):
    SHARING = ("history", "indicators", "alerts")

    def __init__(self) -> None:
        super().__init__()
        self._slos = Table(
            "Objectives", "slos", _COLUMNS, lambda s: (s.pool, s.tier, s.sli), empty=""
        )
        self._history = Panel("History", "history")
        self._indicators = Panel("Indicators", "indicators")
        self._alerts = concern_table(self.now)
        self._range = next(iter(_RANGES))

    def compose(self) -> ComposeResult:
        yield self._slos
        yield Container(self._history, self._indicators, self._alerts, id="details")

    def wish(self) -> Wish[Snapshot]:
        slo = self._slos.selected
        query = HistoryQuery(slo.pool, slo.tier, *_RANGES[self._range]) if slo else None
        return Wish(screens.pulse, slo=True, history=query)

    def commands(self) -> list[Command]:
        def explain() -> Page | None:
            slo = None if self._alerts.has_focus else self._slos.selected
            return alerts.explanation(slo.pool) if slo else None

        return [
            Command(
                "h",
                "history",
                "History of an hour, a day or 28 days",
                lambda: self._next_range,
                ANYONE,
            ),
            Command("e", "explain", "Explain the objective's pool", explain, ANYONE),
            *alerts.concern_commands(
                lambda: self._alerts.selected if self._alerts.has_focus else None
            ),
        ]

    def draw(self, frame: Frame[Snapshot]) -> None:
        report = frame.slo
        self._slos.empty = "Nothing measured yet." if report else "They cannot be read."
        self._slos.describe(_terms(report) if report else "")
        self._slos.update(report.slos if report else [])
        self._slos.styles.height = len(report.slos if report else []) + 3
        self._alerts.update(frame.concerns)
        slo = self._slos.selected
        self._indicators.describe(f"{slo.pool}, {slo.tier}" if slo else "")
        self._indicators.show(
            lambda width, _: _indicator_lines(report, slo, width) if report else []
        )
        self._history.describe(f"burn of {burn.SLIS[slo.sli]}, last {self._range}" if slo else "")
        if slo is None:
            self._history.say("")
        elif frame.wish.history != self.wish().history:
            self._history.say(words.LOADING)
            self.post_message(self.Wants())
        elif frame.history is None:
            self._history.say("It cannot be read.")
        else:
            self._history.show(partial(_history_lines, frame.history, slo))

    def _next_range(self) -> None:
        names = list(_RANGES)
        self._range = names[(names.index(self._range) + 1) % len(names)]
        if self.frame:
            self.draw(self.frame)


def _terms(report: SloReport) -> str:
    drill = f" · DRILL: windows are {report.speed_up:g}× shorter" if report.speed_up != 1 else ""
    return f"over {report.period_days} days{drill}"


def _burn_column(window: str, spare: int) -> Column[Slo]:
    rate = partial(burn.rate, window=window)
    return Column(window, lambda slo: burn.rate_text(rate(slo)), rate, spare=spare)


_COLUMNS: list[Column[Slo]] = [
    Column("POOL", lambda s: s.pool),
    Column("TIER", lambda s: s.tier),
    Column("INDICATOR", lambda s: burn.SLIS[s.sli]),
    Column("OBJECTIVE", lambda s: s.objective, spare=8),
    Column("STATE", burn.state),
    Column("MET", lambda s: words.known(s.attainment, "{:.2%}"), lambda s: s.attainment, spare=3),
    Column("BUDGET", lambda s: burn.budget_bar(s, 12), spare=9),
    Column("LEFT", burn.budget_text, lambda s: s.budget_left),
    *(_burn_column(window, spare) for window, spare in _WINDOWS.items()),
]


def _history_lines(history: History, slo: Slo, width: int, height: int) -> list[Text]:
    burns = " ".join(f"{b.window} {burn.rate_text(b.rate).plain}" for b in slo.burns)
    rates = [point.burn.get(slo.sli) for point in history.points]
    size = width, height - 1
    return [
        words.styled(f"{slo.objective}  ", "bold") + words.styled(burns, DIM),
        *chart(
            rates,
            history.step_seconds,
            size,
            burn.rate_words,
            burn.rate_colour,
            least_top=1,
            whole=True,
        ),
    ]


def _indicator_lines(report: SloReport, slo: Slo | None, width: int) -> list[Text]:
    pairs: list[tuple[str, Text | str]] = []
    for each in report.recent:
        if slo and (each.pool, each.tier) == (slo.pool, slo.tier):
            seen = each.indicators
            pairs += [
                (
                    f"Last {words.span(report.recent_seconds)}",
                    f"{seen.requests:,} requests, {_rate(seen.availability)} available, "
                    f"{_rate(seen.goodput)} goodput",
                ),
                (
                    "Rates",
                    f"{_rate(seen.shed_rate)} shed, {_rate(seen.abort_rate)} aborted, "
                    f"{_rate(seen.prefix_hit_rate)} prefix hits",
                ),
                ("First token", _percentiles(seen.first_token)),
                ("Per token", _percentiles(seen.per_token)),
                ("Queue wait", _percentiles(seen.queue_wait)),
            ]
    pairs += [
        (
            "Engines",
            f"{words.known(e.waiting)} waiting, KV up to {words.share(e.kv_use)}, "
            f"{words.count(e.preemptions_per_minute)} preemptions a minute",
        )
        for e in report.engines
        if slo and e.pool == slo.pool
    ]
    isolation = {True: GOOD, False: BAD, None: DIM}[report.isolation_healthy]
    aborts = ", ".join(f"{each.tenant} {each.abort_rate:.0%}" for each in report.aborts)
    pairs += [
        ("Isolation", words.signed(report.isolation, isolation)),
        ("Settlement lag", words.span(report.settlement_lag_seconds)),
        ("Gateway down", f"{words.span(report.gateway_down_seconds)} in {report.period_days} days"),
        ("Most aborts", aborts or "none"),
    ]
    return facts(pairs, width)


def _rate(share: float | None) -> str:
    return words.known(share, "{:.1%}")


def _percentiles(seen: Percentiles | None) -> str:
    if seen is None:
        return words.NOTHING
    return ", ".join(
        f"{name} {words.latency(getattr(seen, name))}" for name in ("p50", "p95", "p99")
    )
