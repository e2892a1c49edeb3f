"""/v1/messages and /v1/messages/count_tokens."""

from collections.abc import Sequence
from functools import partial

from appliance.gateway.catalog import Catalog
from appliance.gateway.dialects.base import Intake, Opening, Whole
from appliance.gateway.dialects.translated import TranslatedDialect, answer_with_count
from appliance.gateway.parts import Part, inference_route
from appliance.gateway.reply import Reply
from appliance.gateway.resolving import resolve
from appliance.gateway.worker import Worker
from appliance.protocol.chunks import AnyChoice
from appliance.protocol.errors import Fault
from appliance.protocol.messages.answer import PING, MessageWriter, error_body, error_event
from appliance.protocol.messages.request import FIELD_NAMES, MessagesRequest
from appliance.protocol.requests import Request
from appliance.protocol.translation.reading import renamed
from appliance.protocol.usage import Billed


class MessagesDialect(TranslatedDialect):
    path = "/v1/messages"
    keep_alive = PING

    def __init__(self, catalog: Catalog, *, only_counted: bool = False) -> None:
        self._catalog = catalog
        self._only_counted = only_counted

    async def read(self, intake: Intake) -> Request:
        asked = await intake.work(
            lambda: MessagesRequest(intake.body, intake.rules, only_counted=self._only_counted)
        )
        targets = resolve(self._catalog.offer, intake.holder, asked.model).targets
        reasons = all("reasoning" in target.version.manifest.capabilities for target in targets)
        request = await intake.work(
            lambda: self._as_chat(asked.chat_body(model_reasons=reasons), asked, FIELD_NAMES)
        )
        self._stream, self._shows_thinking = request.stream, asked.shows_thinking
        return request

    def begin(self, opening: Opening) -> None:
        self._writer = MessageWriter(
            opening.request_id,
            opening.model,
            opening.prompt_tokens,
            opening.counts,
            stream=self._stream,
            shows_thinking=self._shows_thinking,
        )

    def frames(self, choices: Sequence[AnyChoice]) -> bytes:
        return self._writer.frames(choices)

    def last_frames(self, billed: Billed) -> bytes:
        return self._writer.last_frames(billed)

    def whole(self, whole: Whole, billed: Billed) -> bytes:
        self._writer.add_whole(whole[0])
        return self._writer.whole(billed)

    async def fail(self, reply: Reply, fault: Fault, *, partial: bool = False) -> None:
        fault = renamed(fault, self._field_names)
        if reply.begun:
            await reply.stream(error_event(fault, reply.request_id, partial=partial), last=True)
        else:
            reply.headers += fault.headers()
            await reply.json(fault.status, error_body(fault, reply.request_id))


def part(worker: Worker) -> Part:
    dialect = partial(MessagesDialect, worker.catalog)
    counted = partial(dialect, only_counted=True)
    return Part(
        [
            inference_route(worker, MessagesDialect.path, dialect),
            inference_route(
                worker, "/v1/messages/count_tokens", counted, partial(answer_with_count, worker)
            ),
        ]
    )
