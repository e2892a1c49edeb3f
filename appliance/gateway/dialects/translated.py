"""What the dialects share that are translated into a chat."""

import logging
from collections.abc import Mapping
from typing import Protocol

import msgspec

from appliance.gateway.dialects.base import Dialect
from appliance.gateway.reply import Reply
from appliance.gateway.worker import Worker
from appliance.protocol.errors import INTERNAL_ERROR, ApiError
from appliance.protocol.field_policy import MAX_FIELDS, Endpoint
from appliance.protocol.requests import Request, parse_request
from appliance.protocol.translation.reading import Json

log = logging.getLogger(__name__)


class Asked(Protocol):
    end_user: bytes | None
    dropped: list[str]


class TranslatedDialect(Dialect):
    id_header = b"request-id"
    # Its own words for the fields of a chat. Empty until then, while a fault has them already.
    _field_names: Mapping[str, str] = {}

    def _as_chat(self, body: Json, asked: Asked, field_names: Mapping[str, str]) -> Request:
        """Through the same checks as any chat, so that an engine gets nothing that they refuse."""
        self._field_names = field_names
        request = parse_request(Endpoint.CHAT, msgspec.json.encode(body))
        request.end_user = asked.end_user
        request.dropped = [*dict.fromkeys(asked.dropped)][:MAX_FIELDS]
        return request


async def answer_with_count(worker: Worker, dialect: Dialect, reply: Reply, **more: str) -> None:
    try:
        tokens = await worker.count_tokens(dialect, reply)
    except ApiError as error:
        await reply.let_proxy_finish(worker.settings.gateway.max_body_bytes)
        await dialect.fail(reply, error.fault)
    except Exception:
        log.exception("Request %s failed.", reply.request_id)
        await dialect.fail(reply, INTERNAL_ERROR)
    else:
        await reply.json(200, msgspec.json.encode({**more, "input_tokens": tokens}))
