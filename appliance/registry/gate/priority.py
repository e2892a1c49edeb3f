"""On a full engine, an urgent request must overtake one that came before it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from appliance.fleet.engine_client import NoAnswer
from appliance.fleet.warmup import filler
from appliance.registry.gate.probe import COMPLETIONS, Frame
from appliance.registry.gate.report import OTHER_ENGINE, Verdict
from appliance.registry.gate.trial import Trial, total

_URGENT, _PATIENT, _RUNNING = 0, 1, 2
_PROMPT = filler(4)
_POLL_SECONDS = 0.05
_TRIES = 3
# An engine that admits nobody for so many steps is full, though of cache and not of slots.
_SETTLED_STEPS = 4


class _Load(NamedTuple):
    running: int
    waiting: int
    tokens: int
    # Requests that have finished or been preempted. Each frees a slot.
    departures: int


class _Disturbed(Exception):
    """A slot came free by itself, so the order of the queue shows nothing."""


async def check_priority(trial: Trial) -> Verdict:
    for _ in range(_TRIES):
        try:
            async with asyncio.timeout(trial.probe.seconds):
                return judge_priority(await _who_gets_the_slot(trial))
        except TimeoutError:
            raise NoAnswer("its queue did not move in time") from None
        except _Disturbed:
            continue
    return Verdict(
        "flagged",
        "Priority was NOT shown: the engine never stayed full for long enough.",
        "A longer context_length or a larger cache would let it be tested.",
    )


def judge_priority(served: set[str]) -> Verdict:
    """`served`: who had begun first, after one slot came free."""
    if served == {"urgent"}:
        return Verdict("passed", "On a full engine an urgent request overtook an earlier one.")
    return Verdict(
        "failed",
        "On a full engine an urgent request did not go before an earlier one, so reserved "
        "tenants would wait behind shared ones.",
        OTHER_ENGINE,
    )


async def _who_gets_the_slot(trial: Trial) -> set[str]:
    slots, length = trial.profile.max_sequences, trial.profile.context_length - len(_PROMPT)
    # Each data-parallel copy has a queue of its own.
    headers = {"X-data-parallel-rank": "0"} if trial.profile.data_parallel > 1 else None
    # After its first token such a request sends nothing, and holds its slot until it is closed.
    endless = {"prompt": _PROMPT, "max_tokens": length, "stream_interval": length}

    async def start(
        stack: contextlib.AsyncExitStack, priority: int, n: int = 1
    ) -> AsyncIterator[Frame]:
        request = trial.probe.stream(
            COMPLETIONS, headers, **endless, ignore_eos=True, temperature=1, priority=priority, n=n
        )
        return await stack.enter_async_context(request)

    idle = await _until_it_holds(trial, 0)
    async with contextlib.AsyncExitStack() as others, contextlib.AsyncExitStack() as leaver:
        await start(leaver, _RUNNING)
        if slots > 1:
            await start(others, _RUNNING, slots - 1)
        await _until_full(trial, idle)
        queued = {"patient": await start(others, _PATIENT)}
        await _until_it_holds(trial, slots + 1, idle)
        queued["urgent"] = await start(others, _URGENT)
        await _until_it_holds(trial, slots + 2, idle)
        await leaver.aclose()
        served = await _first_to_speak(queued)
        if served != {"urgent"}:
            await _load(trial, idle)
        return served


async def _until_full(trial: Trial, idle: _Load) -> None:
    slots = trial.profile.max_sequences
    load = since = await _until_it_holds(trial, slots, idle)
    while load.running < slots and load.tokens - since.tokens <= _SETTLED_STEPS * load.running:
        await asyncio.sleep(_POLL_SECONDS)
        load = await _load(trial, idle)
        if load.running != since.running:
            since = load


async def _until_it_holds(trial: Trial, requests: int, idle: _Load | None = None) -> _Load:
    while True:
        load = await _load(trial, idle)
        if load.running + load.waiting == requests:
            return load
        await asyncio.sleep(_POLL_SECONDS)


async def _load(trial: Trial, idle: _Load | None) -> _Load:
    """Raises if a request has left since `idle`."""
    metrics = await trial.probe.metrics()
    running, waiting, tokens, *left = (
        int(total(metrics, name) or 0)
        for name in (
            "num_requests_running",
            "num_requests_waiting",
            "generation_tokens_total",
            "request_success_total",
            "num_preemptions_total",
        )
    )
    if idle and sum(left) != idle.departures:
        raise _Disturbed
    return _Load(running, waiting, tokens, sum(left))


async def _first_to_speak(streams: dict[str, AsyncIterator[Frame]]) -> set[str]:
    waits = {name: asyncio.ensure_future(anext(frames)) for name, frames in streams.items()}
    try:
        done, _ = await asyncio.wait(waits.values(), return_when=asyncio.FIRST_COMPLETED)
        return {name for name, wait in waits.items() if wait in done and wait.result().choices}
    finally:
        for wait in waits.values():
            wait.cancel()
        await asyncio.gather(*waits.values(), return_exceptions=True)
