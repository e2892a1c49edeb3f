"""One pool's queue and engines. Its methods take in facts; `decide` says what is to be done."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from math import inf

from appliance.admission import shedding
from appliance.admission.engines import Engine
from appliance.admission.fair_queue import FairQueue
from appliance.admission.jobs import (
    PRIORITY,
    Abort,
    Decision,
    Dispatch,
    EngineInfo,
    Failure,
    Job,
    Quarantined,
    Shed,
    ShedReason,
    Ticket,
    Tier,
)
from appliance.admission.load import PoolLoad
from appliance.admission.poison import PoisonWatch
from appliance.admission.ranking import Ranking
from appliance.admission.retries import RetryBudget
from appliance.admission.rotation import Rotation
from appliance.admission.spare import SpareWork
from appliance.admission.tuning import QueueSettings

__all__ = [
    "Abort",
    "Decision",
    "Dispatch",
    "EngineInfo",
    "Failure",
    "Job",
    "PoolScheduler",
    "Quarantined",
    "Shed",
    "ShedReason",
    "Tier",
]

# The mean time in a slot follows about this many of the latest jobs.
_SERVICE_SAMPLES = 100
_LEAST_RETRY_SECONDS = 1.0


class PoolScheduler:
    def __init__(self, settings: QueueSettings) -> None:
        self._settings = settings
        self._rotation = Rotation(settings)
        self._shedder = shedding.Shedder(settings)
        self._budget = RetryBudget(settings.retry_share)
        self._poison = PoisonWatch(settings.quarantine_seconds)
        self._interactive, self._batch = FairQueue(), FairQueue()
        self._spare = SpareWork(settings, self._rotation)
        self._tickets: dict[str, Ticket] = {}
        self._deadlines: Ranking[str] = Ranking()
        # Queued since the last decision, and not yet told whether they may wait.
        self._arrived: list[Ticket] = []
        # Their turn has come, but not every engine will do: retries, suspects and adapters' jobs.
        self._choosy: dict[str, Ticket] = {}
        self._decisions: list[Decision] = []
        self._can_grow = False
        self._cold_start_seconds: float | None = None
        self._woken_at: float | None = None
        self._service_seconds: float | None = None
        self._running = self._arrivals = self._shed = self._finished = 0

    def configure(
        self,
        now: float,
        engines: Sequence[EngineInfo],
        reservations: Mapping[int, int],
        can_grow: bool,
        cold_start_seconds: float | None,
    ) -> None:
        """`engines` are the ready ones. `reservations` are slots by tenant."""
        rotation = self._rotation
        changed = bool(rotation.ready) or can_grow != self._can_grow
        rotation.configure(engines)
        self._can_grow, self._cold_start_seconds = can_grow, cold_start_seconds
        self._budget.configure(max((engine.slots for engine in engines), default=0))
        kv_per_slot = rotation.kv_tokens / rotation.slots if engines else inf
        self._interactive.configure(reservations, kv_per_slot)
        self._batch.configure({}, kv_per_slot)
        for engine in list(rotation.engines.values()):
            self._judge_if_gone(now, engine)
        if engines or not can_grow:
            self._woken_at = None
        if not engines and changed:
            self._arrived = [ticket for ticket in self._tickets.values() if ticket.queued]

    def observe(
        self, now: float, engine_id: int, running: int, waiting: int, kv_use: float
    ) -> None:
        """The engine's own figures."""
        if engine := self._rotation.engines.get(engine_id):
            engine.observe(now, running, waiting, kv_use)

    def count_elsewhere(self, open_by_engine: Mapping[int, int]) -> None:
        """The requests that another desk has open."""
        for engine in self._rotation.engines.values():
            engine.count_elsewhere(open_by_engine.get(engine.id, 0))

    def submit(self, now: float, job: Job) -> None:
        if job.id in self._tickets:
            raise ValueError(f"job {job.id} is already open")
        if self._poison.is_quarantined(now, job):
            self._decisions.append(Shed(job.id, "poison", None))
        elif held := self._poison.held_seconds(now, job):
            self._decisions.append(Shed(job.id, "no_retry", held))
        else:
            ticket = self._tickets[job.id] = Ticket(job)
            if job.gives_way:
                self._spare.add(ticket)
            else:
                self._arrivals += 1
                self._queue_of(ticket).add(now, ticket)
            self._arrived.append(ticket)

    def progress(self, now: float, job_id: str, output_tokens: int) -> None:
        """`output_tokens` is the total so far."""
        ticket = self._tickets.get(job_id)
        if ticket is None or ticket.engine_id is None or not output_tokens:
            return
        engine = self._rotation.engines[ticket.engine_id]
        if not ticket.begun:
            engine.begin(now, ticket)
        if (more := output_tokens - ticket.output_tokens) > 0:
            ticket.output_tokens = output_tokens
            engine.grow(more)
            if not ticket.job.gives_way:
                self._queue_of(ticket).grow(ticket, more)

    def finish(
        self, now: float, job_id: str, output_tokens: int, failure: Failure | None = None
    ) -> None:
        """The job has ended, whether it was running or waiting. An unknown id is ignored."""
        ticket = self._tickets.get(job_id)
        if ticket is None:
            self._spare.leaving.pop(job_id, None)
            self._decisions = [
                d for d in self._decisions if not isinstance(d, Shed) or d.job_id != job_id
            ]
            return
        if ticket.engine_id is None:
            self._forget(ticket)
            return
        engine = self._rotation.engines[ticket.engine_id]
        if not ticket.begun and (output_tokens or not failure):
            engine.begin(now, ticket)
        if not failure:
            if not ticket.job.gives_way:
                self._note_service(now - ticket.dispatched_at)
            if output_tokens:
                self._poison.answered(now, ticket.job)
        self._leave_engine(now, engine, ticket, failure)
        self._forget(ticket, ticket.job.prompt_tokens if ticket.begun else 0, output_tokens)

    def retry(self, now: float, job_id: str, failure: Failure) -> None:
        """The job failed before its first token. It goes to another engine, or is shed."""
        ticket = self._tickets.get(job_id)
        if ticket is None or ticket.engine_id is None:
            return
        allowed = failure != "crashed" or self._poison.may_replay(now, ticket)
        ticket.tried += (ticket.engine_id,)
        self._leave_engine(now, self._rotation.engines[ticket.engine_id], ticket, failure)
        ticket.crashed |= failure == "crashed"
        if self._poison.is_quarantined(now, ticket.job):
            self._refuse(ticket, "poison", None)
        elif (
            allowed
            # Its batch runs it again, at no cost to the budget of live retries.
            and not ticket.job.gives_way
            and now <= ticket.job.deadline
            and self._rotation.has_other(now, ticket)
            # A refused connection put no load on any engine, so it costs nothing.
            and (failure == "unreachable" or self._budget.spend(now))
        ):
            self._set_aside(ticket)
        else:
            self._refuse(ticket, "no_retry", _LEAST_RETRY_SECONDS)

    def decide(self, now: float) -> list[Decision]:
        if len(self._tickets) > self._running:
            self._expire(now)
            self._dispatch(now)
            self._admit_arrivals(now)
        else:
            self._arrived.clear()
        self._shedder.watch(now, self._interactive.waiting if self._rotation.ready else 0)
        decisions, self._decisions = self._decisions, []
        return decisions

    def load(self, now: float) -> PoolLoad:
        spare = self._spare
        return PoolLoad(
            running=self._running - spare.running,
            waiting=len(self._tickets) - self._running - spare.waiting,
            slots=self._rotation.slots,
            arrivals=self._arrivals,
            shed=self._shed,
            service_seconds=self._service_seconds,
            kv_use=self._rotation.live_kv_use(now),
            batch_running=spare.running,
            batch_waiting=spare.waiting,
            batch_in_readings=spare.ran_lately(now),
        )

    def open_by_engine(self) -> dict[int, int]:
        """Open jobs on each engine that has any, ready or not."""
        counts = Counter({e.id: len(e.tickets) for e in self._rotation.engines.values()})
        return dict(counts + Counter(self._spare.leaving.values()))

    def _expire(self, now: float) -> None:
        for ticket in self._arrived:
            if ticket.queued and ticket.job.deadline < now:
                self._refuse_late(now, ticket)
        while (first := self._deadlines.first()) and first[0] < now:
            self._refuse_late(now, self._tickets[first[1]])

    def _refuse_late(self, now: float, ticket: Ticket) -> None:
        if not ticket.queued or ticket.job.gives_way:
            reason: ShedReason = "no_retry" if ticket.tried else "queue_deadline"
            self._refuse(ticket, reason, _LEAST_RETRY_SECONDS)
        elif self._rotation.ready:
            self._refuse_queued(ticket, "queue_deadline", self._pressure(now))
        else:
            self._refuse_cold(now, ticket)

    def _dispatch(self, now: float) -> None:
        engines = self._rotation.open_engines(now)
        if not engines and not self._spare.running:
            return
        for ticket in list(self._choosy.values()):
            self._place(now, ticket, engines)
        while self._interactive.waiting and (
            engines or self._make_room(now, self._rotation.ready, engines)
        ):
            self._budget.earn()
            self._place(now, self._interactive.pop(), engines)
        while engines and self._batch.waiting:
            self._budget.earn()
            self._place(now, self._batch.pop(), engines)
        while chosen := self._spare.next(now, engines, partial(self._may_run_on, now)):
            if self._poison.is_quarantined(now, chosen[0].job):
                self._refuse(chosen[0], "poison", None)
            else:
                self._spare.started(now, chosen[0], self._start(now, *chosen, engines))

    def _place(self, now: float, ticket: Ticket, engines: list[Engine]) -> None:
        """Start the job on one of `engines`, and take that one off the list if it is then full."""
        job, poison = ticket.job, self._poison
        if poison.is_quarantined(now, job):
            self._refuse(ticket, "poison", None)
            return
        candidates, is_live = engines, job.tier != "batch"
        if job.engines is not None or ticket.tried or poison.is_suspect(now, job):
            candidates = [engine for engine in engines if self._may_run_on(now, ticket, engine)]
        if not candidates and is_live and self._spare.running:
            allowed = [e for e in self._rotation.ready if self._may_run_on(now, ticket, e)]
            candidates = self._make_room(now, allowed, engines)
        if not candidates:
            self._set_aside(ticket)
            return
        if is_live:
            candidates = self._spare.undisturbed(now, ticket, candidates)
        engine = self._start(now, ticket, candidates, engines)
        # A job of many sequences, or a long prompt, would otherwise wait inside the engine.
        while is_live and engine.lines and (engine.free_slots < 0 or engine.kv_use > 1):
            self._abort_newest_line(now, engine)

    def _may_run_on(self, now: float, ticket: Ticket, engine: Engine) -> bool:
        job, is_suspect = ticket.job, self._poison.is_suspect
        return (
            (job.engines is None or engine.id in job.engines)
            and engine.id not in ticket.tried
            and not (
                is_suspect(now, job)
                and any(is_suspect(now, other.job) for other in engine.tickets.values())
            )
        )

    def _make_room(self, now: float, among: list[Engine], engines: list[Engine]) -> list[Engine]:
        """Aborts lines until one of `among` is open, which then joins `engines` and is returned.

        The room counts as free at once, so live work is never queued or shed because of a line.
        """
        for engine in sorted(among, key=lambda engine: -len(engine.lines)):
            while engine.can_make_room(now):
                self._abort_newest_line(now, engine)
                if engine.is_open(now, self._settings.kv_limit):
                    engines.append(engine)
                    return [engine]
        return []

    def _abort_newest_line(self, now: float, engine: Engine) -> None:
        ticket = next(reversed(engine.lines.values()))
        self._leave_engine(now, engine, ticket, None)
        self._forget(ticket)
        self._spare.leaving[ticket.job.id] = engine.id
        self._decisions.append(Abort(ticket.job.id))

    def _start(
        self, now: float, ticket: Ticket, candidates: list[Engine], engines: list[Engine]
    ) -> Engine:
        job = ticket.job
        self._choosy.pop(job.id, None)
        self._deadlines.discard(job.id)
        engine = self._rotation.start(now, ticket, candidates)
        self._running += 1
        self._decisions.append(Dispatch(job.id, engine.id, PRIORITY[job.tier]))
        if not engine.is_open(now, self._settings.kv_limit):
            engines.remove(engine)
        return engine

    def _set_aside(self, ticket: Ticket) -> None:
        if ticket.job.id not in self._choosy and not self._has_place_aside(ticket):
            self._refuse(ticket, "no_retry" if ticket.tried else "saturated", _LEAST_RETRY_SECONDS)
        else:
            self._choosy[ticket.job.id] = ticket
            self._deadlines.put(ticket.job.id, ticket.job.deadline)

    def _has_place_aside(self, ticket: Ticket) -> bool:
        """Retries have places of their own, which a flood of one adapter's jobs cannot take."""
        alike = sum(bool(other.tried) == bool(ticket.tried) for other in self._choosy.values())
        return alike < self._rotation.slots

    def _admit_arrivals(self, now: float) -> None:
        arrived, self._arrived = self._arrived, []
        pool = None
        # Newest first, so that each is the last of its tenant's when it is judged.
        for ticket in reversed(arrived):
            if not ticket.queued:
                continue
            self._deadlines.put(ticket.job.id, ticket.job.deadline)
            if ticket.job.gives_way:
                # Batches bound their own waiting lines, and can wait out any start.
                if not (self._rotation.ready or self._can_grow):
                    self._refuse_cold(now, ticket)
                continue
            pool = pool or self._pressure(now)
            queue = self._queue_of(ticket)
            if not self._rotation.ready and not (
                self._may_wait_for_start(now, ticket) and ticket.job.may_queue
            ):
                self._refuse_cold(now, ticket)
            elif not ticket.job.may_queue:
                self._refuse_queued(ticket, "saturated", pool)
            elif self._rotation.ready and queue is self._interactive:
                if victim := self._shedder.victim(now, queue, ticket, pool):
                    self._refuse_queued(victim, "saturated", pool)
            elif queue.waiting > self._settings.max_waiting:
                self._refuse_queued(shedding.displaced(queue, ticket), "saturated", pool)

    def _may_wait_for_start(self, now: float, ticket: Ticket) -> bool:
        if not self._can_grow:
            return False
        if self._woken_at is None:
            self._woken_at = now
        return now + (self._seconds_to_start(now) or 0.0) <= ticket.job.deadline

    def _seconds_to_start(self, now: float) -> float | None:
        """None when no start was ever measured, or this one has already taken longer."""
        if self._woken_at is None or self._cold_start_seconds is None:
            return None
        seconds = self._woken_at + self._cold_start_seconds - now
        return seconds if seconds >= 0 else None

    def _pressure(self, now: float) -> shedding.Pressure:
        rotation = self._rotation
        return shedding.Pressure(
            rotation.slots_in_use(),
            rotation.kv_tokens,
            self._service_seconds,
            self._can_grow,
            rotation.is_kv_full(now),
        )

    def _refuse_cold(self, now: float, ticket: Ticket) -> None:
        seconds = self._seconds_to_start(now)
        self._refuse(
            ticket, "cold", None if seconds is None else max(seconds, _LEAST_RETRY_SECONDS)
        )

    def _refuse_queued(self, ticket: Ticket, reason: ShedReason, pool: shedding.Pressure) -> None:
        queue = self._queue_of(ticket)
        self._refuse(ticket, reason, shedding.retry_after(queue, queue.account(ticket), pool))

    def _refuse(self, ticket: Ticket, reason: ShedReason, retry_after: float | None) -> None:
        # The autoscaler reads this count, so it holds only what more engines would have served.
        self._shed += reason not in ("no_retry", "poison") and not ticket.job.gives_way
        self._forget(ticket)
        self._decisions.append(Shed(ticket.job.id, reason, retry_after))

    def _forget(self, ticket: Ticket, prompt_tokens: int = 0, output_tokens: int = 0) -> None:
        job_id = ticket.job.id
        del self._tickets[job_id]
        self._choosy.pop(job_id, None)
        self._deadlines.discard(job_id)
        if not ticket.job.gives_way:
            self._queue_of(ticket).remove(ticket, prompt_tokens, output_tokens)
        elif ticket.queued:
            self._spare.withdraw(ticket)

    def _leave_engine(
        self, now: float, engine: Engine, ticket: Ticket, failure: Failure | None
    ) -> None:
        self._rotation.end(engine, ticket)
        self._running -= 1
        if ticket.job.gives_way:
            self._spare.ended(now, ticket)
        if failure == "crashed":
            self._poison.crashed(now, ticket, engine.id)
        elif failure:
            engine.fail(now, ticket, failure)
        self._judge_if_gone(now, engine)

    def _judge_if_gone(self, now: float, engine: Engine) -> None:
        if self._rotation.is_gone(now, engine) and (
            verdict := self._poison.engine_gone(now, engine.id)
        ):
            self._decisions.append(verdict)

    def _note_service(self, seconds: float) -> None:
        self._finished += 1
        mean = self._service_seconds or 0.0
        self._service_seconds = mean + (seconds - mean) / min(self._finished, _SERVICE_SAMPLES)

    def _queue_of(self, ticket: Ticket) -> FairQueue:
        return self._batch if ticket.job.tier == "batch" else self._interactive
