"""Takes one run through its checks, in order, and ends it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol, TypeVar

from appliance import clock
from appliance.errors import StoreUnavailable, TokenboothError
from appliance.fleet import golden
from appliance.fleet.engine_client import NoAnswer
from appliance.fleet.tuning import EngineSettings
from appliance.registry.counting import PromptCounter
from appliance.registry.gate import (
    caching,
    embedding,
    launch,
    metering,
    parsing,
    quantization,
    runs,
    staging,
)
from appliance.registry.gate.capacity import check_capacity
from appliance.registry.gate.pricing import check_price
from appliance.registry.gate.priority import check_priority
from appliance.registry.gate.probe import Probe
from appliance.registry.gate.report import Finding, Results, Verdict
from appliance.registry.gate.speculation import check_speculation
from appliance.registry.gate.staging import Stage, Standing
from appliance.registry.gate.trial import Reference, Trial
from appliance.registry.version_rows import Version, version_by_id
from appliance.store.database import Store
from appliance.tenants.audit import Act

Result = TypeVar("Result")
EngineCheck = Callable[[Trial], Awaitable[Verdict]]

_BEFORE_HARDWARE: dict[str, EngineCheck] = {
    "salt": caching.check_salt,
    "running usage": metering.check_running_usage,
    "cached counts": caching.check_cached_counts,
    "prompt count": metering.check_prompt_count,
    "priority": check_priority,
    "metric names": metering.check_metric_names,
    "capacity": check_capacity,
}
_AFTER_HARDWARE: dict[str, EngineCheck] = {
    "quantized quality": quantization.check_quality,
    "tool calls": parsing.check_tool_calls,
    "reasoning": parsing.check_reasoning,
    "speculation": check_speculation,
}
_SAVE_SECONDS = 0.25
# For one request. The fleet's watchdog ends an engine that hangs long before.
_ANSWER_SECONDS = {"gpu": 300.0, "simulated": 120.0, "cpu": 1800.0}


class Backend(Protocol):
    """Runs each call on the store in a thread, as one transaction."""

    async def read(self, query: Callable[[Store], Result]) -> Result: ...

    async def write(self, change: Callable[[Store], Result]) -> tuple[Result, bool]: ...


class Examiner:
    def __init__(self, backend: Backend, run: runs.Run, engines: EngineSettings) -> None:
        self._backend, self._run, self._engines = backend, run, engines
        self._results = Results()
        self._check = self._note = ""
        self._stage: Stage | None = None
        # Set while there is an engine to ask.
        self._trial: Trial | None = None
        self._probes = contextlib.AsyncExitStack()

    async def examine(self) -> None:
        """Whoever cancels it must end the run, with `runs.stop`."""
        # First, so that a later controller knows that the run may have a pool.
        await self._save()
        saving = asyncio.create_task(self._keep_saving())
        try:
            async with self._probes:
                await self._run_checks()
        finally:
            saving.cancel()
        await self._write(self._conclude)

    async def _run_checks(self) -> None:
        version = await self._read(lambda store: version_by_id(store, self._run.model_id))
        if await self._record("digests", launch.check_digests(version, self._tell)):
            await self._record("launch", self._launch(version))
        else:
            await self._record("launch", _known(Verdict("not_run", "Its files are not sound.")))
        instead = embedding.CHECKS if version.manifest.task == "embedding" else {}
        for name, check in _BEFORE_HARDWARE.items():
            await self._record(name, self._ask(instead.get(name, check)))
        # This needs no engine, and may be why there is none.
        await self._record("quantized hardware", asyncio.to_thread(self._hardware))
        for name, check in _AFTER_HARDWARE.items():
            await self._record(name, self._ask(instead.get(name, check)))
        price = self._read(lambda store: check_price(store, version.name, clock.now()))
        await self._record("price", price)

    async def _record(self, name: str, check: Awaitable[Verdict]) -> bool:
        self._check, self._note = name, f"Checking {name}"
        try:
            verdict = await check
        except NoAnswer as error:
            verdict = await self._broken(error)
        except TokenboothError as error:
            verdict = Verdict("failed", str(error))
        self._results.checks.append(
            Finding(check=name, outcome=verdict.outcome, summary=verdict.summary, fix=verdict.fix)
        )
        return verdict.outcome != "failed"

    async def _launch(self, version: Version) -> Verdict:
        def open_stage(store: Store) -> Stage:
            if not runs.is_open(store, self._run.id):
                raise TokenboothError("The run has ended.")
            return staging.open_stage(store, self._act(), version)

        counter = await asyncio.to_thread(PromptCounter, version.folder)
        self._stage = stage = await self._write(open_stage)
        standing = await launch.wait_for_engine(self._standing, self._engines, self._tell)
        verdict, pool = launch.judge_launch(stage, standing), stage.pool
        if verdict.outcome == "failed":
            return verdict
        assert standing.engine
        assert standing.engine.socket
        probe = self._probe(standing.engine.socket, pool.model)
        # The warm-up has recorded its answer, which is worth nothing unless it can be repeated.
        answer = await probe.golden_answer(version.manifest.task)
        recorded = await self._write(lambda store: golden.recorded_or_first(store, pool, answer))
        if not golden.agrees(recorded, answer):
            summary = "The engine answered the golden prompt in two different ways."
            return Verdict("failed", summary, "See `tokenbooth gpu list`, and try another GPU.")
        self._results.golden = recorded
        self._trial = Trial(
            manifest=version.manifest,
            profile=pool.profile,
            folder=version.folder,
            device=pool.device,
            gpu=stage.gpu,
            probe=probe,
            counter=counter,
            settings=self._run.settings,
            reference=await self._reference(),
            results=self._results,
            tell=self._tell,
        )
        return verdict

    async def _reference(self) -> Reference | None:
        if (wanted := self._run.reference_id) is None:
            return None
        version, address = await self._read(
            lambda store: (version_by_id(store, wanted), staging.ready_address(store, wanted))
        )
        return Reference(version.label, self._probe(address, version.name) if address else None)

    async def _ask(self, check: EngineCheck) -> Verdict:
        return await check(self._trial) if self._trial else Verdict("not_run", "It has no engine.")

    def _hardware(self) -> Verdict:
        if self._stage is None:
            return Verdict("not_run", "It was given no GPU.")
        pool = self._stage.pool
        parts = quantization.quantized_parts(pool.profile, pool.model_folder)
        return quantization.judge_hardware(parts, self._stage.gpu)

    async def _broken(self, error: NoAnswer) -> Verdict:
        """The later checks would only repeat it."""
        self._trial, engine = None, (await self._standing()).engine
        cause = engine.detail if engine and engine.state == "failed" else error
        fix = "Look for its cause in `tokenbooth events`, and run the gate again."
        return Verdict("failed", f"The engine failed: {cause}.", fix)

    def _conclude(self, store: Store) -> None:
        run_id, results, act = self._run.id, self._results, self._act()
        runs.save(store, run_id, results, self._note)
        if failed := [found.check for found in results.checks if found.outcome == "failed"]:
            runs.stop(store, act, run_id, "failed", f"It failed on {', '.join(failed)}.")
        elif not staging.standing_of(store, self._opened).is_open:
            runs.stop(store, act, run_id, "interrupted", "Its pool was closed.")
        else:
            assert results.capacity
            runs.admit(store, act, run_id, self._opened.pool, results.capacity.measured)

    @property
    def _opened(self) -> Stage:
        assert self._stage
        return self._stage

    async def _standing(self) -> Standing:
        return await self._read(lambda store: staging.standing_of(store, self._opened))

    def _probe(self, address: str, model: str) -> Probe:
        probe = Probe(address, model, _ANSWER_SECONDS[self._opened.pool.device])
        self._probes.push_async_callback(probe.aclose)
        return probe

    def _act(self) -> Act:
        return Act(self._run.started_by, clock.now())

    def _tell(self, progress: str) -> None:
        self._note = f"Checking {self._check}: {progress}"

    async def _keep_saving(self) -> NoReturn:
        saved = None
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            if saved != self._note:
                saved = self._note
                await self._save()

    async def _save(self) -> None:
        note = self._note or "Starting"
        await self._write(lambda store: runs.save(store, self._run.id, self._results, note))

    async def _read(self, query: Callable[[Store], Result]) -> Result:
        return await _patiently(lambda: self._backend.read(query))

    async def _write(self, change: Callable[[Store], Result]) -> Result:
        return (await _patiently(lambda: self._backend.write(change)))[0]


async def _known(verdict: Verdict) -> Verdict:
    return verdict


async def _patiently(call: Callable[[], Awaitable[Result]]) -> Result:
    """A store that is away is no fault of the model's."""
    while True:
        try:
            return await call()
        except StoreUnavailable:
            await asyncio.sleep(1)
