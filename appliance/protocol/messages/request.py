"""A body of /v1/messages, and the chat body that it stands for."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from appliance.protocol import field_policy, shapes
from appliance.protocol.errors import api_error
from appliance.protocol.fields import FieldReader, FieldRules, Fields
from appliance.protocol.messages.content import Content, Message, read_steps
from appliance.protocol.nesting import OWN_DATA
from appliance.protocol.requests import end_user_of
from appliance.protocol.translation.history import chat_messages
from appliance.protocol.translation.reading import (
    CHAT_TYPES,
    SAMPLING,
    Json,
    forced_hosted_tool,
    read_as,
    type_of,
)

# What this dialect calls the fields of a chat.
FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
}

# They would change the answer, or where it is made, so the client is told.
_NAMED_WHEN_IGNORED = (
    *("context_management", "mcp_servers", "container", "inference_geo", "billing_policy"),
    *("fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
)
_IGNORED = field_policy.IGNORED | {
    "cache_control",
    "speed",
    "diagnostics",
    "anthropic_version",
    "anthropic_beta",
    "betas",
    *_NAMED_WHEN_IGNORED,
}
# Budgets below these are a low and a medium effort.
_LOW_BUDGET, _MEDIUM_BUDGET = 4_096, 16_384


class _Tool(Struct):
    name: shapes.Name
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: shapes.Name | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and self.name is None:
            raise ValueError("Object missing required field `name`")


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None
    task_budget: Any = None


class _Metadata(Struct):
    user_id: str | None = None


_TYPES = {
    **SAMPLING,
    "messages": Annotated[list[Message], Meta(min_length=1)],
    "max_tokens": Annotated[int, Meta(ge=0, le=2**53)],
    "system": Content,
    "stop_sequences": CHAT_TYPES["stop"],
    "tools": list[Json],
    "tool_choice": _ToolChoice,
    "thinking": _Thinking,
    "output_config": _OutputConfig,
    "output_format": _Format,
    "metadata": _Metadata,
}
_OWN_DATA = OWN_DATA | {"input", "input_examples", "parsed_output"}
TO_ANSWER = FieldReader(_TYPES, ("model", "messages", "max_tokens"), _IGNORED, _OWN_DATA)
TO_COUNT = FieldReader(_TYPES, ("model", "messages"), _IGNORED, _OWN_DATA)


class MessagesRequest:
    def __init__(self, body: bytes, rules: FieldRules, *, only_counted: bool = False) -> None:
        fields = (TO_COUNT if only_counted else TO_ANSWER).read(body, rules)
        sent = self._sent = fields.typed
        self._only_counted = only_counted
        self._thinking: _Thinking = sent.get("thinking", _Thinking("disabled"))
        self._config: _OutputConfig = sent.get("output_config", _OutputConfig())
        self.model: str = sent["model"]
        self.end_user = _end_user(fields)
        self.dropped = fields.dropped + [n for n in _NAMED_WHEN_IGNORED if n in fields.ignored]
        # Programs that did not ask for thinking take the first block for the text.
        self.shows_thinking = self._thinking.type != "disabled" or "chat_template_kwargs" in sent

    def chat_body(self, *, model_reasons: bool) -> Json:
        sent = self._sent
        wanted: _Format | None = self._config.format or sent.get("output_format")
        schema = shapes.JsonSchema("response", wanted.schema, strict=True) if wanted else None
        if self._config.task_budget is not None:
            self.dropped.append("output_config.task_budget")
        # 0 asks only to warm the cache, and an engine writes at least one token.
        if (max_tokens := sent.get("max_tokens")) == 0:
            max_tokens = 1
            self.dropped.append("max_tokens")
        return {
            **{name: value for name, value in sent.items() if name in SAMPLING},
            **self._tool_fields(),
            "messages": self._messages(),
            "max_tokens": max_tokens,
            "stop": sent.get("stop_sequences") or None,
            "response_format": shapes.ResponseFormat("json_schema", schema) if schema else None,
            "reasoning_effort": self._effort(model_reasons),
        }

    def _messages(self) -> list[Json]:
        steps = read_steps(self._sent.get("system", []), self._sent["messages"], self.dropped)
        messages = chat_messages(steps)
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if messages and messages[-1]["role"] == "assistant" and not self._only_counted:
            message = (
                "This model does not support prefilling its answer. End 'messages' with a user's "
                "turn, and use 'output_config.format' to shape the answer."
            )
            raise api_error("unsupported_feature", message, "messages")
        return messages

    def _effort(self, model_reasons: bool) -> str | None:
        """`enabled` is a demand, which a model may refuse. `adaptive` leaves it to the model."""
        thinking, effort = self._thinking, self._config.effort
        if thinking.type == "disabled" or not (model_reasons or thinking.type == "enabled"):
            unmet = {"thinking": thinking.type != "disabled", "output_config.effort": effort}
            self.dropped += [name for name, asked in unmet.items() if asked]
            return "none" if model_reasons else None
        if thinking.display == "omitted":
            self.dropped.append("thinking.display")
        if (budget := thinking.budget_tokens) is None:
            return effort or "medium"
        self.dropped.append("thinking.budget_tokens")
        return effort or (
            "low" if budget < _LOW_BUDGET else "medium" if budget < _MEDIUM_BUDGET else "high"
        )

    def _tool_fields(self) -> Json:
        tools, hosted = [], []
        for place, sent in enumerate(self._sent.get("tools", ())):
            if (kind := type_of(sent, f"tools[{place}]", "custom")) == "custom":
                tool = read_as(_Tool, sent, f"tools[{place}]")
                function = shapes.Function(
                    tool.name, tool.description, tool.input_schema, tool.strict
                )
                tools.append(shapes.Tool("function", function))
            else:
                hosted.append(sent.get("name"))
                self.dropped.append(f"tools:{kind}")
        choice: _ToolChoice | None = self._sent.get("tool_choice")
        if choice is None:
            return {"tools": tools}
        if (choice.type == "tool" and choice.name in hosted) or (
            choice.type == "any" and hosted and not tools
        ):
            raise forced_hosted_tool()
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": tools,
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        }


def _end_user(fields: Fields) -> bytes | None:
    """`metadata.user_id` is the same end user as the `user` of OpenAI's routes."""
    if user := fields.typed.get("metadata", _Metadata()).user_id:
        fields.ignored["user"] = msgspec.Raw(msgspec.json.encode(user))
    return end_user_of(fields, fields.typed.get("prompt_cache_key"))
