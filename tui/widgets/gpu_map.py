"""The GPUs as tiles, coloured by pool, with their health in a sign and a word."""

from collections.abc import Sequence

from rich.text import Text

from appliance.client.shapes import EngineView, GpuList, GpuView, OverviewSnapshot
from tui import words
from tui.colours import BAD, DIM, FAINT, GOOD, POOLS, WARN
from tui.drawing import apart, bar, side_by_side, wrapped

_HEALTHS = {"ok": GOOD, "warning": WARN, "fault": BAD, "unknown": DIM}
_LEAST_TILE = 18
_GIB = 2**30


def health(gpu: GpuView) -> Text:
    return words.signed(gpu.health, _HEALTHS[gpu.health])


def memory(gpu: GpuView) -> str:
    used, size = (
        None if n is None else n / _GIB for n in (gpu.reading.used_bytes, gpu.memory_bytes)
    )
    return f"{words.known(used, '{:.0f}')}/{words.known(size, '{:.0f}')}"


def why_none(box: GpuList) -> str:
    nothing = "No NVIDIA GPU was found." if box.source else "The GPUs have not been read yet."
    return box.trouble or nothing


def pool_colours(names: Sequence[str]) -> dict[str, str]:
    return {name: POOLS[number % len(POOLS)] for number, name in enumerate(names)}


def gpu_map(snapshot: OverviewSnapshot, width: int, *, roomy: bool) -> list[Text]:
    gpus = snapshot.gpus.gpus
    if not gpus:
        return wrapped(words.styled(why_none(snapshot.gpus), DIM), width)
    across = next((n for n in (8, 4, 2) if (width + 1) // n > _LEAST_TILE), 1)
    tile_width = (width + 1) // across - 1
    colours = pool_colours([line.pool.name for line in snapshot.pools])
    engines = {engine.id: engine for engine in snapshot.engines}
    tiles = [
        _tile(
            gpu, engines.get(gpu.engine or 0), colours.get(gpu.pool or "", FAINT), tile_width, roomy
        )
        for gpu in gpus
    ]
    return [
        line
        for start in range(0, len(tiles), across)
        for line in side_by_side(tiles[start : start + across], tile_width)
    ]


def _tile(
    gpu: GpuView, engine: EngineView | None, colour: str, width: int, roomy: bool
) -> list[Text]:
    inner, reading = width - 2, gpu.reading
    held = gpu.standing not in ("usable", "unproven")
    name = Text.assemble(
        (f"{words.known(gpu.index)} ", "bold"),
        words.styled(gpu.pool, f"bold {colour}")
        if gpu.pool
        else (gpu.state if held else "free", DIM),
    )
    heat = f"{words.known(reading.celsius, '{:.0f}')}°C {words.known(reading.watts, '{:.0f}')}W"
    load = (
        None if engine is None or engine.running is None else engine.running / (engine.slots or 1)
    )
    if gpu.health != "ok":
        doing = health(gpu)
    elif engine and (held or engine.state != "ready"):
        doing = words.styled(gpu.state if held else engine.state, WARN)
    elif roomy:
        doing = health(gpu)
    else:
        doing = bar(load, inner - len(heat) - 1, colour) if engine else Text()
    if doing.cell_len + len(heat) < inner:
        doing = apart(doing, words.styled(heat, DIM), inner)
    if roomy:
        lines = [name, doing, *_meters(gpu, engine, load, colour, inner)]
    else:
        lines = [apart(name, health(gpu)[:1], inner), doing]
    edge = words.styled("▌", _HEALTHS[gpu.health] if gpu.health in ("fault", "warning") else colour)
    return [edge + line for line in lines]


def _meters(
    gpu: GpuView, engine: EngineView | None, load: float | None, colour: str, width: int
) -> list[Text]:
    room = max(len(memory(gpu)), 2 * len(str((engine and engine.slots) or "")) + 1)

    def meter(label: str, share: float | None, figure: str) -> Text:
        return Text.assemble(
            (f"{label:<4}", DIM), bar(share, width - 5 - room, colour), f" {figure:>{room}}"
        )

    used, size = gpu.reading.used_bytes, gpu.memory_bytes
    lines = [meter("GiB", used / size if used is not None and size else None, memory(gpu))]
    if engine and engine.state == "ready":
        lines.append(meter("run", load, f"{words.known(engine.running)}/{engine.slots}"))
        lines.append(meter("KV", engine.kv_use, words.share(engine.kv_use)))
    elif note := next(iter(gpu.troubles), engine and engine.detail):
        lines += wrapped(words.styled(note, DIM), width)[:2]
    return [*lines, Text(), Text()][:3]
