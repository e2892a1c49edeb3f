"""Looks at the box, and says what is wrong at this moment."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from appliance.clock import MINUTE, SECOND, Micros
from appliance.errors import StoreUnavailable
from appliance.fleet.gpu_faults import strains
from appliance.fleet.gpu_views import GpuView, list_gpus
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.isolation.health import engine_health, salt_sample
from appliance.observe.alerts.states import Key, Trouble
from appliance.observe.alerts.views import Urgency
from appliance.observe.slo import burn, downtime, tallies
from appliance.observe.slo.downtime import IsAlive
from appliance.observe.slo.standing import NO_POOL_NAME, pool_names, standing
from appliance.observe.slo.views import Slo
from appliance.store.database import Store

log = logging.getLogger(__name__)

GIB = 2**30
# On a disk of many terabytes, a tenth is still plenty.
AMPLE_BYTES = 100 * GIB
_THRASH = 10 * MINUTE
_CRASHES = 10 * MINUTE
_GATEWAY_PATIENCE = 30 * SECOND
_WHAT_BURNS = {
    "availability": "failed or were shed",
    "first_token": "had a slow first token",
    "per_token": "decoded slowly",
}


@dataclass
class Look:
    store: Store
    home: Home
    settings: Settings
    is_alive: IsAlive
    now: Micros
    unseen: set[tuple[str, str | None]] = field(default_factory=set)

    def scaled(self, span: Micros, least: Micros = 5 * SECOND) -> Micros:
        return burn.scaled(span, self.settings.slo.speed_up, least)


def gpu_subject(gpu: GpuView) -> str:
    """By UUID, since a GPU that falls off the bus loses its index."""
    return f"gpu {gpu.uuid}"


def is_gateway_up(store: Store, is_alive: IsAlive) -> bool:
    return any(is_alive(desk) for (desk,) in store.execute("SELECT id FROM desks").fetchall())


def _burns(look: Look) -> Iterator[Trouble]:
    for slo in standing(look.store, look.settings.slo, look.settings.alerts, look.now):
        name, subject = f"{slo.sli}_burn", f"pool {slo.pool}, tier {slo.tier}"
        pool = None if slo.pool == NO_POOL_NAME else slo.pool
        # Reversed, so that the fastest rule of each urgency is the one that is quoted.
        for rule in reversed(burn.broken_rules(slo.burns, look.settings.alerts)):
            if rule.urgency == "page" or not _has_paged(look, slo, rule, name, subject):
                summary = _burn_summary(slo, rule, look.settings.slo.speed_up)
                yield Trouble(Key(name, subject, rule.urgency), summary, pool)


def _has_paged(look: Look, slo: Slo, rule: burn.Rule, name: str, subject: str) -> bool:
    """A page's bad requests stay in the slow rules' windows for hours. They earn no ticket too."""
    query = """SELECT 1 FROM alerts WHERE (resolved_at IS NULL OR resolved_at > ?)
               AND name = ? AND subject = ? AND urgency = 'page'"""
    since = look.now - look.scaled(burn.WINDOWS[rule.short])
    return slo.state == "page" or bool(look.store.value(query, [since, name, subject]))


def _burn_summary(slo: Slo, rule: burn.Rule, speed_up: float) -> str:
    [long] = [each for each in slo.burns if each.window == rule.long]
    drill = "" if speed_up == 1 else f" (a drill's {long.seconds} s)"
    return (
        f"{long.bad:,} of {long.total:,} requests {_WHAT_BURNS[slo.sli]} in {rule.long}{drill}. "
        f"That burns the budget {long.rate:.1f}× as fast as {slo.objective} allows."
    )


def _preemptions(look: Look) -> Iterator[Trouble]:
    step = MINUTE if look.settings.slo.speed_up == 1 else tallies.SLICE
    steps = max(2, look.scaled(_THRASH) // step)
    end = tallies.floor(look.now, step)
    least = look.settings.alerts.preemptions_per_minute * step / MINUTE
    thrashing, preemptions = Counter[int](), Counter[int]()
    for _, series, tally in tallies.read(look.store, step, end - steps * step, end):
        thrashing[series.pool_id] += tally.preemptions >= least
        preemptions[series.pool_id] += tally.preemptions
    for pool_id in (pool_id for pool_id, count in thrashing.items() if count == steps):
        pool, minutes = pool_names(look.store)[pool_id], steps * step / MINUTE
        summary = (
            f"Its engines preempted {preemptions[pool_id]:,} requests in {minutes:.3g} min, "
            "for want of KV cache."
        )
        yield Trouble(Key("preemption_thrash", f"pool {pool}", "ticket"), summary, pool)


def _gateway(look: Look) -> Iterator[Trouble]:
    lag = downtime.settlement_lag(look.store, look.is_alive, look.now)
    limit = round(look.settings.alerts.settlement_lag_seconds * SECOND)
    if lag > look.scaled(limit, least=20 * SECOND):
        summary = f"Nothing has been settled for {lag // SECOND} s, so balances are out of date."
        # After a restart, the new desk gets a moment to sweep up what the last one left.
        yield Trouble(Key("settlement_lag", "box", "page"), summary, patience=10 * SECOND)
    expected = "SELECT maintenance_at IS NULL AND EXISTS (SELECT 1 FROM desks) FROM box"
    if look.store.value(expected) and not is_gateway_up(look.store, look.is_alive):
        summary = "The gateway is not running, so no tenant is served."
        yield Trouble(Key("gateway_down", "gateway", "page"), summary, None, _GATEWAY_PATIENCE)


def _isolation(look: Look) -> Iterator[Trouble]:
    engines = engine_health(look.store, look.settings.isolation, look.now)
    for pool, count in Counter(engine.pool for engine in engines if engine.stale).items():
        summary = f"{count} of its engines passed no canary in time, so isolation is unproven."
        key = Key("canary_stale", f"pool {pool}", "ticket")
        yield Trouble(key, summary, pool, look.scaled(MINUTE))
    if (salts := salt_sample(look.store)) and salts.result == "leak":
        yield Trouble(Key("salts_leak", "gateway", "page"), salts.detail)


def _gpus(look: Look) -> Iterator[Trouble]:
    listed = list_gpus(look.store, look.settings.gpus, look.now)
    if listed.trouble:
        yield Trouble(Key("gpu_driver", "gpus", "page"), listed.trouble)
    patience = look.scaled(round(look.settings.gpus.warn_after_seconds * SECOND))
    for gpu in listed.gpus:
        subject, label = gpu_subject(gpu), ("Simulated " if gpu.simulated else "") + gpu.label
        if gpu.health == "fault" or gpu.standing == "missing":
            causes = [cause.text for cause in gpu.causes if cause.operator is None] or gpu.troubles
            what = " ".join(causes) or "The driver no longer lists it."
            yield Trouble(Key("gpu_fault", subject, "page"), f"{label}: {what}", gpu.pool)
        elif gpu.health == "unknown":
            look.unseen.add(("gpu_throttled", subject))
        elif found := strains(gpu.reading):
            summary = f"{label}: " + " ".join(f"{each.what}. {each.remedy}." for each in found)
            yield Trouble(Key("gpu_throttled", subject, "ticket"), summary, gpu.pool, patience)


def _crash_loops(look: Look) -> Iterator[Trouble]:
    """Engines that die together are one failure: a loop is where their successors die too."""
    rows = look.store.execute(
        """WITH failed AS (SELECT * FROM engines WHERE state = 'failed' AND ended_at > ?)
           SELECT pools.name, models.state = 'staging', pool_status.failed, trouble,
               (SELECT count(*) FROM failed WHERE pool_id = pools.id),
               (SELECT detail FROM failed WHERE pool_id = pools.id ORDER BY id DESC),
               EXISTS (SELECT 1 FROM failed a JOIN failed b USING (pool_id)
                   JOIN failed c USING (pool_id) WHERE pool_id = pools.id
                   AND b.created_at >= a.ended_at AND c.created_at >= b.ended_at)
           FROM pools JOIN models ON models.id = model_id
           LEFT JOIN pool_status ON pool_id = pools.id WHERE enabled""",
        [look.now - look.scaled(_CRASHES, least=MINUTE)],
    )
    for pool, is_staging, gave_up, trouble, failures, cause, loops in rows:
        urgency: Urgency = "ticket" if is_staging else "page"
        if gave_up or loops:
            summary = f"It {trouble}." if gave_up else f"{failures} engines failed: {cause}."
            yield Trouble(Key("crash_loop", f"pool {pool}", urgency), summary, pool)


def _disk(look: Look) -> Iterator[Trouble]:
    total, _, free = shutil.disk_usage(look.home.root)
    least = min(total * look.settings.alerts.disk_free_percent / 100, AMPLE_BYTES)
    if free < least:
        summary = f"The store's disk has {free / GIB:.1f} GiB free, {free / total:.1%} of it."
        yield Trouble(Key("disk_full", "store", "ticket"), summary)
        if free < GIB:
            yield Trouble(Key("disk_full", "store", "page"), summary)


_CHECKS: dict[Callable[[Look], Iterator[Trouble]], tuple[str, ...]] = {
    _burns: ("availability_burn", "first_token_burn", "per_token_burn"),
    _preemptions: ("preemption_thrash",),
    _gateway: ("settlement_lag", "gateway_down"),
    _isolation: ("canary_stale", "salts_leak"),
    _gpus: ("gpu_fault", "gpu_throttled", "gpu_driver"),
    _crash_loops: ("crash_loop",),
    _disk: ("disk_full",),
}


def find_troubles(look: Look) -> list[Trouble]:
    """A check that breaks stops no other, and resolves nothing."""
    troubles: list[Trouble] = []
    for check, names in _CHECKS.items():
        try:
            troubles += check(look)
        except StoreUnavailable:
            raise
        except Exception:
            log.exception("The check for %s failed.", ", ".join(names))
            look.unseen.update((name, None) for name in names)
    return troubles
