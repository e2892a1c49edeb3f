"""Parses a tenant's body by the field policy, and rebuilds it for an engine."""

import hmac
from typing import Any

import msgspec

from appliance.protocol import field_policy, shapes
from appliance.protocol.errors import api_error
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldReader, FieldRules, Fields

Prompt = str | list[int]

READERS = {
    endpoint: FieldReader(types, field_policy.REQUIRED[endpoint])
    for endpoint, types in field_policy.TYPED.items()
}
_STRICT = FieldRules()
_RUNNING_USAGE = msgspec.Raw(b'{"include_usage":true,"continuous_usage_stats":true}')
# OpenAI's own default on /v1/completions.
_DEFAULT_TEXT_TOKENS = 16
# vLLM refuses 0, which means the likeliest token alone.
_LEAST_TOP_P = 1e-6
_OPENING_LENGTH = 1024


class Request(msgspec.Struct, kw_only=True):
    endpoint: Endpoint
    model: str
    stream: bool
    include_usage: bool
    n: int
    max_tokens: int | None
    # Empty for a chat.
    prompts: list[Prompt]
    # What goes on to the engine, as plain JSON values.
    passed: dict[str, Any]
    # The client's own name for its conversation, if it gave one.
    prompt_cache_key: str | None
    prompt_count: int = 1
    images: int = 0
    # Of the body, in bytes.
    size: int = 0
    # Whom the client sends it for, in a form that no other names give.
    end_user: bytes | None = None
    # None: as its tenant is set.
    padded: bool | None = None
    # What was left out, and is named in `X-Ignored-Fields`.
    dropped: list[str] = []

    @property
    def prompt_field(self) -> str:
        return field_policy.REQUIRED[self.endpoint][1]

    @property
    def logprobs_a_token(self) -> int:
        asked = self.passed.get("logprobs", False)
        if isinstance(asked, bool):
            return asked * (1 + int(self.passed.get("top_logprobs", 0)))
        return 1 + int(asked)

    def opening(self) -> bytes:
        """What every turn of one conversation begins with: up to the user's first message."""
        if self.prompts:
            return msgspec.json.encode(self.prompts[0][:_OPENING_LENGTH])
        messages = self.passed["messages"]
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
        return msgspec.json.encode(messages[: first + 1])

    def messages_without_images(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = self.passed["messages"]
        return [_without_images(message) for message in messages] if self.images else messages

    def move_system_messages_first(self) -> bool:
        """For a template that takes one, at the start. False when that changes nothing."""
        messages = self.passed["messages"]
        if all(message["role"] != "system" for message in messages[1:]):
            return False
        parts = [part for m in messages if m["role"] == "system" for part in _parts(m["content"])]
        others = [message for message in messages if message["role"] != "system"]
        self.passed = {**self.passed, "messages": [{"role": "system", "content": parts}, *others]}
        return True

    def for_engine(
        self, *, model: str, max_tokens: int, salt: str, priority: int, interval: int = 1
    ) -> bytes:
        """Text is always a stream with running usage, whatever the client asked for."""
        body = {**self.passed, "model": model, "cache_salt": salt, "priority": priority}
        if self.images:
            body["messages"] = [_with_salted_images(message, salt) for message in body["messages"]]
        if self.endpoint is not Endpoint.EMBED:
            body.update(n=self.n, max_tokens=max_tokens, stream=True, stream_options=_RUNNING_USAGE)
        if interval > 1:
            body["stream_interval"] = interval
        return msgspec.json.encode(body)

    def forget_prompt(self) -> None:
        """A stream can last an hour, and its prompt can be megabytes."""
        self.prompts, self.passed = [], {}


def parse_request(endpoint: Endpoint, body: bytes, rules: FieldRules = _STRICT) -> Request:
    fields = READERS[endpoint].read(body, rules)
    _respell(fields.typed, fields.dropped)
    request = _request_from(endpoint, fields.typed)
    request.size, request.dropped = len(body), fields.dropped
    if fields.ignored or request.prompt_cache_key:
        request.end_user = end_user_of(fields, request.prompt_cache_key)
    return request


def end_user_of(fields: Fields, prompt_cache_key: str | None) -> bytes | None:
    """The cache key counts only where no user is named: an end user may be free to choose it."""
    names = [fields.ignored_text("user") or None, fields.ignored_text("safety_identifier") or None]
    names.append(None if any(names) else prompt_cache_key or None)
    return msgspec.json.encode(names) if any(names) else None


def _respell(fields: dict[str, Any], dropped: list[str]) -> None:
    """Into what vLLM takes. What it has no word for is named in `dropped`."""
    if fields.get("top_p") == 0:
        fields["top_p"] = _LEAST_TOP_P
    if "stop" in fields and not all(stops := _listed(fields["stop"])):
        fields["stop"] = [stop for stop in stops if stop]
    fields.pop("modalities", None)
    if fields.pop("verbosity", "medium") != "medium":
        dropped.append("verbosity")
    if reasoning := fields.pop("reasoning", None):
        if effort := "none" if reasoning.enabled is False else reasoning.effort:
            fields.setdefault("reasoning_effort", effort)
        dropped += [f"reasoning.{n}" for n in ("max_tokens", "exclude") if getattr(reasoning, n)]
    if isinstance(choice := fields.get("tool_choice"), shapes.AllowedTools):
        names = {tool.function.name for tool in choice.allowed_tools.tools}
        fields["tools"] = [tool for tool in fields.get("tools", ()) if tool.function.name in names]
        fields["tool_choice"] = choice.allowed_tools.mode
    for message in fields.get("messages", ()):
        if message.prefix:
            dropped.append("messages[].prefix")
        message.prefix = None


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _listed(stop: str | list[str]) -> list[str]:
    return [stop] if isinstance(stop, str) else stop


def _with_salted_images(message: dict[str, Any], salt: str) -> dict[str, Any]:
    """vLLM caches an image's features under its hash, for everyone, unless it is given a name."""
    if not isinstance(parts := message.get("content"), list):
        return message

    def named(part: dict[str, Any]) -> dict[str, Any]:
        name = hmac.digest(salt.encode(), b"image|" + part["image_url"]["url"].encode(), "sha256")
        return {**part, "uuid": name.hex()}

    return {**message, "content": [named(p) if p["type"] == "image_url" else p for p in parts]}


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": [part for part in parts if part["type"] != "image_url"]}


def _request_from(endpoint: Endpoint, fields: dict[str, Any]) -> Request:
    n = fields.pop("n", 1)
    if fields.pop("best_of", n) > n:
        message = "'best_of' above 'n' is not supported. Raise 'n' and choose among the answers."
        raise api_error("unsupported_feature", message, "best_of")
    if n > 1 and fields.get("temperature") == 0:
        message = "'n' must be 1 at temperature 0, where every answer would be the same."
        raise api_error("invalid_value", message, "n")
    caps = [fields.pop(name) for name in ("max_tokens", "max_completion_tokens") if name in fields]
    prompts: list[Prompt] = []
    images = 0
    if endpoint is Endpoint.CHAT:
        images = _count_images(fields["messages"])
        _check_chat(fields)
    elif endpoint is Endpoint.TEXT:
        prompts = _prompts("prompt", fields["prompt"], field_policy.MAX_SEQUENCES // n)
        caps = caps or [_DEFAULT_TEXT_TOKENS]
    else:
        prompts = _prompts("input", fields["input"], field_policy.MAX_EMBEDDED_INPUTS)
    options: shapes.StreamOptions | None = fields.pop("stream_options", None)
    return Request(
        endpoint=endpoint,
        model=fields.pop("model"),
        stream=fields.pop("stream", False),
        include_usage=bool(options and options.include_usage),
        padded=options.include_obfuscation if options else None,
        n=n,
        max_tokens=min(caps, default=None),
        prompts=prompts,
        prompt_count=len(prompts) or 1,
        images=images,
        prompt_cache_key=fields.pop("prompt_cache_key", None),
        passed=msgspec.to_builtins(fields),
    )


def _count_images(messages: list[shapes.Message]) -> int:
    images = 0
    for place, message in enumerate(messages):
        for part in message.content if isinstance(message.content, list) else ():
            if isinstance(part, shapes.AudioPart | shapes.FilePart):
                problem = "Audio and file parts are not supported. Send text or images only."
            elif not isinstance(part, shapes.ImagePart):
                continue
            elif isinstance(part.image_url, shapes.ImageUrl) and part.image_url.is_inline:
                images += 1
                continue
            else:
                problem = "An image must be a base64 data: URL of a PNG, JPEG, WebP or GIF."
            raise api_error("unsupported_feature", problem, f"messages[{place}].content")
    return images


def _check_chat(fields: dict[str, Any]) -> None:
    if fields.get("top_logprobs") and not fields.get("logprobs"):
        raise api_error("invalid_value", "'top_logprobs' needs 'logprobs': true.", "top_logprobs")
    if kwargs := fields.get("chat_template_kwargs"):
        fields["chat_template_kwargs"] = {k: v for k, v in kwargs.items() if v is not None}
    _check_tool_choice(fields)


def _check_tool_choice(fields: dict[str, Any]) -> None:
    offered = {tool.function.name for tool in fields.get("tools", ())}
    choice = fields.get("tool_choice")
    if isinstance(choice, shapes.NamedTool) and choice.function.name not in offered:
        message = "'tool_choice' names a function that is not in 'tools'."
        raise api_error("invalid_value", message, "tool_choice")
    if not offered:
        if choice == "required":
            raise api_error("invalid_value", "'tool_choice' needs 'tools'.", "tool_choice")
        # They change nothing without tools, and vLLM refuses them.
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            fields.pop(name, None)


def _prompts(field: str, prompt: str | list[Any], most: int) -> list[Prompt]:
    kinds = {str} if isinstance(prompt, str) else {type(item) for item in prompt}
    if len(kinds) > 1:
        message = f"'{field}' must be a string, token ids, or a list of just one of the two."
        raise api_error("invalid_value", message, field)
    prompts: list[Prompt] = [prompt] if isinstance(prompt, str) or kinds == {int} else prompt
    if not all(prompts):
        raise api_error("invalid_value", f"An item of '{field}' must not be empty.", field)
    if len(prompts) > most:
        message = f"'{field}' can hold at most {most} items here. Send fewer."
        raise api_error("invalid_value", message, field)
    return prompts
