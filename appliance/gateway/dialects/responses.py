"""/v1/responses and /v1/responses/input_tokens."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

import msgspec

from appliance.gateway.dialects.base import LARGEST_INLINE, Intake, Opening, Whole
from appliance.gateway.dialects.remembering import Memories, scope_of
from appliance.gateway.dialects.translated import TranslatedDialect, answer_with_count
from appliance.gateway.parts import Part, inference_route
from appliance.gateway.reply import Reply
from appliance.gateway.worker import Worker
from appliance.protocol.chunks import AnyChoice
from appliance.protocol.errors import Fault, api_error
from appliance.protocol.requests import Request
from appliance.protocol.responses.answer import Heading, ResponseWriter
from appliance.protocol.responses.ids import stem_of
from appliance.protocol.responses.memory import Chained, chained
from appliance.protocol.responses.recalling import Recalled, encoded, history, missing, wanted_by
from appliance.protocol.responses.request import FIELD_NAMES, ResponsesRequest
from appliance.protocol.translation.reading import renamed
from appliance.protocol.usage import Billed


class ResponsesDialect(TranslatedDialect):
    path = "/v1/responses"

    def __init__(self, memories: Memories, most_bytes: int) -> None:
        self._memories = memories
        self._most_bytes = most_bytes
        self._heading: Heading | None = None
        self._writer: ResponseWriter | None = None
        # Held here only from `read` to `begin`.
        self._to_remember: Chained | None = None

    async def read(self, intake: Intake) -> Request:
        asked = await intake.work(lambda: ResponsesRequest(intake.body, intake.rules))
        tenant = intake.holder.tenant
        self._tenant, self._scope = tenant.id, scope_of(intake.holder, asked.end_user)
        self._has_codex_fields = asked.has_codex_fields
        recalled, size = await self._recall(asked)
        if (size := size + len(intake.body)) > self._most_bytes:
            message = f"With what it names, this request is over {self._most_bytes} bytes."
            raise api_error("body_too_large", message, "input")
        translate = partial(self._translate, asked, recalled, tenant.padded)
        return await asyncio.to_thread(translate) if size > LARGEST_INLINE else translate()

    def begin(self, opening: Opening) -> None:
        heading = self._headed(opening.request_id)
        heading.model, heading.created = opening.model, opening.created
        asked, self._to_remember = self._to_remember, None
        if self._scope is not None and asked is not None:
            heading.stored = self._memories.own.begin(
                time.monotonic(), self._tenant, self._scope, heading.stem, asked
            )
        self._writer = ResponseWriter(heading)

    def frames(self, choices: Sequence[AnyChoice]) -> bytes:
        assert self._writer is not None
        return self._writer.frames(choices)

    def last_frames(self, billed: Billed) -> bytes:
        return self._remembered().last_frames(billed, int(time.time()))

    def whole(self, whole: Whole, billed: Billed) -> bytes:
        assert self._writer is not None
        self._writer.add_whole(whole[0])
        return self._remembered().whole(billed, int(time.time()))

    async def fail(self, reply: Reply, fault: Fault, *, partial: bool = False) -> None:
        fault = renamed(fault, self._field_names)
        if self._writer is not None:
            self._memories.own.forget(self._tenant, self._writer.heading.stem)
        if not (reply.begun or self._is_overflow_of_codex(reply, fault)):
            await reply.fail(fault)
            return
        writer = self._writer or ResponseWriter(self._headed(reply.request_id))
        events = writer.failure(fault, partial=partial, with_error_event=reply.begun)
        await reply.stream(events, last=True)

    async def _recall(self, asked: ResponsesRequest) -> tuple[Recalled, int]:
        """By id, with the bytes that they add to the request."""
        if not (wanted := wanted_by(asked)):
            return {}, 0
        if self._scope is None:
            raise missing(wanted[0], memory_is_off=True)
        addresses = [one.address for one in wanted if one.address]
        found = await self._memories.recall(self._tenant, self._scope, addresses)
        recalled, size = {}, 0
        for one in wanted:
            if one.address is None or (steps := found.get(one.address)) is None:
                raise missing(one)
            recalled[one.id] = steps
            size += sum(map(len, steps))
        return recalled, size

    def _translate(self, asked: ResponsesRequest, recalled: Recalled, padded: bool) -> Request:
        steps = history(asked, recalled)
        request = self._as_chat(asked.chat_body(steps), asked, FIELD_NAMES)
        if asked.store and self._scope is not None:
            self._to_remember = chained(self._scope, encoded(steps))
        encode = msgspec.json.encode
        self._heading = Heading(
            model=request.model,
            created=int(time.time()),
            settings={name: msgspec.Raw(encode(value)) for name, value in asked.settings().items()},
            tools=asked.tools.offered,
            stream=request.stream,
            brief_opening=padded if request.padded is None else request.padded,
        )
        return request

    def _headed(self, request_id: str) -> Heading:
        heading = self._heading
        assert heading is not None
        heading.request_id, heading.stem = request_id, stem_of(request_id, self._memories.worker)
        return heading

    def _remembered(self) -> ResponseWriter:
        """Before the client sees the end, so that its next turn finds this one."""
        writer = self._writer
        assert writer is not None
        if (heading := writer.heading).stored:
            heading.stored = self._memories.own.finish(
                time.monotonic(), self._tenant, heading.stem, encoded(writer.steps())
            )
        return writer

    def _is_overflow_of_codex(self, reply: Reply, fault: Fault) -> bool:
        """It compacts its history after a failed response, and gives up after a 400."""
        if fault.code != "context_length_exceeded" or not (self._heading and self._heading.stream):
            return False
        names = (reply.sent_headers.get(name, b"") for name in (b"originator", b"user-agent"))
        return self._has_codex_fields or any(name.lower().startswith(b"codex") for name in names)


def part(worker: Worker) -> Part:
    def may_keep(tenant_id: int) -> bool:
        tenant = worker.catalog.tenants.get(tenant_id)
        return tenant is not None and tenant.remember_responses and tenant.state != "closed"

    memories = Memories(worker.home.sockets, worker.settings.responses)
    dialect = partial(ResponsesDialect, memories, worker.settings.gateway.max_body_bytes)
    count = partial(answer_with_count, worker, object="response.input_tokens")
    return Part(
        [
            inference_route(worker, ResponsesDialect.path, dialect),
            inference_route(worker, "/v1/responses/input_tokens", dialect, count),
        ],
        [memories.serving(may_keep)],
    )
