"""The live canary: two internal tenants try each engine in rotation, once a period."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from msgspec import Struct

from appliance import clock
from appliance.errors import StoreUnavailable
from appliance.gateway.access import Holder
from appliance.gateway.canary_requests import Aim, Unanswered, generating_engines, on_store, tenants
from appliance.gateway.canary_runs import take_orders
from appliance.gateway.errands import in_one_worker
from appliance.gateway.parts import Part
from appliance.gateway.worker import Worker
from appliance.isolation import health, hits
from appliance.isolation.hits import Result

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
# Under load a prefix can be evicted between two requests, so a doubt is soon tried again.
_RETRY_SHARE = 0.25
_SAMPLED_KEYS = 64
_ENGINE = """SELECT proof, block_tokens, coalesce(checked_at, ready_at) AS last_at
             FROM engines LEFT JOIN canary_results ON engine_id = id WHERE id = ?"""


class _Known(Struct):
    proof: health.Proof | None
    block_tokens: int | None
    last_at: clock.Micros


def part(worker: Worker) -> Part:
    home, retiring = worker.home, worker.retiring
    return Part(
        lifespan=[
            in_one_worker(home.lock("canary"), retiring, lambda: _patrol(worker)),
            in_one_worker(home.lock("measurements"), retiring, lambda: take_orders(worker)),
        ]
    )


async def _patrol(worker: Worker) -> None:
    """A task for each engine, so that one that hangs delays no other's check."""
    watches: dict[int, asyncio.Task[NoReturn]] = {}
    async with asyncio.TaskGroup() as group:
        group.create_task(_sample_salts(worker))
        while True:
            present = set(generating_engines(worker))
            for engine_id in watches.keys() - present:
                watches.pop(engine_id).cancel()
            for engine_id in present - watches.keys():
                watches[engine_id] = group.create_task(_watch(worker, engine_id))
            await asyncio.sleep(_LOOK_SECONDS)


async def _watch(worker: Worker, engine_id: int) -> NoReturn:
    period = worker.settings.isolation.canary_seconds
    # From the store, so that a gateway that keeps restarting still gets round to it.
    [known] = await on_store(worker, lambda store: store.rows(_Known, _ENGINE, [engine_id]))
    wait = min(period, period - (clock.now() - known.last_at) / clock.SECOND)
    while True:
        await asyncio.sleep(wait)
        if worker.catalog.offer.whole.in_maintenance:
            wait = _LOOK_SECONDS
            continue
        began = time.monotonic()
        result, detail = await _check(Aim(worker, engine_id), known)
        await _record(worker, engine_id, result, detail)
        share = _RETRY_SHARE if result == "inconclusive" else 1
        # The rest keeps a check that takes longer than a period from hogging a slot.
        wait = max(share * period - (time.monotonic() - began), _RETRY_SHARE * period)


async def _check(aim: Aim, known: _Known) -> tuple[Result, str]:
    found: dict[str, list[hits.Hit]] = {}
    try:
        for route in await aim.routes():
            block = known.block_tokens or hits.USUAL_BLOCK
            text = hits.text_for_a_hit(block, aim.target.context_length)
            owner, stranger = tenants()
            turns = (owner, owner, stranger)
            found[route] = [(await aim.ask(holder, route, text)).hit for holder in turns]
            if hits.judge(found)[0] == "leak":
                break
    except Unanswered as error:
        return "inconclusive", f"It could not be checked: {error}."
    result, detail = hits.judge(found)
    if result == "inconclusive" and known.proof in ("no_cache", "inconclusive"):
        return "passed", "No salt gets a hit, as at its start."
    return result, detail


async def _sample_salts(worker: Worker) -> NoReturn:
    catalog = worker.catalog
    while True:
        await asyncio.sleep(worker.settings.isolation.canary_seconds)
        keys = random.sample([*catalog.keys.values()], min(_SAMPLED_KEYS, len(catalog.keys)))
        holders = [*tenants(), *(Holder(key, catalog.tenants[key.tenant_id]) for key in keys)]
        await _record(worker, health.SALTS, *judge_salts(holders, worker.orders.salts.of_request))


def judge_salts(
    holders: Iterable[Holder], salt_of: Callable[[Holder, bytes], str]
) -> tuple[Result, str]:
    """Each names the same end user, which must not bring two groups together."""
    owners: dict[str, tuple[int, str]] = {}
    for holder in holders:
        owner = holder.tenant.id, holder.trust_group[0]
        if (other := owners.setdefault(salt_of(holder, b"canary"), owner)) != owner:
            return "leak", f"The trust groups {other[1]} and {owner[1]} derive the same salt."
    return "passed", f"{len({*owners.values()})} sampled trust groups derive distinct salts."


async def _record(worker: Worker, engine_id: int, result: Result, detail: str) -> None:
    """A leak is written however long the store is away. Any other result can be missed."""
    if result == "leak":
        log.error("The canary failed%s: %s", f" on engine {engine_id}" if engine_id else "", detail)
    while True:
        try:
            return await on_store(
                worker,
                lambda store: health.record_result(store, engine_id, result, detail, clock.now()),
            )
        except StoreUnavailable:
            if result != "leak":
                return None
            await asyncio.sleep(_LOOK_SECONDS)
