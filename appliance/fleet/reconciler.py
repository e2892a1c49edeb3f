"""Keeps the running engines in step with the planner's wishes, one look at the box at a time."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import NoReturn

from appliance import clock
from appliance.errors import StoreUnavailable
from appliance.fleet import rolling
from appliance.fleet.adoption import adopt
from appliance.fleet.box_view import desk_loads, engine_facts, gpu_facts, pool_facts
from appliance.fleet.engine import Engine, Surroundings, engine_event
from appliance.fleet.engine_rows import EngineRow, add_engine
from appliance.fleet.findings import Findings, Load, read_statuses, write_findings
from appliance.fleet.gpu_watch import GpuWatch
from appliance.fleet.launcher import Launcher
from appliance.fleet.maintenance import standing_order
from appliance.fleet.maintenance_steps import is_driver_released, reopen_when_served, wind_down
from appliance.fleet.plan_types import BoxView, EngineFacts, Plan, Start
from appliance.fleet.planner import Planner
from appliance.fleet.pool_keeper import PoolKeeper
from appliance.fleet.pool_rows import enabled_pools
from appliance.fleet.staggering import available_host_bytes, may_load
from appliance.fleet.store_writer import StoreWriter
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe.events import record
from appliance.store.database import Store

_LOOK_SECONDS = 0.25
_LOAD_SECONDS = 1.0
_EARLY_SECONDS = 5.0
_LONGEST_GAP = 1.0


class Reconciler:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        store: Store,
        writer: StoreWriter,
        launcher: Launcher,
        gpus: GpuWatch,
    ) -> None:
        self._woken = asyncio.Event()
        self._around = Surroundings(
            home, settings.engines, store, writer, launcher, gpus, self._woken.set
        )
        self._planner = Planner(settings.scaling)
        self._pools: dict[int, PoolKeeper] = {}
        self._engines: dict[int, Engine] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._mourned: set[int] = set()
        # GPUs whose engine has ended and whose memory is not back yet, and for how long.
        self._clearing: dict[str, float] = {}
        self._looked_at = time.monotonic()
        self._early_until = time.monotonic() + _EARLY_SECONDS
        self._revision = 0
        self._statuses = read_statuses(store)
        self._starts_written: dict[int, tuple[int | None, str]] = {}
        self._loads_written_at = 0.0

    async def run(self) -> NoReturn:
        """Until cancelled, which leaves the engines running."""
        try:
            for engine in await adopt(self._around):
                self._own(engine)
            self._tell_gpus_their_engines()
            # `up` takes the first report as word that the ready engines are real.
            if dead := [
                self._tasks[i] for i, e in self._engines.items() if not e.process.is_running()
            ]:
                await asyncio.wait(dead, timeout=_EARLY_SECONDS)
            await self._around.gpus.ready()
            while True:
                self._woken.clear()
                try:
                    await self._look(time.monotonic())
                except StoreUnavailable:
                    await asyncio.sleep(_LOOK_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_SECONDS):
                        await self._woken.wait()
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _look(self, now: float) -> None:
        self._follow_engines(now)
        self._follow_gpus(now)
        self._follow_pools()
        for each in self._pools.values():
            each.backoff.note_time(now)
        order = standing_order(self._around.store)
        if order == "on" or (order and is_driver_released(self._around)):
            # The GPUs will have no reading at first, as with a new controller.
            self._early_until, self._clearing = now + _EARLY_SECONDS, {}
        if order == "on":
            idle = await wind_down(self._around, self._engines.values(), self._pools)
            await self._report(now, idle, {})
            return
        view = self._view(now)
        plan = self._planner.plan(now, view)
        for decision in plan.decisions:
            if keeper := self._pools.get(decision.pool_id):
                keeper.tell("info", "pool_scaled", decision.message)
        for drain in plan.drains:
            self._engines[drain.engine_id].leave(drain.reason)
        troubles = self._roll(view, plan)
        troubles |= await self._start_engines(plan.starts)
        await self._report(now, plan, troubles)
        if order:
            await reopen_when_served(self._around, view, plan)

    def _follow_engines(self, now: float) -> None:
        for engine_id, engine in list(self._engines.items()):
            if keeper := self._pools.get(engine.row.pool_id):
                self._keep_score(now, keeper, engine)
            if self._tasks[engine_id].done():
                self._tasks.pop(engine_id).result()
                del self._engines[engine_id]
                self._mourned.discard(engine_id)
                self._clearing |= dict.fromkeys(engine.row.gpus, 0.0)

    def _keep_score(self, now: float, keeper: PoolKeeper, engine: Engine) -> None:
        if engine.fault is None:
            keeper.note_ready(now, engine)
        elif engine.row.id not in self._mourned:
            self._mourned.add(engine.row.id)
            others_serve = any(
                facts.state == "ready" and not facts.outdated
                for facts in self._engine_facts()
                if facts.pool_id == keeper.pool.id
            )
            keeper.note_failure(now, engine, others_serve=others_serve)

    def _follow_gpus(self, now: float) -> None:
        watch, held = self._around.gpus, self._held_gpus()
        self._tell_gpus_their_engines()
        for uuid, reason, gpu_to_blame in watch.take_restarts():
            if uuid in held:
                held[uuid].abort(reason, counts=not gpu_to_blame)
        patience = self._around.settings.gpu_release_seconds
        # Time in which the controller itself stood still is not held against a GPU.
        gap, self._looked_at = min(now - self._looked_at, _LONGEST_GAP), now
        for uuid in list(self._clearing):
            self._clearing[uuid] += gap
            if uuid in held or watch.is_free(uuid) or watch.standing(uuid) == "evacuate":
                del self._clearing[uuid]
            elif self._clearing[uuid] > patience:
                del self._clearing[uuid]
                watch.set_aside(uuid, f"it was not free {patience:g} s after its engine ended")

    def _follow_pools(self) -> None:
        store = self._around.store
        revision = store.revision()
        if revision == self._revision:
            return
        pools = {pool.id: pool for pool in enabled_pools(store)}
        self._pools = {pool_id: k for pool_id, k in self._pools.items() if pool_id in pools}
        for pool in pools.values():
            if pool.id not in self._pools:
                self._pools[pool.id] = PoolKeeper(pool, self._statuses.get(pool.id), self._around)
            self._pools[pool.id].update(pool)
        self._revision = revision

    def _view(self, now: float) -> BoxView:
        loads = desk_loads(self._around.store, self._around.home)
        engines = self._engine_facts()
        return BoxView(
            at=clock.now(),
            gpus=gpu_facts(self._around.gpus, self._clearing, early=now < self._early_until),
            pools=tuple(
                pool_facts(keeper.pool, engines, loads[pool_id], keeper.backoff, now)
                for pool_id, keeper in self._pools.items()
            ),
            engines=engines,
        )

    def _roll(self, view: BoxView, plan: Plan) -> dict[int, str]:
        troubles = {}
        for facts in view.pools:
            keeper = self._pools[facts.id]
            if not any(engine.outdated and engine.pool_id == facts.id for engine in view.engines):
                continue
            engines = [engine for engine in self._engine_facts() if engine.pool_id == facts.id]
            step = rolling.next_step(
                facts, engines, plan.pools[facts.id], allow_downtime=keeper.pool.allow_downtime
            )
            for engine_id in step.leave:
                self._engines[engine_id].leave("replaced in a rolling restart")
            if step.blocked:
                troubles[facts.id] = keeper.note_blocked_roll()
        return troubles

    async def _start_engines(self, starts: Sequence[Start]) -> dict[int, str]:
        """In order, so that no start overtakes a more urgent one. The rest are offered again."""
        for position, start in enumerate(starts):
            loading = [e.pool for e in self._engines.values() if e.row.state == "starting"]
            pool, loaded = self._pools[start.pool_id].pool, len(self._engines) - len(loading)
            if not may_load(pool, loading, loaded, available_host_bytes()):
                waiting = "its next engine waits for host memory"
                return {later.pool_id: waiting for later in starts[position:]}
            await self._start_engine(start)
        return {}

    async def _start_engine(self, start: Start) -> None:
        pool, around = self._pools[start.pool_id].pool, self._around
        assert not self._held_gpus().keys() & set(start.gpus), "a GPU holds one engine"
        indexes = ", ".join(str(gpu.index) for gpu in around.gpus.gpus() if gpu.uuid in start.gpus)
        kind = "simulated GPU" if pool.device == "simulated" else "GPU"
        place = f"{kind} {indexes}" if start.gpus else "the CPU"

        def add(store: Store) -> EngineRow:
            row = add_engine(store, pool, start.gpus, around.launcher.new_address, clock.now())
            message = f"Starting on {place}: {start.reason}."
            record(store, engine_event(row.id, pool, "info", "engine_starting", message))
            return row

        # The row comes first, so that no process exists that a later controller cannot find.
        engine = Engine(await around.writer.attempt(add), pool, around)
        engine.launch()
        self._own(engine)

    async def _report(self, now: float, plan: Plan, troubles: dict[int, str]) -> None:
        statuses = {
            pool_id: keeper.status(now, plan.pools[pool_id], troubles.get(pool_id))
            for pool_id, keeper in self._pools.items()
        }
        columns = {i: keeper.changed_columns(plan.pools[i]) for i, keeper in self._pools.items()}
        starts = {i: (e.process.pid, e.progress) for i, e in self._engines.items() if e.progress}
        findings = Findings(
            statuses={i: s for i, s in statuses.items() if s != self._statuses.get(i)},
            pool_columns={i: changed for i, changed in columns.items() if changed},
            starts={i: s for i, s in starts.items() if s != self._starts_written.get(i)},
            loads=self._loads() if now - self._loads_written_at >= _LOAD_SECONDS else {},
        )
        if findings or self._around.writer.has_events:
            await self._around.writer.attempt(lambda store: write_findings(store, findings))
            self._statuses, self._starts_written = statuses, starts
            if findings.loads:
                self._loads_written_at = now

    def _loads(self) -> dict[int, Load]:
        return {
            engine_id: Load(engine.monitor.seen_at, m.running, m.waiting, m.kv_use, m.preemptions)
            for engine_id, engine in self._engines.items()
            if (m := engine.monitor.metrics)
        }

    def _own(self, engine: Engine) -> None:
        self._engines[engine.row.id] = engine
        self._tasks[engine.row.id] = asyncio.create_task(engine.run())

    def _engine_facts(self) -> tuple[EngineFacts, ...]:
        pools = {pool_id: keeper.pool for pool_id, keeper in self._pools.items()}
        return tuple(
            engine_facts(engine, pools.get(engine.row.pool_id), self._around.gpus)
            for engine in self._engines.values()
        )

    def _held_gpus(self) -> dict[str, Engine]:
        return {uuid: engine for engine in self._engines.values() for uuid in engine.row.gpus}

    def _tell_gpus_their_engines(self) -> None:
        groups = {uuid: engine.process.pid for uuid, engine in self._held_gpus().items()}
        self._around.gpus.set_engine_processes({u: pid for u, pid in groups.items() if pid})
