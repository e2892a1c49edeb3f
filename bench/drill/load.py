"""The tenants' inference requests, and the entry that each leaves in the clients' books."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine, Iterator
from functools import lru_cache
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

from appliance.benchmark.client import Client
from appliance.simulator import models
from bench.drill import wire
from bench.drill.books import Seen
from bench.drill.shapes import Shape
from bench.drill.stage import TENANTS, Key, Stage, Tenant

PATIENCE_SECONDS = 120
_MOST_OPEN = 400
# After an outage the load catches up, at no more than this many times the usual rate.
_CATCHING_UP = 2.5
_BORROWING, _LEAVING, _STREAMING, _FOLLOWING_UP = 0.25, 0.04, 0.6, 0.2
_WORDS = ("the", "a", "river", "garden", "small", "bridge", "people", "water", "city", "old")
_TENANT_WEIGHTS = list(accumulate(1 / (rank + 2) for rank in range(TENANTS)))


class _Form(NamedTuple):
    model: str
    # These give an engine the same prompt.
    routes: tuple[str, ...]


_FORMS = {
    _Form(models.CHAT, (wire.CHAT, wire.CHAT, wire.RESPONSES, wire.MESSAGES)): 66,
    _Form(models.CHAT, (wire.COMPLETIONS,)): 12,
    _Form(models.VISION, (wire.CHAT,)): 12,
    _Form(models.EMBED, (wire.EMBEDDINGS,)): 10,
}


class _Document(NamedTuple):
    topic: int
    form: _Form
    blocks: tuple[int, ...]


class _Sender(NamedTuple):
    tenant: Tenant
    key: Key
    user: str


class Load:
    def __init__(self, stage: Stage, shapes: Iterator[Shape], seed: int) -> None:
        self.client = Client(stage.box.port)
        # Lately answered whole, with the key that asked.
        self.recent: deque[tuple[Seen, Key]] = deque(maxlen=50)
        self._stage, self._shapes, self._seed = stage, shapes, seed
        self._random = Random(seed)
        self._cached: deque[_Document] = deque(maxlen=40)
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, seconds: float, wanted: int) -> None:
        """Paced so that `wanted` requests are served, whatever the faults refuse."""
        due = time.monotonic()
        end, usual = due + seconds, wanted / seconds
        while (now := time.monotonic()) < end:
            shape = next(self._shapes)
            if len(self._tasks) < _MOST_OPEN:
                self.spawn(self._converse(shape))
            needed = 1.1 * (wanted - self._stage.books.served) / (end - now)
            rate = min(max(needed, usual), _CATCHING_UP * usual)
            due = max(due, now - 1) + shape.gap / rate
            await asyncio.sleep(due - now)

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)
        self.client.close()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    async def unserved_models(self) -> list[str]:
        """Asks each model once, as a tenant whose limits and funds are ample."""
        tenant, unserved = self._stage.tenants[0], []
        for form in _FORMS:
            document = _Document(-1 - list(_FORMS).index(form), form, ())
            sender = _Sender(tenant, tenant.keys[0], "")
            if (await self._ask(document, sender, form.routes[0], 2)).ending != "whole":
                unserved.append(form.model)
        self.client.close()
        return unserved

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._stage.books.surprises.append(f"A client could not go on: {error!r}")

    async def _converse(self, shape: Shape) -> None:
        random, owner = self._random, Random(f"{self._seed}/{shape.conversation}")
        if self._cached and random.random() < _BORROWING:
            # A prompt that has just been cached, now from anybody.
            document, sender = random.choice(self._cached), self._sender(random)
        else:
            [form] = owner.choices(list(_FORMS), list(_FORMS.values()))
            document, sender = (
                _Document(shape.conversation, form, shape.blocks),
                self._sender(owner),
            )
        route = random.choice(document.form.routes)
        streamed = route != wire.EMBEDDINGS and random.random() < _STREAMING
        leaves_after = None
        if random.random() < _LEAVING:
            leaves_after = random.uniform(0.001, 0.02 * (shape.output_tokens + 1))
        reading = await self._ask(
            document, sender, route, shape.output_tokens, streamed, leaves_after
        )
        if reading.ending == "whole":
            self._cached.append(document)
        if route == wire.RESPONSES and reading.answer_id and random.random() < _FOLLOWING_UP:
            await self._ask(document, sender, route, 4, previous_response_id=reading.answer_id)

    def _sender(self, random: Random) -> _Sender:
        [tenant] = random.choices(self._stage.tenants, cum_weights=_TENANT_WEIGHTS)
        user = f"user-{random.randrange(3)}" if tenant.terms["split_cache"] == "user" else ""
        return _Sender(tenant, random.choice(tenant.keys), user)

    async def _ask(
        self,
        document: _Document,
        sender: _Sender,
        route: str,
        max_tokens: int,
        streamed: bool = False,
        leaves_after: float | None = None,
        **fields: object,
    ) -> wire.Reading:
        books, model, random = self._stage.books, document.form.model, self._random
        image = b"%064d" % document.topic if model == models.VISION else b""
        body = wire.body_for(route, model, self._prompt(document), max_tokens, sender.user, image)
        if streamed:
            fields["stream"] = True
            if route in (wire.CHAT, wire.COMPLETIONS) and random.random() < 0.8:
                fields["stream_options"] = {"include_usage": True}
        request = wire.http("POST", route, sender.key.secret, body | fields)
        patience = leaves_after or PATIENCE_SECONDS
        answer = await self.client.ask(request, patience)
        reading = wire.read(answer, streamed=streamed)
        # The loop's timers can fire a little early.
        if reading.ending == "cut" and answer.ended_at - answer.sent_at > patience - 0.01:
            reading = reading._replace(ending="left" if leaves_after else "hung")
        seen = Seen(
            route=route,
            model=model,
            tenant=sender.tenant.name,
            group=sender.key.group,
            user=sender.user,
            topic=None if route == wire.EMBEDDINGS else document.topic,
            streamed=streamed,
            max_tokens=0 if route == wire.EMBEDDINGS else answer.lowered_max_tokens or max_tokens,
            sent_at=answer.sent_at,
            ended_at=answer.ended_at,
            request_id=answer.request_id,
            ending=reading.ending,
            code=reading.code,
            tokens=reading.tokens,
            usage=reading.usage,
        )
        books.requests.append(seen)
        if seen.ending == "whole":
            books.served += 1
            books.routes[f"POST {route}"] += 1
            self.recent.append((seen, sender.key))
        return reading

    def _prompt(self, document: _Document) -> str:
        """The topic's number falls in the first cache block, and no two prompts end alike."""
        text = "".join(map(_paragraph, document.blocks))
        return f"{document.topic} {self._stage.marker}{text} {self._random.getrandbits(40)}?"


@lru_cache(maxsize=8192)
def _paragraph(block: int) -> str:
    return " " + " ".join(Random(block).choices(_WORDS, k=15)) + "."
