"""Pools, their engines and latency, the scaler's reasons, and rollouts."""

from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container

from appliance.client import screens
from appliance.client.shapes import (
    EngineLine,
    EngineView,
    Latency,
    PoolDetail,
    PoolsSnapshot,
    PoolView,
    RolloutView,
    figure,
)
from tui import words
from tui.actions import alerts, gpus, pools
from tui.colours import BAD, DIM, GOOD, WARN
from tui.commands import ANYONE, Command, upon
from tui.concerns import Concern
from tui.drawing import apart, bar, chart, facts, fit, side_by_side
from tui.feed import Frame, Wish
from tui.panes.base import Pane
from tui.widgets.lists import event_lines, kv_use, pool_table
from tui.widgets.panel import Panel
from tui.widgets.table import Column, Table

_ENGINE_STATES = {"ready": GOOD, "failed": BAD, "stopped": DIM}
_ROLLOUT_STATES = {"running": GOOD, "promoted": GOOD, "rolled_back": BAD, "aborted": DIM}
_STANDINGS = {
    "ok": ("ok", GOOD),
    "few": ("too few", DIM),
    "unsure": ("unsure", WARN),
    "worse": ("worse", BAD),
}


class Pools(Pane[PoolsSnapshot]):
    SHARING = ("latency", "scaler", "rollout")

    def __init__(self) -> None:
        super().__init__()
        self._pools = pool_table()
        self._engines = Table(
            "Engines", "engines", self._engine_columns(), lambda e: e.engine.id, empty="No engines."
        )
        self._latency = Panel("Latency", "latency")
        self._scaler = Panel("Scaler", "scaler")
        self._rollout = Panel("Rollout", "rollout")

    def compose(self) -> ComposeResult:
        yield self._pools
        yield self._engines
        yield Container(self._latency, self._scaler, self._rollout, id="details")

    def wish(self) -> Wish[PoolsSnapshot]:
        pool = self._pool()
        return Wish(partial(screens.pools, pool=pool.name if pool else None))

    def point_at(self, concern: Concern) -> None:
        self._pools.select(lambda line: line.pool.name == concern.pool)

    def commands(self) -> list[Command]:
        pool, engine, rollout = self._pool, self._engine, self._its_rollout
        explain = upon(pool, lambda chosen: alerts.explanation(chosen.name))
        return [
            Command("s", "scale", "Set the pool's least and most engines", upon(pool, pools.scale)),
            Command("a", "advance", "Advance the rollout", upon(rollout, pools.advance)),
            Command("x", "abort", "Abort the rollout", upon(rollout, pools.abort)),
            Command("l", "log", "Follow the engine's log", upon(engine, pools.log), ANYONE),
            Command("e", "explain", "Explain the pool's last minutes", explain, ANYONE),
            Command("d", "drain", "Drain the engine's GPU", upon(engine, gpus.drain_under)),
            Command("r", "restart", "Replace the pool's engines", upon(pool, pools.restart)),
        ]

    def draw(self, frame: Frame[PoolsSnapshot]) -> None:
        self._pools.styles.height = min(8 if self.is_roomy else 3, len(frame.snapshot.pools)) + 3
        self._pools.update(frame.snapshot.pools)
        pool, detail = self._pool(), self._detail()
        for panel in (self._engines, self._latency, self._scaler, self._rollout):
            panel.describe(pool.name if pool else "")
        if detail:
            self._engines.update(sorted(detail.engines, key=lambda e: e.engine.state == "ready"))
        else:
            self._engines.update(None if pool else [])
        if not (pool and detail):
            for panel in (self._latency, self._scaler, self._rollout):
                panel.say(words.LOADING if pool else "")
            if pool:
                self.post_message(self.Wants())
            return
        self._latency.show(partial(_latency_lines, detail))
        self._scaler.show(
            lambda width, _: [*_sizing(pool, width), *event_lines(detail.events, self.now(), width)]
        )
        self._rollout.show(lambda width, _: _rollout_lines(detail.rollout, width))

    def _pool(self) -> PoolView | None:
        return line.pool if (line := self._pools.selected) else None

    def _engine(self) -> EngineView | None:
        return line.engine if (line := self._engines.selected) else None

    def _detail(self) -> PoolDetail | None:
        """None until that of the pool under the cursor has come."""
        pool, detail = self._pool(), self.frame.snapshot.detail if self.frame else None
        return detail if pool and detail and detail.name == pool.name else None

    def _its_rollout(self) -> RolloutView | None:
        return detail.rollout if (detail := self._detail()) else None

    def _engine_columns(self) -> list[Column[EngineLine]]:
        def if_serving(line: EngineLine, text: Text | str) -> Text | str:
            return text if line.engine.state in ("ready", "draining") else words.NOTHING

        def load(line: EngineLine) -> Text | str:
            running, slots = line.engine.running, line.engine.slots
            return if_serving(line, bar(None if running is None else running / (slots or 1), 12))

        def seconds(line: EngineLine) -> float:
            return (self.now() - line.engine.since).total_seconds()

        return [
            Column("ID", lambda e: str(e.engine.id), lambda e: e.engine.id),
            Column("GPU", lambda e: ",".join(map(words.known, e.engine.gpu_indexes)) or "CPU"),
            Column(
                "STATE",
                lambda e: words.signed(e.engine.state, _ENGINE_STATES.get(e.engine.state, WARN)),
            ),
            Column("FOR", lambda e: words.span(seconds(e)), seconds),
            Column("LOAD", load, spare=2),
            Column(
                "RUN",
                lambda e: if_serving(e, words.known(e.engine.running)),
                lambda e: e.engine.running,
            ),
            Column(
                "WAIT",
                lambda e: if_serving(e, words.known(e.engine.waiting)),
                lambda e: e.engine.waiting,
            ),
            Column(
                "KV", lambda e: if_serving(e, kv_use(e.engine.kv_use)), lambda e: e.engine.kv_use
            ),
            Column("HIT", lambda e: words.share(e.hit_rate, words.NOTHING), lambda e: e.hit_rate),
            Column("PROGRESS", self._progress, fills=True),
        ]

    def _progress(self, line: EngineLine) -> str:
        engine, pool = line.engine, self._pool()
        if engine.state == "starting" and pool and pool.cold_start_seconds:
            usual = words.span(pool.cold_start_seconds)
            return f"{engine.detail or 'starting'}; a start takes about {usual}"
        return engine.detail or ("to be replaced" if engine.outdated else "")


def _latency_lines(detail: PoolDetail, width: int, height: int) -> list[Text]:
    half = (width - 3) // 2

    def plot(name: str, series: Latency) -> list[Text]:
        pairs = zip(reversed(series.median[-12:]), reversed(series.p99), strict=False)
        median, p99 = next((pair for pair in pairs if pair[0] is not None), (None, None))
        latest = Text.assemble(
            ("p50 ", DIM), words.latency(median), (" p99 ", DIM), words.latency(p99)
        )
        lines = chart(series.p99, detail.step_seconds, (half, height - 1), words.latency)
        return [
            apart(
                words.styled(name, "bold") + words.styled(" (p99)" * (half > 45), DIM), latest, half
            ),
            *lines,
        ]

    plots = [plot("First token", detail.first_token), plot("Per token", detail.per_token)]
    return side_by_side(plots, half, gap=3)


def _sizing(pool: PoolView, width: int) -> list[Text]:
    sizes = (
        f"demand asks for {words.known(pool.wanted)}, and it gets {words.known(pool.target)}, "
        f"within {pool.min_replicas} to {pool.max_replicas}"
    )
    pairs: list[tuple[str, Text | str]] = [("Engines", sizes)]
    if pool.trouble:
        pairs.append(("Trouble", words.signed(pool.trouble, WARN)))
    if pool.schedule:
        pairs.append(("Schedule", "; ".join(pool.schedule)))
    return facts(pairs, width)


def _rollout_lines(rollout: RolloutView | None, width: int) -> list[Text]:
    if rollout is None:
        return [words.styled("This model has had no rollout.", DIM)]
    state = words.signed(rollout.state.replace("_", " "), _ROLLOUT_STATES[rollout.state])
    verdict = rollout.verdict
    note = verdict.reason if verdict and rollout.state == "running" else rollout.note
    steps = " → ".join(f"{step:g}%" for step in rollout.steps)
    lines = facts([("State", state + words.styled(f", in steps of {steps}. {note}"))], width)

    def row(label: str, arms: list[str], standing: Text | None = None, style: str = "") -> Text:
        cells = (fit(words.styled(arm, style), 16, right=True) for arm in arms)
        return Text("  ").join([fit(words.styled(label, DIM), 26), *cells, standing or Text()])

    versions = [rollout.champion, rollout.challenger]
    ready = [sum(p.ready for p in rollout.pools if p.version == version) for version in versions]
    lines += [
        row("", [f"champion {rollout.champion}", f"challenger {rollout.challenger}"], style="bold"),
        row("traffic", [f"{100 - rollout.percent:g}%", f"{rollout.percent:g}%"]),
        row("ready engines", [str(engines) for engines in ready]),
    ]
    for each in verdict.comparisons if verdict else ():
        figures = [figure(value, each.unit) for value in (each.champion, each.challenger)]
        label = each.metric if each.tier == "all" else f"{each.metric}, {each.tier}"
        lines.append(row(label, figures, words.signed(*_STANDINGS[each.standing])))
    return lines
