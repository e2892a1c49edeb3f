"""The tenants' other calls: the account routes, listings, token counts, files and batches."""

import asyncio
from collections import Counter
from collections.abc import Collection
from itertools import cycle, islice
from random import Random
from typing import Any

import msgspec

from appliance.benchmark.client import Answer
from appliance.simulator import models
from bench.drill import wire
from bench.drill.books import Seen
from bench.drill.load import PATIENCE_SECONDS, Load
from bench.drill.stage import Key, Stage, Tenant

_PLAIN_READS = (
    *("/v1/key", "/v1/keys", "/v1/usage", "/v1/models", "/v1/catalog", "/v1/openrouter/models"),
    *("/v1/files", "/v1/batches", "/health/live", "/health/ready", "/"),
    *("/openapi.json", "/v1/openapi.json"),
)
_BATCH_ROUTES = (wire.CHAT, wire.COMPLETIONS, wire.EMBEDDINGS, wire.RESPONSES)
_BATCH_LINES = 60
_BATCH_SECONDS = 180
_ENDED = ("completed", "cancelled", "expired", "failed")
_BOUNDARY = "drill-form"


class _Unanswered(Exception):
    """A fault got in the way, or the answer has been noted as a surprise."""


class Errands:
    def __init__(self, stage: Stage, load: Load, seed: int) -> None:
        self._stage, self._load, self._books = stage, load, stage.books
        self._random = Random(f"{seed}/errands")
        self._plain_reads = cycle(_PLAIN_READS)
        self.is_over = False

    async def visit_accounts(self) -> None:
        visits = cycle([self._read, self._check_credits, self._look_up, self._count, self._rekey])
        while not self.is_over:
            await asyncio.sleep(0.5)
            try:
                await next(visits)(self._random.choice(self._stage.tenants))
            except _Unanswered:
                continue

    async def run_batches(self, *, cancelling: bool) -> None:
        solvent = [tenant for tenant in self._stage.tenants if not tenant.is_poor]
        routes = cycle(_BATCH_ROUTES)
        while not self.is_over:
            async with asyncio.timeout(_BATCH_SECONDS):
                await self._run_batch(self._random.choice(solvent), next(routes), cancelling)
            await asyncio.sleep(self._random.uniform(2, 8))

    async def _read(self, tenant: Tenant) -> None:
        for path in islice(self._plain_reads, 3):
            await self._call(tenant.keys[0], f"GET {path}")
        await self._call(tenant.keys[0], "GET /page/{}", "main.js")
        await self._call(tenant.keys[0], "GET /v1/models/{}", models.CHAT)

    async def _check_credits(self, tenant: Tenant) -> None:
        told = (await self._json(tenant.keys[0], "GET /v1/credits"))["data"]
        earned = told["total_credits_nano"] - told["total_usage_nano"]
        if earned != told["balance_nano"] - told["arrears_nano"]:
            self._books.surprises.append(f"{tenant.name} was shown books that differ: {told}")

    async def _look_up(self, _: Tenant) -> None:
        """The store has no record yet of a request that was served on grace."""
        if not self._load.recent:
            return
        seen, key = self._random.choice(self._load.recent)
        its_id, excused = seen.request_id, (401, 404)
        found = await self._json(key, "GET /v1/generation?id={}", its_id, excused=excused)
        ids = {"requestIds": [its_id]}
        billed = await self._json(key, "POST /v1/huggingface/billing", body=ids, excused=excused)
        costs = {found["data"]["total_cost_nano"], *(r["costNanoUsd"] for r in billed["requests"])}
        if seen.usage and costs != {seen.usage.cost_nano}:
            self._books.surprises.append(f"{its_id} cost {seen.usage.cost_nano}, and later {costs}")
        self._load.recent.clear()
        await self._call(key, "POST /v1/feedback", body={"id": its_id, "score": 1}, excused=excused)

    async def _count(self, tenant: Tenant) -> None:
        for route, counter in ((wire.MESSAGES, "count_tokens"), (wire.RESPONSES, "input_tokens")):
            body = wire.body_for(route, models.CHAT, self._stage.marker, 16)
            await self._call(tenant.keys[0], f"POST {route}/{counter}", body=body)

    async def _rekey(self, tenant: Tenant) -> None:
        if self._random.random() < 0.3:
            made = await self._json(tenant.keys[0], "POST /v1/keys", body={"name": "passing"})
            await self._call(tenant.keys[0], "DELETE /v1/keys/{}", made["data"]["id"])

    async def _run_batch(self, tenant: Tenant, route: str, cancelling: bool) -> None:
        key, marker = tenant.keys[0], self._stage.marker
        model = models.EMBED if route == wire.EMBEDDINGS else models.CHAT
        max_tokens = 0 if route == wire.EMBEDDINGS else 100 if cancelling else 16
        names = [f"{marker}-{number}" for number in range(_BATCH_LINES)]
        lines = [
            {"custom_id": name, "body": wire.body_for(route, model, f"Line {name}", max_tokens)}
            for name in names
        ]
        file_id = (await self._insist(key, "POST /v1/files", body=_form(marker, lines)))["id"]
        await self._insist(key, "GET /v1/files/{}", file_id)
        batch = await self._create_batch(key, route, file_id)
        while batch["status"] not in _ENDED:
            await asyncio.sleep(1)
            if cancelling:
                await self._insist(key, "POST /v1/batches/{}/cancel", batch["id"], final=(409,))
            batch = await self._insist(key, "GET /v1/batches/{}", batch["id"])
        files = [batch[name] for name in ("output_file_id", "error_file_id") if name in batch]
        results = [
            line
            for each in files
            for line in await self._insist(key, "GET /v1/files/{}/content", each)
        ]
        line = Seen(route=route, model=model, tenant=tenant.name, max_tokens=max_tokens)
        self._enter_batch(batch, names, results, line)
        for each in (file_id, *files):
            await self._insist(key, "DELETE /v1/files/{}", each, final=(404,))

    async def _create_batch(self, key: Key, route: str, file_id: str) -> Any:
        order = {"input_file_id": file_id, "endpoint": route, "completion_window": "24h"}
        while True:
            try:
                body = order | {"metadata": {"about": self._stage.marker}}
                return await self._json(key, "POST /v1/batches", body=body)
            except _Unanswered:
                # It may have been made all the same.
                await asyncio.sleep(3)
                for batch in (await self._insist(key, "GET /v1/batches?limit=100"))["data"]:
                    if batch["input_file_id"] == file_id:
                        return batch

    def _enter_batch(self, batch: Any, names: list[str], results: list[Any], line: Seen) -> None:
        cost_nano, about = 0, f"Batch {batch['id']} ({batch['status']})"
        for result in results:
            if not result["error"]:
                reading = wire.read_whole(result["response"]["body"])
                cost_nano += reading.usage.cost_nano if reading.usage else 0
                entry = {"request_id": result["response"]["request_id"], "batch_id": batch["id"]}
                entry |= {"ending": "whole", "tokens": reading.tokens, "usage": reading.usage}
                self._books.requests.append(msgspec.structs.replace(line, **entry))
        if batch["status"] == "failed":
            self._books.surprises.append(f"{about} has the errors {batch.get('errors')}")
        elif results and Counter(result["custom_id"] for result in results) != Counter(names):
            self._books.surprises.append(f"{about} did not answer each line once")
        elif not results and batch["status"] == "completed":
            self._books.surprises.append(f"{about} has no results")
        if cost_nano != batch["usage"]["cost_nano"]:
            self._books.surprises.append(f"{about} says {batch['usage']}, its lines {cost_nano}")

    async def _insist(
        self, key: Key, route: str, *ids: str, body: object = None, final: Collection[int] = ()
    ) -> Any:
        """Until it succeeds, or gets one of the `final` statuses."""
        while True:
            answer = await self._send(key, route, ids, body, final)
            if answer.complete and (answer.status == 200 or answer.status in final):
                lines = route.endswith("/content")
                decoder = msgspec.json.Decoder()
                return decoder.decode_lines(answer.body) if lines else decoder.decode(answer.body)
            await asyncio.sleep(1)

    async def _json(
        self, key: Key, route: str, *ids: str, body: object = None, excused: Collection[int] = ()
    ) -> Any:
        return msgspec.json.decode(await self._call(key, route, *ids, body=body, excused=excused))

    async def _call(
        self, key: Key, route: str, *ids: str, body: object = None, excused: Collection[int] = ()
    ) -> bytearray:
        answer = await self._send(key, route, ids, body, excused)
        if not (answer.complete and answer.status in (200, 201)):
            raise _Unanswered
        return answer.body

    async def _send(
        self, key: Key, route: str, ids: Collection[str], body: object, excused: Collection[int]
    ) -> Answer:
        method, path = route.format(*ids).split()
        form = f"multipart/form-data; boundary={_BOUNDARY}"
        kind = form if isinstance(body, bytes) else "application/json"
        request = wire.http(method, path, key.secret, body, kind)
        answer = await self._load.client.ask(request, PATIENCE_SECONDS)
        if answer.complete and answer.status in (200, 201):
            answer.status = 200
            self._books.routes[route.partition("?")[0]] += 1
        elif answer.complete and answer.status not in (429, 503, *excused):
            self._books.surprises.append(f"{route} answered {answer.status} {answer.body[:200]!r}")
        elif answer.ended_at - answer.sent_at > PATIENCE_SECONDS - 1:
            self._books.surprises.append(f"{route} hung")
        return answer


def _form(file_name: str, lines: list[Any]) -> bytes:
    part = f"--{_BOUNDARY}\r\ncontent-disposition: form-data; name="
    head = f'{part}"purpose"\r\n\r\nbatch\r\n{part}"file"; filename="{file_name}.jsonl"\r\n\r\n'
    content = msgspec.json.Encoder().encode_lines(lines)
    return head.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()
