"""The lists that more than one screen shows: pools, concerns and events."""

from collections.abc import Callable, Sequence
from datetime import datetime

from rich.text import Text

from appliance.client.shapes import EventView, PoolLine, PoolView
from tui import words
from tui.colours import BAD, DIM, GOOD, WARN
from tui.concerns import Concern
from tui.drawing import bar, fit, pressure, wrapped
from tui.widgets.table import Column, Table

_SEVERITIES = {"info": ("  ", DIM), "warning": ("▲ ", WARN), "alert": ("✗ ", BAD)}


def pool_table() -> Table[PoolLine]:
    columns: list[Column[PoolLine]] = [
        Column("POOL", lambda p: p.pool.name),
        Column("STATE", lambda p: _pool_state(p.pool)),
        Column("VERSION", lambda p: p.pool.version, spare=4, widest=14),
        Column("TENANT", lambda p: p.pool.tenant or "shared", spare=5),
        Column(
            "READY",
            lambda p: f"{p.pool.ready}/{words.known(p.pool.target)}",
            lambda p: p.pool.ready,
        ),
        Column(
            "SIZE",
            lambda p: f"{p.pool.min_replicas}-{p.pool.max_replicas}",
            lambda p: p.pool.max_replicas,
            spare=1,
        ),
        Column("LOAD", lambda p: bar(p.running / p.slots, 12) if p.slots else "", spare=3),
        Column("RUN", lambda p: f"{p.running}/{p.slots}", lambda p: p.running),
        Column(
            "QUEUE",
            lambda p: words.styled(str(p.queued), WARN if p.queued else ""),
            lambda p: p.queued,
        ),
        Column(
            "KV", lambda p: kv_use(p.kv_use) if p.pool.ready else words.NOTHING, lambda p: p.kv_use
        ),
        Column("HIT", lambda p: words.share(p.hit_rate, words.NOTHING), lambda p: p.hit_rate),
        Column("TOK/S", lambda p: words.count(p.tokens_a_second), lambda p: p.tokens_a_second),
    ]
    empty = "No pools. `tokenbooth model add` serves a model."
    return Table("Pools", "pools", columns, lambda p: p.pool.name, empty=empty)


def kv_use(share: float | None) -> Text:
    return words.styled(words.share(share), pressure(share, ""))


def _pool_state(pool: PoolView) -> Text:
    if pool.failed:
        return words.signed("failed", BAD)
    if pool.ready:
        return words.signed("serving", WARN if pool.trouble else GOOD)
    if pool.starting:
        return words.signed("starting", WARN)
    if pool.max_replicas == 0:
        return words.signed("off", DIM)
    asleep = pool.wanted == 0 and not pool.trouble
    return words.signed("asleep", DIM) if asleep else words.signed("no engine", BAD)


def concern_table(now: Callable[[], datetime]) -> Table[Concern]:
    def seconds(concern: Concern) -> float | None:
        return (now() - concern.alert.fired_at).total_seconds() if concern.alert else None

    def level(concern: Concern) -> Text:
        if concern.is_silenced:
            return words.signed("silenced", DIM)
        return words.signed(concern.level, concern.colour)

    columns: list[Column[Concern]] = [
        Column("LEVEL", level),
        Column("FOR", lambda c: words.age(c.alert.fired_at, now()) if c.alert else "now", seconds),
        Column("SUBJECT", lambda c: c.subject),
        Column("WHAT", lambda c: c.text, fills=True),
    ]
    return Table("Alerts", "alerts", columns, lambda c: c.key, empty="No alert is firing.")


def event_lines(
    events: Sequence[EventView], now: datetime, width: int, *, wrap: bool = True
) -> list[Text]:
    lines = []
    for event in events:
        sign, colour = _SEVERITIES[event.severity]
        lead = Text.assemble((f"{words.moment(event.at, now)} ", DIM), (sign, colour))
        text = words.styled(f"{event.subject}: ", colour) + words.styled(event.message)
        lines += wrapped(text, width, lead) if wrap else [fit(lead + text, width)]
    return lines or [words.styled("Nothing has happened yet.", DIM)]
