"""Request bodies, and the checks that vLLM makes on them. Unknown fields are ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from appliance.simulator.engine.refusals import LateRefusal, Refusal, bad_value, malformed

MOST_LOGPROBS = 20
_SALT = re.compile(r"[^@/\\\0]{1,128}")

Penalty = Annotated[float, Meta(ge=-2, le=2)]


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class NamedSchema(Struct):
    name: str
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    function: Function


class Sampling(Struct, kw_only=True):
    model: str | None = None
    max_tokens: int | None = None
    n: Annotated[int, Meta(ge=1, le=16_384)] | None = 1
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    cache_salt: str | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many top logprobs each token comes with. None: no logprobs at all."""
        return None


class ChatRequest(Sampling, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = False
    top_logprobs: Annotated[int, Meta(ge=0)] | None = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def asked_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def thinks(self) -> bool:
        by_effort = self.reasoning_effort not in (None, "none")
        return bool((self.chat_template_kwargs or {}).get("enable_thinking", by_effort))

    @property
    def functions(self) -> list[Function]:
        return [_function(tool, "body.tools") for tool in self.tools or ()]

    @property
    def named_function(self) -> str | None:
        if not isinstance(self.tool_choice, dict):
            return None
        return _function(self.tool_choice, "body.tool_choice").name


class CompletionRequest(Sampling, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: int | None = 16
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    echo: bool | None = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


Body = TypeVar("Body", bound=Sampling)


def parse(body: bytes, shape: type[Body]) -> Body:
    try:
        document = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise malformed("body", "JSON decode error", {}) from None
    try:
        return msgspec.convert(document, shape, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|required field `)(\w+)", str(error))
        if named is None:
            raise malformed("body", str(error), document) from None
        raise malformed(f"body.{named[1]}", str(error), document.get(named[1], document)) from None


def _function(tool: dict[str, Any], place: str) -> Function:
    try:
        return msgspec.convert(tool, Tool).function
    except msgspec.ValidationError as error:
        raise malformed(place, str(error), [tool]) from None


def check_sampling(request: Sampling, model: str, context_length: int) -> None:
    if request.model not in (None, "", model):
        message = f"The model `{request.model}` does not exist. Valid aliases: {model}."
        raise Refusal(message, "model", 404)
    if request.cache_salt is not None and not _SALT.fullmatch(request.cache_salt):
        problem = "cache_salt must be 1 to 128 characters, none of them @, /, \\ or NUL."
        raise Refusal(problem, "cache_salt")
    if request.stream_options and not request.stream:
        raise Refusal("Stream options need `stream` to be true.", "stream_options")
    if "" in request.stops:
        raise Refusal("A stop string cannot be empty.", "stop")
    if request.temperature == 0 and (request.n or 1) > 1:
        raise Refusal(f"n must be 1 when using greedy sampling, got {request.n}.")
    asked = request.asked_tokens
    if asked is not None and asked < 1:
        raise bad_value("max_tokens", asked, f"max_tokens must be at least 1, got {asked}.")
    if asked is not None and asked > context_length:
        problem = f"max_tokens={asked} cannot be greater than max_model_len={context_length}."
        raise bad_value("max_tokens", asked, f"{problem} Please request fewer output tokens.")


def check_tools(request: ChatRequest) -> None:
    names = [function.name for function in request.functions]
    if request.tool_choice not in (None, "none") and not names:
        raise Refusal("`tool_choice` needs `tools`.", "tool_choice")
    if request.named_function not in (None, *names):
        raise Refusal("`tool_choice` names none of the `tools`.", "tool_choice")


def check_length(prompt: list[int], context_length: int, output: int) -> None:
    if not prompt:
        raise Refusal("The prompt cannot be empty.", "prompt")
    if len(prompt) + output > context_length:
        at_least = min(len(prompt), context_length + 1)
        problem = (
            f"This model's maximum context length is {context_length} tokens. However, your "
            f"prompt contains at least {at_least} input tokens."
        )
        raise bad_value("input_tokens", at_least, problem)


def check_against_vocabulary(request: Sampling, prompts: list[list[int]], size: int) -> None:
    if strangers := [token for token in request.logit_bias or () if not 0 <= token < size]:
        problem = (
            f"token_id(s) {strangers} in logit_bias contain out-of-vocab token ids. "
            f"Vocabulary size: {size}"
        )
        raise bad_value("logit_bias", strangers, problem, LateRefusal)
    if (request.alternatives or 0) > MOST_LOGPROBS:
        problem = f"At most {MOST_LOGPROBS} logprobs can be asked for."
        raise bad_value("logprobs", request.alternatives, problem, LateRefusal)
    for prompt in prompts:
        if stranger := next((t for t in (min(prompt), max(prompt)) if not 0 <= t < size), None):
            raise LateRefusal(f"Token id {stranger} is out of vocabulary")


def check_messages(request: ChatRequest) -> None:
    if not request.messages:
        raise Refusal("`messages` cannot be empty.", "messages")
    for message in request.messages:
        content = message.get("content")
        parts = content if isinstance(content, list) else []
        is_text = isinstance(content, str | list | None) and all(
            isinstance(part, str)
            or (isinstance(part, dict) and isinstance(part.get("text", part.get("refusal")), str))
            for part in parts
        )
        if not is_text or not isinstance(message.get("role"), str):
            raise malformed("body.messages", "A message needs a role and text content", [message])
