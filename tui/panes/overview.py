"""Is the box healthy, who uses it, and what does it earn?"""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from appliance.client import screens
from appliance.client.shapes import OverviewSnapshot, SloReport, TenantUse
from tui import words
from tui.actions.alerts import concern_commands
from tui.colours import ACCENT, DIM
from tui.commands import Command
from tui.drawing import apart, bar, chart, fit, wrapped
from tui.feed import Frame, Wish
from tui.panes.base import Pane
from tui.widgets import burn
from tui.widgets.gpu_map import gpu_map
from tui.widgets.lists import concern_table, event_lines, pool_table
from tui.widgets.panel import Panel

_WIDE = 42


class Overview(Pane[OverviewSnapshot]):
    def __init__(self) -> None:
        super().__init__()
        self._gpus = Panel("GPUs", "map")
        self._tokens = Panel("Output tokens/s", "tokens")
        self._tenants = Panel("Tenants", "busiest")
        self._burn = Panel("Burn", "burn")
        self._pools = pool_table().add_class("extra")
        self._alerts = concern_table(self.now)
        self._events = Panel("Decisions", "events")
        self._tokens.can_focus = False

    def compose(self) -> ComposeResult:
        yield self._gpus
        yield Horizontal(self._tokens, self._tenants, self._burn, id="figures")
        yield self._pools
        yield self._alerts
        yield self._events

    def panels(self) -> list[Panel]:
        pools = [self._pools] if self.is_roomy else []
        return [self._alerts, self._events, self._gpus, self._tenants, self._burn, *pools]

    def wish(self) -> Wish[OverviewSnapshot]:
        return Wish(screens.overview, slo=True)

    def commands(self) -> list[Command]:
        return concern_commands(lambda: self._alerts.selected)

    def draw(self, frame: Frame[OverviewSnapshot]) -> None:
        box, roomy = frame.snapshot, self.is_roomy
        self._gpus.describe(", ".join(dict.fromkeys(gpu.name for gpu in box.gpus.gpus)))
        tiles = gpu_map(box, self.app.size.width - 4, roomy=roomy)
        self._gpus.styles.height = len(tiles) + 2
        self._gpus.show(lambda _width, _height: tiles)
        self._tokens.show(
            lambda *size: chart(box.tokens_a_second, box.step_seconds, size, words.count)
        )
        self._tenants.show(lambda width, height: _tenant_lines(box.tenants, width)[:height])
        self._burn.show(lambda width, height: _burn_lines(frame.slo, width)[:height])
        self._pools.styles.height = min(8, max(1, len(box.pools))) + 3
        self._pools.update(box.pools)
        self._alerts.styles.height = min(6 if roomy else 2, len(frame.concerns)) + 3
        self._alerts.update(frame.concerns)
        self._events.show(
            lambda width, _: event_lines(
                box.events, box.pulse.at, width, wrap=self._events.has_focus
            )
        )


def _tenant_lines(tenants: list[TenantUse], width: int) -> list[Text]:
    if not tenants:
        return wrapped(words.styled("No tenant has sent a request today.", DIM), width)
    wide, most = width >= _WIDE, max(tenant.tokens for tenant in tenants) or 1
    heading = f"{'RUN':>5}" * wide + f"{'TOK/MIN':>8}{'TODAY':>8}"
    lines = [apart(Text(), words.styled(heading, DIM), width)]
    for tenant in tenants:
        figures = Text(f"{words.count(tenant.tokens):>5}{words.money(tenant.today_nano):>8}")
        if wide:
            use = bar(tenant.tokens / most, min(16, width - 36), ACCENT)
            figures = use + f"{tenant.streams:>5}   " + figures
        lines.append(apart(words.styled(tenant.name), figures, width))
    return lines


def _burn_lines(report: SloReport | None, width: int) -> list[Text]:
    """In a narrow panel, the worst of each indicator."""
    if not (report and report.slos):
        nothing = "Nothing measured yet." if report else "It cannot be read."
        return wrapped(words.styled(nothing, DIM), width)
    wide, slos = width >= _WIDE, sorted(report.slos, key=burn.urgency)
    if not wide:
        slos = [slo for n, slo in enumerate(slos) if all(s.sli != slo.sli for s in slos[:n])]
    windows = ("5m", "1h") if wide else ("1h",)
    heading = "".join(f"{window:>6}" for window in windows) + f"{'LEFT':>6}"
    lines = [apart(Text(), words.styled(heading, DIM), width)]
    for slo in slos:
        name = burn.state(slo)[:2] + burn.SLIS[slo.sli].ljust(12 * wide)
        if wide:
            name += words.styled(f" {slo.pool}" + f" {slo.tier}" * (slo.tier != "shared"), DIM)
        figures = [*(burn.rate_text(burn.rate(slo, w)) for w in windows), burn.budget_text(slo)]
        figured = Text().join(fit(figure, 6, right=True) for figure in figures)
        lines.append(apart(name, figured[1:], width))
    return lines
