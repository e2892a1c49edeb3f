"""Requests of the canary's two tenants to one engine, by the same way that any request takes."""

import asyncio
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, structs

from appliance.gateway.access import Holder
from appliance.gateway.catalog import CANARIES
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.errands import CapturedReply, Errand
from appliance.gateway.resolving import Target
from appliance.gateway.worker import Worker
from appliance.isolation import hits
from appliance.protocol.field_policy import Endpoint
from appliance.registry.model_folder import chat_templates
from appliance.store.database import Store

Outcome = TypeVar("Outcome")


class Unanswered(Exception):
    """Its text is ours: an error's code, or what was missing."""


class Answer(NamedTuple):
    hit: hits.Hit
    first_token_ms: float


class _Details(Struct):
    cached_tokens: int


class _Usage(Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details


class _Error(Struct):
    code: str | None


class _Frame(Struct):
    usage: _Usage | None = None
    error: _Error | None = None


class TimedReply(CapturedReply):
    def __init__(self, body: bytes, *, leaves_early: bool) -> None:
        super().__init__(body)
        self._began, self._leaves_early = time.perf_counter(), leaves_early
        self.first_token_ms: float | None = None

    async def _capture(self, message: dict[str, Any]) -> None:
        if self.first_token_ms is None and b"data: " in message.get("body", b""):
            self.first_token_ms = round(1000 * (time.perf_counter() - self._began), 3)
            if self._leaves_early:
                self.leave()
        await super()._capture(message)


def tenants(generation: int | None = None) -> list[Holder]:
    """By default with new salts, under which nothing is cached: not even a template's words."""
    generation = secrets.randbits(62) if generation is None else generation
    return [Holder(structs.replace(key, generation=generation), tenant) for tenant, key in CANARIES]


class Aim:
    """One engine, for as long as it is ready. Nothing here can start one."""

    def __init__(self, worker: Worker, engine_id: int) -> None:
        self._worker = worker
        self.engine_id = engine_id

    @property
    def target(self) -> Target:
        offer = self._worker.catalog.offer
        for pool in offer.whole.pools:
            if any(engine.id == self.engine_id for engine in pool.engines):
                return Target(offer.versions[pool.model_id], [pool], "canary")
        raise Unanswered("it is no longer in rotation")

    async def routes(self) -> list[str]:
        templates = await asyncio.to_thread(chat_templates, Path(self.target.version.folder))
        return hits.routes("default" in templates)

    def body(self, route: str, text: str, **fields: Any) -> bytes:
        usual = {"model": self.target.public_name, "max_tokens": 1, "temperature": 0}
        return msgspec.json.encode(usual | hits.prompt_on(route, text) | fields)

    async def ask(self, holder: Holder, route: str, text: str) -> Answer:
        reply = await self.send(holder, route, self.body(route, text, stream=True))
        lines = (line.removeprefix(b"data: ") for line in reply.body.splitlines())
        frames = [msgspec.json.decode(line, type=_Frame) for line in lines if line[:1] == b"{"]
        if frames and (error := frames[-1].error):
            raise Unanswered(f"a request ended with {error.code}")
        if not frames or (usage := frames[-1].usage) is None or reply.first_token_ms is None:
            raise Unanswered("an answer had no usage")
        hit = hits.Hit(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)
        return Answer(hit, reply.first_token_ms)

    async def send(
        self, holder: Holder, route: str, body: bytes, *, leaves_early: bool = False
    ) -> TimedReply:
        reply = TimedReply(body, leaves_early=leaves_early)
        errand = Errand(target=self.target, engine_id=self.engine_id)
        # A task of its own, because an exchange takes a cancellation as its cue to settle, and
        # does not pass it on.
        serving = asyncio.create_task(
            self._worker.serve_as(holder, OpenAiDialect(Endpoint(route)), reply, errand)
        )
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            reply.leave()
            await serving
            raise
        return reply


def generating_engines(worker: Worker) -> list[int]:
    offer = worker.catalog.offer
    return [
        engine.id
        for pool in offer.whole.pools
        if offer.versions[pool.model_id].manifest.task != "embedding"
        for engine in pool.engines
    ]


async def on_store(worker: Worker, work: Callable[[Store], Outcome]) -> Outcome:
    def run() -> Outcome:
        with Store(worker.home.store) as store:
            return work(store)

    return await asyncio.to_thread(run)
