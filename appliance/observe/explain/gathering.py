"""Collects the evidence on one pool from the store."""

from collections import defaultdict
from collections.abc import Iterator

from appliance.clock import HOUR, MINUTE, SECOND, Micros, from_datetime
from appliance.fleet.gpu_faults import strains
from appliance.fleet.gpu_views import GpuView, list_gpus
from appliance.fleet.pool_rows import pool_by_id
from appliance.host.settings import Settings
from appliance.observe.explain import arrivals, traffic
from appliance.observe.explain.evidence import (
    Change,
    Evidence,
    Mishap,
    RolloutFacts,
    Span,
    calm_span,
    troubled_span,
)
from appliance.observe.slo import tallies
from appliance.observe.slo.burn import burn_rate, scaled
from appliance.observe.slo.objectives import InForce, target_of
from appliance.observe.slo.tallies import Series
from appliance.observe.slo.tally import SLIS, Tally
from appliance.store.database import Store
from appliance.tenants import audit

_FRESH = 5 * SECOND
_OPENING = 10 * SECOND
_MOST_LINES = 8
# A step with this share of bad requests is no calm to compare with.
_TROUBLED = 0.2
_OF_ENGINES = ("pool.set", "pool.restart", "pool.remove", "pool.close")
_OF_GPUS = ("gpu.drain", "gpu.cordon")
_WORTH_LISTING = ("pool", "gpu", "model", "slo", "adapter", "maintenance")
_GATEWAY_EVENTS = ("worker_died", "desk_swept", "store_failed")


class Inquiry:
    def __init__(self, store: Store, settings: Settings, pool_id: int, now: Micros) -> None:
        self._store, self._settings, self._now = store, settings, now
        self._pool = pool_by_id(store, pool_id)
        self._in_force = InForce(store)

    def _scaled(self, span: Micros, least_seconds: int) -> Micros:
        return scaled(span, self._settings.slo.speed_up, least_seconds * SECOND)

    def around(self, at: Micros) -> Span:
        half = self._scaled(2 * MINUTE, 10)
        return at - half, min(self._now, at + half)

    def trouble(
        self, began_by: Micros, until: Micros, tier: str | None = None, *, is_acute: bool = False
    ) -> Span:
        """The run of steps that burned the budget, or else the time around `began_by`.

        What `is_acute` was going on at that moment, so no worse trouble at another time hides it.
        """
        start = began_by - self._scaled(6 * HOUR, 300)
        step = tallies.finest_step(start, self._now)
        burns: defaultdict[Micros, float] = defaultdict(float)
        for at, series, tally in tallies.read(self._store, step, start, until, self._pool.id):
            if tier in (None, series.tier) or not series.tier:
                burns[at] = max(burns[at], self._burn(series, tally))
        # Against the worst, so that a stray slow request does not move the beginning.
        lately = began_by - self._scaled(5 * MINUTE, 10) - step
        rivals = [burn for at, burn in burns.items() if not is_acute or lately < at <= began_by]
        bar = max(1, max(rivals, default=0) / 10)
        steps = {at: burn > bar for at, burn in burns.items()}
        found = troubled_span(steps, step, began_by, calm=max(2 * step, 15 * SECOND))
        return (found[0], min(found[1], self._now)) if found else self.around(began_by)

    def _burn(self, series: Series, tally: Tally) -> float:
        if not series.tier:
            return 14.4 if tally.preemptions else 0
        objectives = self._in_force[series]
        return max(burn_rate(tally.events(sli), target_of(objectives, sli)) or 0 for sli in SLIS)

    def _calm_before(self, since: Micros, onset: Micros) -> Span:
        # A request is recorded when it ends, so its cause lies some way before.
        lead, length = self._scaled(2 * MINUTE, 15), self._scaled(HOUR, 60)
        until = tallies.floor(min(since - lead, onset - tallies.SLICE), tallies.SLICE)
        start = until - 6 * length
        step = tallies.finest_step(start, self._now)
        bad_steps = {
            at
            for at, _, tally in tallies.read(self._store, step, start, until, self._pool.id)
            if (arm := traffic.arm_of(tally)).bad >= 3 and arm.bad_share > _TROUBLED
        }
        return calm_span(bad_steps, step, (until - length, until), lead)

    def evidence(self, span: Span, tier: str = "shared") -> Evidence:
        store, pool, now = self._store, self._pool, self._now
        since, until = span
        onset = arrivals.onset(store, pool.id, span, now)
        calm = self._calm_before(since, onset)
        lead_in = since - self._scaled(15 * MINUTE, 30), until
        had = self._gpus_had(lead_in)
        gpus = list_gpus(store, self._settings.gpus, now).gpus
        objectives = self._in_force[Series(pool.id, tier)]
        kv_use = """SELECT max(kv_use) FROM engine_load JOIN engines ON id = engine_id
                    WHERE pool_id = ? AND seen_at > ?"""
        return Evidence(
            pool=pool.name,
            since=since,
            until=until,
            during=traffic.stretch(store, pool.id, span, now),
            before=traffic.stretch(store, pool.id, calm, now),
            asked=arrivals.asked(store, pool.id, (onset, until), now),
            asked_at_first=arrivals.asked(
                store, pool.id, (onset, min(until, since + _OPENING)), now
            ),
            asked_before=arrivals.asked(store, pool.id, calm, now),
            rollouts=list(self._rollouts(span, calm)),
            changes=list(self._changes(lead_in, had))[-_MOST_LINES:],
            mishaps=sorted(
                [*self._gpu_mishaps(lead_in, gpus, had), *self._other_mishaps(lead_in)],
                key=lambda mishap: (not mishap.bears_on_pool, mishap.at or now),
            )[:_MOST_LINES],
            sees_gpus=all(gpu.health != "unknown" for gpu in gpus if gpu.uuid in had),
            kv_use=store.value(kv_use, [pool.id, now - _FRESH]),
            first_token_limit=objectives.first_token_seconds,
            per_token_limit=objectives.per_token_seconds,
        )

    def _gpus_had(self, span: Span) -> set[str]:
        query = """SELECT gpu.value FROM engines, json_each(gpus) AS gpu
                   WHERE pool_id = ? AND coalesce(ended_at, ?) >= ? AND created_at <= ?"""
        return {uuid for (uuid,) in self._store.execute(query, [self._pool.id, span[1], *span])}

    def _rollouts(self, span: Span, calm: Span) -> Iterator[RolloutFacts]:
        store, pool = self._store, self._pool
        rows = store.execute(
            """SELECT champion_id, challenger_id, version, rollouts.state, note, started_at
               FROM rollouts JOIN models ON models.id = challenger_id
               WHERE ? IN (champion_id, challenger_id) AND started_at <= ?
               AND coalesce(ended_at, ?) >= iif(rollouts.state = 'promoted', ?, ?)""",
            [pool.model_id, span[1], span[1], calm[0], span[0]],
        ).fetchall()
        has_lent = store.value("SELECT 1 FROM pool_loans WHERE pool_id = ?", [pool.id])
        for old_id, new_id, version, state, note, started_at in rows:
            champion = traffic.arm_of(self._of_version(old_id, span))
            yield RolloutFacts(
                model=pool.model,
                version=version,
                state=state,
                note=note,
                started_at=started_at,
                challenger=traffic.arm_of(self._of_version(new_id, span)),
                champion=champion
                if champion.requests
                else traffic.arm_of(self._of_version(old_id, calm)),
                is_challengers_pool=pool.model_id == new_id,
                has_lent=bool(has_lent),
            )

    def _of_version(self, model_id: int, span: Span) -> Tally:
        pools = self._store.execute("SELECT id FROM pools WHERE model_id = ?", [model_id])
        total = Tally()
        for (pool_id,) in pools.fetchall():
            total.add(traffic.summed(self._store, pool_id, span, self._now))
        return total

    def _changes(self, span: Span, gpus: set[str]) -> Iterator[Change]:
        subjects = {f"pool {self._pool.name}", f"model {self._pool.model}", "box"}
        subjects |= {f"gpu {uuid}" for uuid in gpus}
        for entry in reversed(audit.entries(self._store, limit=2000)):
            at = from_datetime(entry.at)
            if entry.operator == audit.BOX or not span[0] <= at <= span[1]:
                continue
            is_listed = entry.subject in subjects and entry.action.startswith(_WORTH_LISTING)
            if is_listed or entry.action in ("tenant.set", "tenant.reserve"):
                before, after = entry.before or {}, entry.after or {}
                terms = ", ".join(
                    f"{name} {before[name]} → {value}"
                    for name, value in after.items()
                    if before.get(name, value) != value and not isinstance(value, dict | list)
                )
                text = f"{entry.operator} ran {entry.action} on {entry.subject}"
                yield Change(
                    at=at,
                    text=f"{text}: {terms}." if terms else f"{text}.",
                    bears_on_pool=entry.action in (*_OF_ENGINES, *_OF_GPUS),
                )

    def _gpu_mishaps(self, span: Span, gpus: list[GpuView], had: set[str]) -> Iterator[Mishap]:
        """From the alerts, which name a GPU by UUID and outlast the fault, and from readings."""
        episodes = self._store.execute(
            """SELECT name, substr(subject, 5), fired_at, summary FROM alerts
               WHERE name IN ('gpu_fault', 'gpu_throttled') AND fired_at <= ?2 + ?3
               AND iif(name = 'gpu_fault', fired_at, coalesce(resolved_at, ?2)) >= ?1""",
            [*span, 2 * tallies.SLICE],
        )
        told = set()
        for name, uuid, fired_at, summary in episodes:
            told.add(uuid)
            yield Mishap(kind=name, at=fired_at, text=summary, bears_on_pool=uuid in had)
        for gpu in gpus if span[1] > self._now - MINUTE else ():
            is_faulty = gpu.health == "fault" or gpu.standing == "missing"
            if gpu.uuid not in told and (is_faulty or strains(gpu.reading)):
                what = [f"{text}." for text in gpu.troubles] or [c.text for c in gpu.causes]
                # A GPU that was cordoned long ago, and has served on since, explains nothing new.
                is_news = not (is_faulty and gpu.causes) or any(
                    from_datetime(cause.at) >= span[0] for cause in gpu.causes
                )
                yield Mishap(
                    kind="gpu_fault" if is_faulty else "gpu_throttled",
                    at=None,
                    text=f"{gpu.label}: {' '.join(what) or 'The driver no longer lists it.'}",
                    bears_on_pool=is_news and gpu.uuid in had,
                )

    def _other_mishaps(self, span: Span) -> Iterator[Mishap]:
        failed = self._store.execute(
            """SELECT id, ended_at, detail FROM engines
               WHERE pool_id = ? AND state = 'failed' AND ended_at BETWEEN ? AND ?""",
            [self._pool.id, *span],
        )
        for engine_id, at, detail in failed:
            # The watch ends an engine in these words, for an Xid that leaves the GPU in service.
            is_of_gpu = (detail or "").startswith("GPU ")
            text = f"Engine {engine_id} failed: {detail}."
            yield Mishap(kind="gpu_fault" if is_of_gpu else "engine", at=at, text=text)
        query = f"""SELECT at, message FROM (SELECT * FROM events ORDER BY id DESC LIMIT 20000)
                    WHERE kind IN {_GATEWAY_EVENTS} AND at BETWEEN ? AND ?"""
        for at, message in self._store.execute(query, span):
            yield Mishap(kind="gateway", at=at, text=message)
