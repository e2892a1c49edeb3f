"""What the fleet remembers about one pool between looks: failures, cold starts and trouble."""

import shutil

from appliance import clock
from appliance.fleet.backoff import Backoff
from appliance.fleet.engine import Engine, Surroundings
from appliance.fleet.findings import PoolStatus
from appliance.fleet.plan_types import PoolPlan
from appliance.fleet.pool_rows import Pool
from appliance.observe.events import Event, Severity

# A cold start this much longer or shorter than the stored one replaces it.
_REAL_CHANGE = 0.2
_FULL_BELOW_BYTES = 2**20


class PoolKeeper:
    def __init__(self, pool: Pool, stored: PoolStatus | None, around: Surroundings) -> None:
        self.pool = pool
        self._around = around
        gave_up = stored and stored.failed and stored.generation == pool.generation
        self.backoff = Backoff(around.settings, stored.trouble if stored and gave_up else None)
        self._cold_start: float | None = None
        self._measured = 0
        self._told_blocked = False
        # The GPUs of engines that failed in a way that points at the GPU, and not since proven.
        self._suspects: set[str] = set()

    def update(self, pool: Pool) -> None:
        if pool.generation != self.pool.generation:
            self.backoff = Backoff(self._around.settings)
            self._told_blocked = False
            self._suspects.clear()
        self.pool = pool

    def note_ready(self, now: float, engine: Engine) -> None:
        if engine.ready_since is None or engine.row.generation != self.pool.generation:
            return
        self.backoff.note_ready(now, engine.launched_at, engine.ready_since)
        if engine.launched_at is not None and engine.row.id > self._measured:
            self._measured = engine.row.id
            self._cold_start = engine.ready_since - engine.launched_at
        if now - engine.ready_since >= self._around.settings.stable_seconds:
            self._suspects.difference_update(engine.row.gpus)

    def note_failure(self, now: float, engine: Engine, *, others_serve: bool) -> None:
        """`others_serve`: an engine of the same generation is ready on other GPUs."""
        fault, gpus = engine.fault, engine.row.gpus
        if fault is None or engine.was_aborted or engine.row.generation != self.pool.generation:
            return
        served = engine.row.ready_at is not None
        if not served and shutil.disk_usage(self._around.home.root).free < _FULL_BELOW_BYTES:
            self.backoff.note_full_disk(now)
            return
        # Once it has served, a request may be the cause, and no tenant may get a GPU cordoned.
        if fault.of_gpu and others_serve and gpus and not served:
            if self._suspects.issuperset(gpus):
                for uuid in gpus:
                    reason = (
                        f"two engines of {self.pool.name} failed to start on it, and others serve"
                    )
                    self._around.gpus.set_aside(uuid, reason)
                return
            self._suspects.update(gpus)
        had_given_up = self.backoff.gave_up
        self.backoff.note_failure(now, fault, engine.launched_at, served=served)
        if self.backoff.gave_up and not had_given_up:
            retry = f"When that is put right, run `tokenbooth pool restart {self.pool.name}`."
            self.tell("alert", "pool_failed", f"It {self.backoff.gave_up}. {retry}")

    def note_blocked_roll(self) -> str:
        trouble = (
            "its restart waits for a free GPU, since it has only one ready engine; to take that "
            f"down instead, run `tokenbooth pool restart {self.pool.name} --allow-downtime`"
        )
        if not self._told_blocked:
            self._told_blocked = True
            self.tell("warning", "pool_roll_blocked", f"{trouble[0].upper()}{trouble[1:]}.")
        return trouble

    def status(self, now: float, plan: PoolPlan, trouble: str | None) -> PoolStatus:
        if self.pool.tenant_closed:
            trouble = "its tenant is closed, so it gets no engines"
        return PoolStatus(
            pool_id=self.pool.id,
            generation=self.pool.generation,
            wanted=plan.wanted,
            target=plan.target,
            trouble=self.backoff.gave_up or self.backoff.hold(now) or plan.why_not or trouble,
            failed=self.backoff.gave_up is not None,
        )

    def changed_columns(self, plan: PoolPlan) -> dict[str, object]:
        columns: dict[str, object] = {}
        if plan.can_grow != self.pool.can_grow:
            columns["can_grow"] = plan.can_grow
        measured, stored = self._cold_start, self.pool.cold_start_seconds
        if measured and (not stored or abs(measured - stored) > _REAL_CHANGE * stored):
            columns["cold_start_seconds"] = measured
        return columns

    def tell(self, severity: Severity, kind: str, message: str) -> None:
        subject = f"pool {self.pool.name}"
        self._around.writer.tell(Event(clock.now(), severity, kind, subject, message))
