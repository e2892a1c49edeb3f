"""One engine's life. Its task alone changes its state; others ask with `leave` and `abort`."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from appliance import clock
from appliance.errors import StoreUnavailable, TokenboothError
from appliance.fleet import golden
from appliance.fleet.diagnosis import EngineFault, cause_of_exit, start_progress
from appliance.fleet.embedding_client import client_for
from appliance.fleet.engine_client import NoAnswer
from appliance.fleet.engine_monitor import EngineMonitor
from appliance.fleet.engine_rows import EngineRow, State, move_engine
from appliance.fleet.gpu_watch import GpuWatch
from appliance.fleet.launcher import Launcher
from appliance.fleet.pool_rows import Pool
from appliance.fleet.store_writer import StoreWriter
from appliance.fleet.tuning import EngineSettings
from appliance.fleet.warmup import WarmUp, warm_up
from appliance.host.home import Home
from appliance.isolation.health import has_leaked
from appliance.isolation.proof import prove_engine, refusal
from appliance.observe.desks import is_alive, is_drained
from appliance.observe.events import Event, Severity, record
from appliance.store.database import Store

Result = TypeVar("Result")
log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_LIVENESS_SECONDS = 0.25
_EXIT_GRACE_SECONDS = 5.0
# How many times longer than in the warm-up a step of prefill may take.
_STEP_MARGIN = 3
# On cores that it shares, a step has no usual length. Only an engine that computes gets this long.
_CPU_STEP_SECONDS = 900.0
_RECHECK_SECONDS = 1.0
_RECHECK_TOKENS = 32


@dataclass(frozen=True)
class Surroundings:
    home: Home
    settings: EngineSettings
    # For reading, which never waits for a lock.
    store: Store
    writer: StoreWriter
    launcher: Launcher
    gpus: GpuWatch
    # Has the fleet look at the box again now.
    wake: Callable[[], None]


class Engine:
    def __init__(self, row: EngineRow, pool: Pool, around: Surroundings) -> None:
        assert row.address is not None
        self.row = row
        self.pool = pool
        self.process = around.launcher.find(row.address)
        self.progress: str | None = None
        # Why it was asked to leave, and why it failed.
        self.leaving = row.detail if row.state == "draining" else None
        self.fault: EngineFault | None = None
        self.was_aborted = False
        # On the monotonic clock. An adopted engine has no `launched_at`.
        self.launched_at: float | None = None
        self.ready_since: float | None = None
        self._address = row.address
        self._around = around
        self._client = client_for(row.address, pool)
        self.monitor = EngineMonitor(self._client, self._has_open_requests)
        self._asked_to_leave = asyncio.Event()
        # Noted now, since a cordon during the start would hide that they were never proven.
        self._owed_a_check = [u for u in row.gpus if around.gpus.standing(u) != "usable"]

    @property
    def is_going(self) -> bool:
        return self.leaving is not None or self.fault is not None

    def leave(self, reason: str) -> None:
        """Drains it, if it has served, and stops it."""
        self.leaving = self.leaving or reason
        self._asked_to_leave.set()

    def abort(self, cause: str, *, counts: bool = False) -> None:
        """Ends it at once. Unless it `counts`, the fault is not held against its pool."""
        if self.fault is None:
            self.fault, self.was_aborted = EngineFault(cause), not counts

    def launch(self) -> None:
        self.launched_at = time.monotonic()
        try:
            self.process = self._around.launcher.launch(self._address, self.pool, self.row.gpus)
        except TokenboothError as error:
            self.fault = EngineFault(str(error).rstrip("."), lasting=True)
        except OSError as error:
            self.fault = EngineFault(f"it could not be launched ({error.strerror})")

    async def run(self) -> None:
        """Returns once it has ended and the store says so. Cancelling leaves the process alone."""
        try:
            try:
                await _first(self._until_broken(), self._live())
            except EngineFault as fault:
                self.fault = self.fault or fault
            except Exception:
                log.exception("engine %d could not be managed", self.row.id)
                self.fault = EngineFault("the controller hit an error; see its log")
            self._around.wake()
            await (self._fail(self.fault) if self.fault else self._stop())
        finally:
            self._around.wake()
            await self._client.close()

    async def _live(self) -> None:
        if self.row.state in ("starting", "warming"):
            warmed = await _first(self._until_asked_to_leave(), self._come_up())
            if warmed is None:
                return
            await self._become_ready(warmed)
        self.ready_since = time.monotonic()
        watch = self.monitor.watch(self._around.settings.stall_seconds, self._step_allowance)
        await _first(watch, self._serve())

    async def _come_up(self) -> WarmUp:
        budget = self._around.settings.start_seconds
        # An adopted engine gets the whole budget again: nobody was there to warm it up.
        try:
            async with asyncio.timeout(budget):
                await self._wait_for_socket()
                return await self._warm_up()
        except TimeoutError:
            raise EngineFault(
                f"it was not ready after {budget:g} s, and still {self.progress}; "
                "if that is normal, raise start_seconds under [engines] in the settings"
            ) from None

    async def _wait_for_socket(self) -> None:
        began = time.monotonic()
        while True:
            self.progress = start_progress(self.process.log_tail())
            with contextlib.suppress(NoAnswer):
                await self._client.metrics(2.0)
                return
            await asyncio.sleep(_POLL_SECONDS if time.monotonic() - began < 5 else 0.5)

    async def _warm_up(self) -> WarmUp:
        if self.row.state == "starting":
            await self._enter("warming", pid=self.process.pid)
        try:
            warmed = await warm_up(self._client, self.pool, self._set_progress)
        except EngineFault:
            # If it is dying, its log has the better cause, and `_until_broken` gets there first.
            await asyncio.sleep(8 * _LIVENESS_SECONDS)
            raise
        await self._prove_gpus()
        recorded = await self._around.writer.insist(
            lambda store: golden.recorded_or_first(store, self.pool, warmed.answer)
        )
        if not golden.agrees(recorded, warmed.answer):
            raise EngineFault(
                "it gave a wrong answer to the golden prompt; if the change is meant, run "
                f"`tokenbooth pool restart {self.pool.name} --new-golden`",
                of_gpu=True,
            )
        await self._prove_isolation()
        return warmed

    async def _prove_isolation(self) -> None:
        self.progress = "proving its isolation"
        proven = await prove_engine(self._address, self.pool, self._around.settings.start_seconds)
        fault = refusal(proven, self.pool)

        def keep(store: Store) -> None:
            store.update("engines", self.row.id, **proven._asdict())
            if fault:
                record(store, self._event("alert", "engine_refused_isolation", proven.proof_detail))

        await self._around.writer.insist(keep)
        if fault:
            raise fault

    async def _leave_after_a_leak(self) -> None:
        """The canary has already taken it out of rotation, so what runs on it may finish."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            with contextlib.suppress(StoreUnavailable):
                if has_leaked(self._around.store, self.row.id):
                    return self.leave("the canary found a leak between salts")

    async def _prove_gpus(self) -> None:
        watch, owed = self._around.gpus, sorted({*self._owed_a_check, *self._unproven_gpus()})
        while left := [uuid for uuid in owed if not watch.prove(uuid)]:
            if any(watch.standing(uuid) != "unproven" for uuid in left):
                cause = "its GPU was cordoned before it passed the check under load"
                self.abort(cause)
                raise EngineFault(cause)
            self.progress = "waiting for the driver, to check its GPU"
            await asyncio.sleep(clock.seconds_to_beat(_LIVENESS_SECONDS))

    async def _prove_uncordoned_gpus(self) -> NoReturn:
        """One that fails the check is evacuated, which moves this engine."""
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            if unproven := self._unproven_gpus():
                with contextlib.suppress(NoAnswer):
                    await self._client.generate("1, 2, 3,", _RECHECK_TOKENS, ignore_eos=True)
                    for uuid in unproven:
                        self._around.gpus.prove(uuid)

    async def _become_ready(self, warmed: WarmUp) -> None:
        self.process.withhold_output()
        self.progress = None
        took = (clock.now() - self.row.created_at) / clock.SECOND
        cache = f", with a KV cache of {warmed.kv_tokens:,} tokens"
        embeds = self.pool.manifest.task == "embedding"
        await self._enter(
            "ready",
            ("info", f"Ready after {took:.1f} s{'' if embeds else cache}."),
            slots=self.pool.slots,
            kv_tokens=warmed.kv_tokens,
            context_length=self.pool.profile.context_length,
            step_seconds=warmed.step_seconds,
            detail=None,
        )

    async def _serve(self) -> None:
        if self.row.state == "ready":
            await _first(
                self._until_asked_to_leave(),
                self._leave_after_a_leak(),
                self._prove_uncordoned_gpus(),
            )
            await self._enter(
                "draining", ("info", f"Draining: {self.leaving}."), detail=self.leaving
            )
        budget = self._around.settings.drain_seconds
        spent = (clock.now() - (self.row.draining_at or 0)) / clock.SECOND
        deadline = time.monotonic() + budget - max(0.0, spent)
        while not self._is_drained():
            if time.monotonic() > deadline:
                message = f"Requests were still open after {budget:g} s of draining, and are cut."
                self._around.writer.tell(self._event("warning", "engine_drain_timeout", message))
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _stop(self) -> None:
        await self._end_process(_EXIT_GRACE_SECONDS)
        await self._enter("stopped", ("info", f"Stopped: {self.leaving}."), detail=self.leaving)

    async def _fail(self, fault: EngineFault) -> None:
        """Tells the gateway first, so that it retries elsewhere, but never waits for the store."""
        told = asyncio.create_task(
            self._enter("failed", ("warning", f"Failed: {fault.cause}."), detail=fault.cause)
        )
        try:
            await asyncio.wait([told], timeout=2 * _POLL_SECONDS)
            await self._end_process(0)
            await told
        finally:
            told.cancel()

    async def _end_process(self, grace_seconds: float) -> None:
        if await asyncio.to_thread(self.process.end, grace_seconds):
            return
        reason = f"the processes of engine {self.row.id} would not die"
        self._around.writer.tell(self._event("alert", "engine_undead", f"After SIGKILL, {reason}."))
        for uuid in self.row.gpus:
            self._around.gpus.set_aside(uuid, reason)

    async def _until_broken(self) -> NoReturn:
        # An adopted process is not our child, so its end can only be polled for.
        while self.fault is None and self.process.is_running():  # noqa: ASYNC110
            await asyncio.sleep(_LIVENESS_SECONDS)
        if self.fault:
            raise self.fault
        await asyncio.sleep(_POLL_SECONDS)  # Its last words are on their way to the log.
        served = self.row.ready_at is not None
        raise cause_of_exit(self.process.log_tail(), self.process.exit_status, served=served)

    async def _until_asked_to_leave(self) -> None:
        await self._asked_to_leave.wait()

    async def _enter(
        self, state: State, news: tuple[Severity, str] | None = None, **columns: object
    ) -> None:
        def move(store: Store) -> EngineRow:
            if news:
                record(store, self._event(news[0], f"engine_{state}", news[1]))
            return move_engine(store, self.row.id, state, clock.now(), **columns)

        self.row = await self._around.writer.insist(move)
        self._around.wake()

    def _step_allowance(self) -> float:
        if self.pool.device == "cpu":
            return _CPU_STEP_SECONDS if self.process.is_computing() else 0.0
        return _STEP_MARGIN * (self.row.step_seconds or 0.0)

    def _is_drained(self) -> bool:
        assert self.row.draining_revision is not None
        around = self._around
        with contextlib.suppress(StoreUnavailable):
            return is_drained(around.store, around.home, self.row.id, self.row.draining_revision)
        return False

    def _has_open_requests(self) -> bool:
        query = "SELECT desk FROM desk_engines WHERE engine_id = ? AND open > 0"
        with contextlib.suppress(StoreUnavailable):
            desks = self._around.store.execute(query, [self.row.id]).fetchall()
            return any(is_alive(self._around.home, desk) for (desk,) in desks)
        return False

    def _unproven_gpus(self) -> list[str]:
        return [uuid for uuid in self.row.gpus if self._around.gpus.standing(uuid) == "unproven"]

    def _set_progress(self, progress: str) -> None:
        self.progress = progress

    def _event(self, severity: Severity, kind: str, message: str) -> Event:
        return engine_event(self.row.id, self.pool, severity, kind, message)


def engine_event(engine_id: int, pool: Pool, severity: Severity, kind: str, message: str) -> Event:
    return Event(clock.now(), severity, kind, f"engine {engine_id} ({pool.name})", message)


async def _first(*rivals: Coroutine[Any, Any, Result]) -> Result:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks: list[asyncio.Task[Result]] = [asyncio.create_task(rival) for rival in rivals]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
