"""Makes the measurement that `tokenbooth prove` has ordered, on every engine in rotation."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import msgspec

from appliance import clock
from appliance.errors import StoreUnavailable
from appliance.gateway.canary_requests import Aim, Unanswered, generating_engines, on_store, tenants
from appliance.gateway.worker import Worker
from appliance.isolation import hits, runs
from appliance.isolation.runs import Errands, Measured, Run
from appliance.store.database import Store

_LOOK_SECONDS = 1.0
# Long enough for prefill to stand out from the rest of a request, and no longer.
_PROMPT_TOKENS = {"gpu": 2048, "simulated": 1024, "cpu": 160}
_ANSWER_TOKENS = 24
_DEVICE = "SELECT device FROM pools WHERE id = (SELECT pool_id FROM engines WHERE id = ?)"


async def take_orders(worker: Worker) -> NoReturn:
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        with contextlib.suppress(StoreUnavailable):
            await _carry_out(worker, await _next_order(worker))


async def _next_order(worker: Worker) -> Run:
    """Opening the store costs far more than a look. One thread has it, and so closes it last."""
    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "orders")
    store = await loop.run_in_executor(thread, Store, worker.home.store)
    try:
        while (run := await loop.run_in_executor(thread, runs.unfinished, store)) is None:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_SECONDS)
        return run
    finally:
        thread.submit(store.close)
        thread.shutdown(wait=False)


async def _carry_out(worker: Worker, run: Run) -> None:
    results = [Measured(engine_id=engine_id) for engine_id in generating_engines(worker)]

    def progress() -> str:
        done = sum(len(each.cross.cached_tokens) for each in results)
        return f"Measuring: {done} of {run.order.samples * len(results)} samples"

    async with asyncio.TaskGroup() as group:
        working = {group.create_task(_measure(worker, run, each)) for each in results}
        while working:
            _, working = await asyncio.wait(working, timeout=_LOOK_SECONDS)
            with contextlib.suppress(StoreUnavailable):
                if not await on_store(worker, lambda store: runs.tell(store, run.id, progress())):
                    for task in working:
                        task.cancel()
                    return
    await on_store(worker, lambda store: runs.end(store, run.id, results, clock.now()))


async def _measure(worker: Worker, run: Run, measured: Measured) -> None:
    aim = Aim(worker, measured.engine_id)
    try:
        device = await on_store(worker, lambda store: store.value(_DEVICE, [aim.engine_id]))
        wanted = run.order.prompt_tokens or _PROMPT_TOKENS[device]
        tokens, routes = min(wanted, aim.target.context_length // 2), await aim.routes()
        # First, so that the records of these have been written by the time of the search.
        measured.errands = await _carry_markers(aim, run, routes[-1])
        for number in range(run.order.samples):
            await _sample(aim, routes[number % len(routes)], hits.new_text(tokens), measured)
    except (Unanswered, StoreUnavailable) as error:
        measured.trouble = str(error)


async def _sample(aim: Aim, route: str, text: str, measured: Measured) -> None:
    """The three kinds are interleaved, so a change in load falls on all of them alike."""
    owner, stranger = tenants()
    repeats = random.sample([(owner, measured.same), (stranger, measured.cross)], 2)
    for holder, series in [(owner, measured.fresh), *repeats]:
        answer = await aim.ask(holder, route, text)
        series.first_token_ms.append(answer.first_token_ms)
        series.cached_tokens.append(answer.hit.cached_tokens or 0)
        measured.prompt_tokens = answer.hit.prompt_tokens


async def _carry_markers(aim: Aim, run: Run, route: str) -> Errands:
    """Down the paths on which text is most likely to be logged."""
    holder, marker = tenants(run.marked_generation)[0], run.marker("prompt")
    text = f"Write a story about {marker}."
    schema = {"name": "marked", "schema": {"type": marker, "description": marker}}
    bad_format = {"type": "json_schema", "json_schema": schema}
    bodies = {
        "answered": aim.body(route, text, max_tokens=_ANSWER_TOKENS, stop=[marker], user=marker),
        "streamed": aim.body(route, text, stream=True),
        "abandoned": aim.body(route, text, max_tokens=10 * _ANSWER_TOKENS, stream=True),
        "malformed": aim.body(route, text)[:-1],
        "wrong type": aim.body(route, text, temperature=marker),
        "too long": aim.body(route, text + hits.new_text(aim.target.context_length)),
        "bad schema": aim.body(route, text, stream=True, response_format=bad_format),
    }
    replies = {
        name: await aim.send(holder, route, body, leaves_early=name == "abandoned")
        for name, body in bodies.items()
    }
    if (status := replies["answered"].status) != 200:
        raise Unanswered(f"a request ended with status {status}")
    [choice] = msgspec.json.decode(replies["answered"].body)["choices"]
    message = choice.get("message", {})
    answer = choice.get("text") or message.get("content") or message.get("reasoning") or ""
    statuses = {name: reply.status for name, reply in replies.items()}
    return Errands(statuses=statuses, answer_reversed=answer[::-1])
