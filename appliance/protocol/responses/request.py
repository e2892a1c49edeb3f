"""A body of /v1/responses, and the chat body that it stands for."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from appliance.protocol import field_policy, shapes
from appliance.protocol.errors import api_error
from appliance.protocol.fields import FieldReader, FieldRules
from appliance.protocol.nesting import OWN_DATA
from appliance.protocol.requests import end_user_of
from appliance.protocol.responses.items import Reference, read_items
from appliance.protocol.responses.tools import Toolbox
from appliance.protocol.translation.history import Said, Step, chat_messages
from appliance.protocol.translation.reading import CHAT_TYPES, SAMPLING, Json

# What this dialect calls the fields of a chat.
FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}

_LOGPROBS = "message.output_text.logprobs"
# They would change the answer, so the client is told that they were left out.
_NAMED_WHEN_IGNORED = ("context_management", "moderation")
_IGNORED = field_policy.IGNORED | {
    "client_metadata",
    "access_programs",
    "max_tool_calls",
    "prompt_cache_options",
    *_NAMED_WHEN_IGNORED,
}
_LARGEST_METADATA = 64 * 1024
_LARGEST_REPEATED = 2**20


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: shapes.Name | None = None
    schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema":
            if self.schema is None:
                raise ValueError("Object missing required field `schema`")
            self.name = self.name or "response"

    def for_chat(self) -> shapes.ResponseFormat | None:
        if self.type == "json_schema" and self.name and self.schema is not None:
            schema = shapes.JsonSchema(self.name, self.schema, self.description, self.strict)
            return shapes.ResponseFormat(self.type, schema)
        return None if self.type == "text" else shapes.ResponseFormat(self.type)


class _TextOptions(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    mode: str | None = None
    context: str | None = None


_PASSED = SAMPLING | {
    name: CHAT_TYPES[name] for name in ("parallel_tool_calls", "top_logprobs", "stop", "logit_bias")
}
READER = FieldReader(
    {
        **_PASSED,
        "input": str | Annotated[list[Json], Meta(max_length=field_policy.MAX_ITEMS["messages"])],
        "instructions": str,
        "max_output_tokens": CHAT_TYPES["max_tokens"],
        "tools": list[Json],
        "tool_choice": Literal["none", "auto", "required"] | Json,
        "text": _TextOptions,
        "reasoning": _Reasoning,
        "include": Annotated[list[str], Meta(max_length=64)],
        "store": bool,
        "previous_response_id": str,
        "truncation": Literal["auto", "disabled"],
        "background": bool,
        "conversation": str | Json,
        "prompt": str | Json,
    },
    ("model",),
    _IGNORED,
    OWN_DATA | {"output_schema", "headers", "variables"},
)


class ResponsesRequest:
    def __init__(self, body: bytes, rules: FieldRules) -> None:
        fields = READER.read(body, rules)
        sent = self._sent = fields.typed
        _refuse_what_is_never_stored(sent)
        self._text: _TextOptions = sent.get("text", _TextOptions())
        self._reasoning: _Reasoning = sent.get("reasoning", _Reasoning())
        self._metadata = _metadata(fields.ignored.get("metadata"))
        self.previous_id: str | None = sent.get("previous_response_id") or None
        if not (sent.get("input") or self.previous_id or sent.get("instructions")):
            raise api_error("invalid_value", "The field 'input' is required.", "input")
        self.store: bool = sent.get("store", True)
        self.end_user = end_user_of(fields, sent.get("prompt_cache_key"))
        self.has_codex_fields = "client_metadata" in fields.ignored
        self.dropped = fields.dropped + [n for n in _NAMED_WHEN_IGNORED if n in fields.ignored]
        self.dropped += self._options_without_effect()
        self.tools = Toolbox(self.dropped)
        self.tools.add(sent.get("tools", []), "tools")
        self.items = read_items(sent.get("input", []), self.tools, self.dropped)

    @property
    def references(self) -> list[Reference]:
        return [item for item in self.items if isinstance(item, Reference)]

    def chat_body(self, steps: Iterable[Step]) -> Json:
        """`steps` is the whole conversation. Earlier turns' instructions are no part of it."""
        sent, instructions = self._sent, self._sent.get("instructions")
        opening = [Said("system", [instructions])] if instructions else []
        wants_logprobs = _LOGPROBS in sent.get("include", ()) or sent.get("top_logprobs")
        return {
            **{name: value for name, value in sent.items() if name in _PASSED},
            **self.tools.chat_fields(sent.get("tool_choice")),
            "messages": chat_messages([*opening, *steps], self.tools.name_of),
            "max_tokens": sent.get("max_output_tokens"),
            "response_format": self._text.format.for_chat() if self._text.format else None,
            "reasoning_effort": self._reasoning.effort,
            "logprobs": True if wants_logprobs else None,
            "top_logprobs": sent.get("top_logprobs", 0) if wants_logprobs else None,
        }

    def settings(self) -> Json:
        """What a response repeats of its request. Call it after `chat_body`."""
        sent = self._sent
        return {
            "instructions": _repeated(sent.get("instructions"), None),
            "tools": _repeated(self.tools.listed, []),
            "tool_choice": self.tools.listed_choice,
            "parallel_tool_calls": sent.get("parallel_tool_calls", True),
            "text": {"format": self._text.format or {"type": "text"}},
            "reasoning": {"effort": self._reasoning.effort, "summary": None},
            "max_output_tokens": sent.get("max_output_tokens"),
            "temperature": sent.get("temperature"),
            "top_p": sent.get("top_p"),
            "previous_response_id": self.previous_id,
            "truncation": "disabled",
            "metadata": self._metadata,
        }

    def _options_without_effect(self) -> list[str]:
        asked = {
            "truncation": self._sent.get("truncation") == "auto",
            "text.verbosity": self._text.verbosity,
            "reasoning.summary": self._reasoning.summary or self._reasoning.generate_summary,
            "reasoning.mode": self._reasoning.mode not in (None, "standard"),
            "reasoning.context": self._reasoning.context not in (None, "auto"),
        }
        included = [f"include:{n}" for n in self._sent.get("include", ()) if n != _LOGPROBS]
        return [name for name, value in asked.items() if value] + included


def _repeated(value: object, otherwise: object) -> object:
    """It is held as long as the answer lasts, and no context bounds tools that are not shown."""
    encoded = msgspec.json.encode(value)
    return msgspec.Raw(encoded) if len(encoded) <= _LARGEST_REPEATED else otherwise


def _metadata(raw: msgspec.Raw | None) -> msgspec.Raw:
    """Encoded again, since the client's line breaks would end an event."""
    if raw is not None and len(raw) > _LARGEST_METADATA:
        message = f"'metadata' is over {_LARGEST_METADATA} bytes. Send less."
        raise api_error("invalid_value", message, "metadata")
    if raw is not None and not bytes(raw).startswith(b"{"):
        raise api_error("invalid_value", "'metadata' must be an object.", "metadata")
    return msgspec.Raw(b"{}" if raw is None else msgspec.json.format(bytes(raw), indent=-1))


def _refuse_what_is_never_stored(sent: Json) -> None:
    if sent.get("background"):
        message = "'background' is not supported. Stream the answer, or use a batch."
        raise api_error("unsupported_feature", message, "background")
    if "conversation" in sent:
        message = (
            "This server stores no conversations. Remove 'conversation', and resend the history "
            "in 'input' or name a 'previous_response_id'."
        )
        raise api_error("stored_item_not_found", message, "conversation")
    if "prompt" in sent:
        message = "This server stores no prompts. Send 'instructions' and 'input', not 'prompt'."
        raise api_error("stored_item_not_found", message, "prompt")
