"""Each GPU's health and readings, with their source and age."""

from datetime import datetime
from functools import partial

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container

from appliance.client import screens
from appliance.client.shapes import GpusSnapshot, GpuView, Reading
from tui import words
from tui.actions import gpus
from tui.colours import BAD, DIM, WARN
from tui.commands import Command, upon
from tui.concerns import Concern
from tui.drawing import Series, bar, chart, facts, side_by_side, wrapped
from tui.feed import Frame, Wish
from tui.panes.base import Pane
from tui.widgets.gpu_map import health, memory, why_none
from tui.widgets.lists import event_lines
from tui.widgets.panel import Panel
from tui.widgets.table import Column, Table

# It shows as warm this far below the temperature at which it slows down.
_WARM_CELSIUS = 5
_STEP_SECONDS, _STEPS = 5, 180


class Gpus(Pane[GpusSnapshot]):
    SHARING = ("reading", "events", "trend")

    def __init__(self) -> None:
        super().__init__()
        self._gpus = Table("GPUs", "gpus", _COLUMNS, lambda gpu: gpu.uuid, empty="")
        self._reading = Panel("Readings", "reading")
        self._events = Panel("Events", "events")
        self._trend = Panel("Trend", "trend")
        # The box keeps only the last readings, so these are what this screen has seen, by step.
        self._seen: dict[int, dict[str, Reading]] = {}

    def compose(self) -> ComposeResult:
        yield self._gpus
        yield Container(self._trend, self._reading, self._events, id="details")

    def wish(self) -> Wish[GpusSnapshot]:
        return Wish(screens.gpus)

    def point_at(self, concern: Concern) -> None:
        self._gpus.select(lambda gpu: concern.subject in (f"gpu {gpu.index}", f"gpu {gpu.uuid}"))

    def commands(self) -> list[Command]:
        def gpu() -> GpuView | None:
            return self._gpus.selected

        return [
            Command("c", "cordon", "Cordon the GPU: no new engine", upon(gpu, gpus.cordon)),
            Command("d", "drain", "Drain the GPU: move its engine away", upon(gpu, gpus.drain)),
            Command("u", "uncordon", "Uncordon the GPU", upon(gpu, gpus.uncordon)),
        ]

    def draw(self, frame: Frame[GpusSnapshot]) -> None:
        box, now = frame.snapshot.gpus, frame.snapshot.pulse.at
        released = box.released_until and f"driver released until {box.released_until:%H:%M:%S}"
        self._gpus.describe(released or ", ".join(dict.fromkeys(gpu.name for gpu in box.gpus)))
        self._gpus.empty = why_none(box)
        self._gpus.styles.height = min(16 if self.is_roomy else 8, len(box.gpus)) + 3
        self._gpus.update(box.gpus)
        gpu = self._gpus.selected
        self._reading.describe(f"{gpu.label} · {_sources(gpu).plain}" if gpu else "")
        self._reading.show(lambda width, _: _reading_lines(gpu, now, width) if gpu else [])
        self._events.show(lambda width, _: event_lines(frame.snapshot.events, now, width))
        step = int(now.timestamp()) // _STEP_SECONDS
        steps = range(step - _STEPS + 1, step + 1)
        self._seen = {number: seen for number, seen in self._seen.items() if number in steps}
        self._seen[step] = {each.uuid: each.reading for each in box.gpus}
        readings = [self._seen.get(n, {}).get(gpu.uuid, Reading()) for n in steps if gpu]
        self._trend.describe(f"{gpu.label}, while this screen is open" if gpu else "")
        self._trend.show(partial(_trend_lines, readings))


def _trend_lines(readings: list[Reading], width: int, height: int) -> list[Text]:
    if not readings:
        return []
    half, last = (width - 3) // 2, readings[-1]

    def plot(name: str, series: Series, unit: str, top: float | None) -> list[Text]:
        label = f"{{:.0f}} {unit}".format
        lines = chart(series, _STEP_SECONDS, (half, height - 1), label, least_top=top or 0)
        return [words.styled(name, "bold"), *lines]

    power = plot("Power", [r.watts for r in readings], "W", last.limit_watts)
    heat = plot("Temperature", [r.celsius for r in readings], "°C", last.slowdown_celsius)
    return side_by_side([power, heat], half, gap=3)


def _temperature(gpu: GpuView) -> Text:
    celsius, limit = gpu.reading.celsius, gpu.reading.slowdown_celsius
    warm = celsius is not None and limit is not None and celsius >= limit - _WARM_CELSIUS
    return words.styled(words.known(celsius, "{:.0f}°C"), WARN if warm else "")


def _power(gpu: GpuView) -> str:
    watts = (words.known(w, "{:.0f}") for w in (gpu.reading.watts, gpu.reading.limit_watts))
    return "/".join(watts)


def _power_bar(gpu: GpuView) -> Text:
    watts, limit = gpu.reading.watts, gpu.reading.limit_watts
    return bar(watts / limit if watts is not None and limit else None, 10)


def _throttles(gpu: GpuView) -> Text | str:
    if (throttles := gpu.reading.throttles) is None:
        return words.UNKNOWN
    return words.styled(", ".join(throttles), WARN) if throttles else "no"


def _errors(errors: int | None, colour: str = WARN) -> Text:
    return words.styled(words.count(errors), colour if errors else "")


def _ecc(gpu: GpuView) -> Text:
    return _errors(gpu.reading.corrected_ecc, "") + "/" + _errors(gpu.reading.uncorrected_ecc, BAD)


def _sources(gpu: GpuView) -> Text:
    sources = [
        words.styled(
            f"{each.source} {words.span(each.age_seconds)}{' stale' * each.stale}",
            WARN if each.stale else DIM,
        )
        for each in gpu.sources
    ]
    return Text(", ").join(sources) or words.styled("never read", WARN)


def _standing(gpu: GpuView) -> Text:
    return words.styled(gpu.state, "" if gpu.standing in ("usable", "unproven") else WARN)


_COLUMNS: list[Column[GpuView]] = [
    Column("#", lambda g: words.known(g.index), lambda g: g.index),
    Column("HEALTH", health),
    Column("STATE", _standing),
    Column("POOL", lambda g: g.pool or words.NOTHING, spare=4),
    Column(
        "BUSY",
        lambda g: words.known(g.reading.busy_percent, "{:.0f}%"),
        lambda g: g.reading.busy_percent,
        spare=6,
    ),
    Column("TEMP", _temperature, lambda g: g.reading.celsius),
    Column("POWER", _power_bar, spare=7),
    Column("WATTS", _power, lambda g: g.reading.watts),
    Column("GiB", memory, lambda g: g.reading.used_bytes),
    Column("THROTTLE", _throttles, spare=1),
    Column("ECC", _ecc, lambda g: g.reading.uncorrected_ecc, spare=1),
    Column("XID", lambda g: words.styled(str(g.xids[0].xid), WARN) if g.xids else words.NOTHING),
    Column(
        "NVLINK",
        lambda g: _errors(g.reading.nvlink_errors),
        lambda g: g.reading.nvlink_errors,
        spare=5,
    ),
    Column(
        "PCIE", lambda g: _errors(g.reading.pcie_replays), lambda g: g.reading.pcie_replays, spare=5
    ),
    Column("READ BY", _sources, spare=5, widest=40),
]


def _reading_lines(gpu: GpuView, now: datetime, width: int) -> list[Text]:
    reading, half = gpu.reading, (width - 3) // 2
    notes = [c.text + (f" (by {c.operator})" if c.operator else "") for c in gpu.causes]
    notes += [t for t in gpu.troubles if not any(t in cause.text for cause in gpu.causes)]
    colour = BAD if gpu.health == "fault" else WARN
    remap = " (failed)" if reading.remap_failed else " (pending)" if reading.remap_pending else ""
    slowdown = words.known(reading.slowdown_celsius, ", slows at {:.0f}", "")
    foreign = reading.foreign_pids
    left: list[tuple[str, Text | str]] = [
        ("Temperature", _temperature(gpu) + slowdown),
        ("Power", f"{_power(gpu)} W"),
        ("Memory", f"{memory(gpu)} GiB"),
        ("Throttled", _throttles(gpu)),
        ("Engine", "none" if gpu.engine is None else f"{gpu.engine} ({gpu.pool})"),
        (
            "Other pids",
            words.UNKNOWN if foreign is None else ", ".join(map(str, foreign)) or "none",
        ),
    ]
    right: list[tuple[str, Text | str]] = [
        ("ECC corrected", _errors(reading.corrected_ecc, "")),
        ("ECC uncorrected", _errors(reading.uncorrected_ecc, BAD)),
        ("NVLink errors", _errors(reading.nvlink_errors)),
        ("PCIe replays", _errors(reading.pcie_replays)),
        ("Remapped rows", _errors(reading.remapped_rows) + remap),
        ("Recovery", words.known(reading.recovery)),
    ]
    more = [
        *(("Xid", f"{seen.meaning}, {words.age(seen.at, now)} ago") for seen in gpu.xids),
        *(
            (
                f"From {each.source}",
                f"{words.span(each.age_seconds)} ago{', stale' * each.stale}: "
                + (", ".join(each.gives).replace("_", " ") or "nothing"),
            )
            for each in gpu.sources
        ),
        ("UUID", gpu.uuid),
    ]
    return [
        *(
            line
            for note in notes
            for line in wrapped(words.styled(note, colour), width, words.signed("", colour))
        ),
        *side_by_side([facts(left, half), facts(right, half)], half, gap=3),
        *facts(more, width),
    ]
