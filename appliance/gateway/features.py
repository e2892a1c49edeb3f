"""Whether a model, and the caller's terms, allow what a request asks for."""

from appliance.gateway.catalog import TenantEntry
from appliance.protocol.errors import api_error, quoted
from appliance.protocol.field_policy import (
    MAX_ECHOED_LOGPROBS,
    MAX_EMBEDDED_TOKENS,
    MAX_FOLDED_LOGPROBS,
    Endpoint,
)
from appliance.protocol.requests import Request
from appliance.registry.manifest import Manifest

_TEXT = {"type": "text"}


def check_features(request: Request, manifest: Manifest, tenant: TenantEntry) -> None:
    _check_task(request, manifest, tenant)
    passed = request.passed
    for field, capability, used in (
        ("tools", "tools", "tools" in passed),
        ("response_format", "schemas", passed.get("response_format", _TEXT)["type"] != "text"),
        ("reasoning_effort", "reasoning", passed.get("reasoning_effort", "none") != "none"),
    ):
        if used and capability not in manifest.capabilities:
            message = f"This model does not support {capability}. Remove '{field}'."
            raise api_error("unsupported_feature", message, field)
    if request.images:
        _check_images(request, manifest)
    for name in passed.get("chat_template_kwargs", ()):
        if name not in manifest.chat_template_kwargs:
            allowed = ", ".join(manifest.chat_template_kwargs) or "none"
            message = f"This model has no template option {quoted(name)}. It has: {allowed}."
            raise api_error("unsupported_feature", message, "chat_template_kwargs")


def check_answer_size(request: Request, prompt_tokens: int, max_tokens: int) -> None:
    if request.endpoint is Endpoint.EMBED and prompt_tokens > MAX_EMBEDDED_TOKENS:
        message = f"'input' has over {MAX_EMBEDDED_TOKENS} tokens in all. Send it in parts."
        raise api_error("invalid_value", message, "input")
    if not (a_token := request.logprobs_a_token):
        return
    if request.passed.get("echo") and prompt_tokens * request.n > MAX_ECHOED_LOGPROBS:
        message = (
            f"'echo' with 'logprobs' takes at most {MAX_ECHOED_LOGPROBS} prompt tokens in all."
        )
        raise api_error("invalid_value", message, "echo")
    each_token = request.prompt_count * request.n * a_token
    if not request.stream and each_token * max_tokens > MAX_FOLDED_LOGPROBS:
        message = (
            "This answer could hold too many logprobs to be sent in one piece. "
            f"Stream it, or set 'max_tokens' to {MAX_FOLDED_LOGPROBS // each_token} or less."
        )
        raise api_error("invalid_value", message, "max_tokens")


def _check_task(request: Request, manifest: Manifest, tenant: TenantEntry) -> None:
    if request.endpoint is not Endpoint.EMBED:
        if manifest.task == "embedding":
            message = "This model makes embeddings, not text. Use /v1/embeddings."
            raise api_error("unsupported_feature", message, "model")
    elif manifest.task != "embedding":
        message = "This model does not support embeddings. Choose an embedding model."
        raise api_error("unsupported_feature", message, "model")
    elif not (isinstance(request.prompts[0], str) or tenant.embed_token_ids):
        message = (
            "'input' holds token ids, which are probably another tokenizer's. Send text: in "
            "LangChain, set check_embedding_ctx_length=False. For ids of this model's own "
            "tokenizer, ask the provider to allow them."
        )
        raise api_error("unsupported_feature", message, "input")


def _check_images(request: Request, manifest: Manifest) -> None:
    if not (images := manifest.profile.images):
        message = "This model does not support images: it takes text only. Remove them."
        raise api_error("unsupported_feature", message, "messages")
    if request.images > images.max_a_request:
        message = f"This model takes at most {images.max_a_request} images in a request."
        raise api_error("invalid_value", message, "messages")
