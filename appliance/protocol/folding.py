"""Folds a stream's choices into those of a non-streaming answer."""

import json
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import msgspec

from appliance.protocol.chunks import AnyChunk, ChatChoice, Logprobs, ToolCallDelta, with_both_lists
from appliance.protocol.field_policy import Endpoint

Json = dict[str, Any]


@dataclass(slots=True)
class _Call:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def add(self, delta: ToolCallDelta) -> None:
        self.id = delta.id or self.id
        if delta.function is not None:
            self.name += delta.function.name or ""
            self.arguments.append(delta.function.arguments or "")

    def has_object(self) -> bool:
        try:
            return isinstance(msgspec.json.decode("".join(self.arguments)), dict)
        except (msgspec.DecodeError, RecursionError):
            return False

    def whole(self) -> Json:
        function = {"name": self.name, "arguments": _respaced("".join(self.arguments))}
        return {"id": self.id, "type": "function", "function": function}


def _respaced(arguments: str) -> str:
    """vLLM streams a model's own spacing, and writes the JSON anew for a whole answer."""
    try:
        return json.dumps(msgspec.json.decode(arguments), ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments


@dataclass(slots=True)
class _Draft:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, _Call] = field(default_factory=lambda: defaultdict(_Call))
    logprobs: dict[str, list[msgspec.Raw]] | None = None
    finish_reason: str | None = None

    def add_logprobs(self, more: Logprobs) -> None:
        self.logprobs = self.logprobs or {}
        for name, entries in more.items():
            if entries is not None:
                self.logprobs.setdefault(name, []).extend(entries)

    def message(self) -> Json:
        text = "".join(self.text)
        content = text if text or not (self.calls or self.reasoning) else None
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if self.reasoning:
            message["reasoning"] = message["reasoning_content"] = "".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = [call.whole() for _, call in sorted(self.calls.items())]
        return message


class Folder:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._drafts: dict[int, _Draft] = defaultdict(_Draft)

    def add(self, chunk: AnyChunk) -> None:
        for choice in chunk.choices:
            draft = self._drafts[choice.index]
            draft.finish_reason = choice.finish_reason or draft.finish_reason
            if choice.logprobs:
                draft.add_logprobs(choice.logprobs)
            if not isinstance(choice, ChatChoice):
                draft.text.append(choice.text)
                continue
            if choice.delta.content:
                draft.text.append(choice.delta.content)
            if choice.delta.reasoning:
                draft.reasoning.append(choice.delta.reasoning)
            for call in choice.delta.tool_calls or ():
                draft.calls[call.index].add(call)

    def calls_are_valid(self, offered: Container[str]) -> bool | None:
        """None when no choice that ran to its own end called a tool."""
        drafts = [draft for draft in self._drafts.values() if draft.finish_reason != "length"]
        calls = [call for draft in drafts for call in draft.calls.values()]
        if not calls:
            return None
        return all(call.name in offered and call.has_object() for call in calls)

    def choices(self) -> list[Json]:
        chat = self._endpoint is Endpoint.CHAT
        return [
            {
                "index": index,
                **({"message": draft.message()} if chat else {"text": "".join(draft.text)}),
                "logprobs": with_both_lists(draft.logprobs) if chat else draft.logprobs,
                "finish_reason": draft.finish_reason,
            }
            for index, draft in sorted(self._drafts.items())
        ]
