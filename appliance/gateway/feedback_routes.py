"""A tenant's score for one of its answers, which a rollout compares between its arms."""

from typing import Annotated

import msgspec
from litestar import Response, post
from msgspec import Meta, Struct

from appliance.gateway.account_routes import only_key_of, pool_of
from appliance.gateway.key_routes import small_body
from appliance.gateway.responses import AnyRequest, holder_of, respond
from appliance.protocol import json_text
from appliance.protocol.errors import api_error
from appliance.registry.rollouts import scores


class Feedback(Struct, frozen=True, forbid_unknown_fields=True):
    id: Annotated[str, Meta(max_length=100)]
    score: Annotated[float, Meta(ge=0, le=1)]


@post("/v1/feedback", status_code=200)
async def take_feedback(request: AnyRequest) -> Response[bytes]:
    holder, pool = holder_of(request), pool_of(request)
    given = _parse(await small_body(request))
    about = holder.tenant.id, only_key_of(holder), given.id, given.score
    scored = await pool.read(holder.tenant.id, lambda store: scores.look_up(store, *about))
    # So a tenant takes the desk's write lock at most once for an answer that it paid for.
    if scored.counts and not scored.is_stored:
        await pool.write(holder.tenant.id, lambda store: scores.keep(store, *about))
    data = {"id": given.id, "score": given.score, "counted": scored.counts}
    return respond(request, {"data": data})


def _parse(body: bytes) -> Feedback:
    try:
        return msgspec.json.decode(body, type=Feedback)
    except msgspec.ValidationError:
        message = "Send just 'id', an answer's id, and 'score', a number from 0 to 1."
        raise api_error("invalid_value", message) from None
    except json_text.NOT_JSON as error:
        raise json_text.not_json(body, error) from None


ROUTES = [take_feedback]
