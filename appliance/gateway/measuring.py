"""Counts a request's prompts, and makes the keyed digests by which the desk knows them again."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from appliance.admission.prefixes import prefix_hashes
from appliance.protocol.errors import api_error
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.requests import Request
from appliance.registry.counting import PromptCounter, TemplateRefused


class Measures(NamedTuple):
    # Of each prompt, without its images.
    lengths: list[int]
    prefix: bytes


def measure(counter: PromptCounter, request: Request, secret: str) -> Measures:
    key = blake2b(secret.encode(), person=b"routing").digest()
    prompts = _token_ids(counter, request, key)
    return Measures([len(ids) for ids in prompts], prefix_hashes(prompts[0], key))


def fingerprint(body: bytes, secret: str) -> bytes:
    key = blake2b(secret.encode(), person=b"fingerprint").digest()
    return blake2b(body, key=key, digest_size=16).digest()


def _token_ids(counter: PromptCounter, request: Request, group: bytes) -> list[Sequence[int]]:
    passed, field = request.passed, request.prompt_field
    if request.endpoint is not Endpoint.CHAT:
        for prompt in request.prompts:
            if not isinstance(prompt, str) and max(prompt) >= counter.vocabulary_size:
                message = f"'{field}' has a token id that is not in this model's vocabulary."
                raise api_error("invalid_value", message, field)
        return [counter.text(p) if isinstance(p, str) else p for p in request.prompts]
    try:
        ids = counter.chat(
            request.messages_without_images(),
            passed.get("tools"),
            passed.get("chat_template_kwargs"),
            tool_choice=passed.get("tool_choice"),
            reasoning_effort=passed.get("reasoning_effort"),
            group=group,
        )
    except TemplateRefused as error:
        if request.move_system_messages_first():
            return _token_ids(counter, request, group)
        raise api_error("invalid_value", str(error), "messages") from None
    return [ids]
