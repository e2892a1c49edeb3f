"""Cuts a chat answer into blocks of reasoning, text and calls. One is open at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

import msgspec

from appliance.protocol.chunks import AnyChoice, ChatChoice, Delta, FunctionDelta, ToolCallDelta
from appliance.protocol.translation.reading import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)
    # What each of its delta events begins with, encoded once.
    prefix: bytes = b""
    # False while it is open, and if the answer was cut short in it.
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """The hooks are called only for a stream, and append its events to `_events`."""

    def __init__(self, request_id: str, *, stream: bool, shows_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self._request_id = request_id
        self._stream = stream
        self._shows_reasoning = shows_reasoning
        self._events: list[bytes] = []
        self._started = False
        self._open: Block | None = None
        self._calls: dict[int, Block] = {}
        # Text that has no block yet: it is blank so far, or came in the middle of a call.
        self._held = ""
        self._logprobs: list[msgspec.Raw] = []

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _opened(self, block: Block) -> None: ...

    @abstractmethod
    def _grew(self, block: Block, text: str, logprobs: Sequence[msgspec.Raw]) -> None: ...

    @abstractmethod
    def _closed(self, block: Block) -> None: ...

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def frames(self, choices: Sequence[AnyChoice]) -> bytes:
        if not self._started:
            self._started = True
            self._start()
        for choice in choices:
            self._add(cast(ChatChoice, choice))
        return self._take_events()

    def add_whole(self, choice: Json) -> None:
        """A folded choice."""
        message = choice["message"]
        calls = [
            ToolCallDelta(index, call["id"], function=FunctionDelta(**call["function"]))
            for index, call in enumerate(message.get("tool_calls", ()))
        ]
        delta = Delta(
            content=message["content"], reasoning=message.get("reasoning"), tool_calls=calls
        )
        self._add(ChatChoice(0, delta, choice["logprobs"], choice["finish_reason"]))

    def _take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events

    def _add(self, choice: ChatChoice) -> None:
        delta = choice.delta
        if choice.logprobs and (delta.content or not (delta.reasoning or delta.tool_calls)):
            self._logprobs += choice.logprobs.get("content") or ()
        if delta.reasoning and self._shows_reasoning:
            block = self._open
            if block is None or block.kind != "reasoning":
                block = self._begin("reasoning")
            self._append(block, delta.reasoning)
        if delta.content:
            self._add_text(delta.content)
        for call in delta.tool_calls or ():
            self._add_call(call)
        if choice.finish_reason is not None:
            self._finish(choice.finish_reason)

    def _add_text(self, text: str) -> None:
        block = self._open
        if block is not None and block.kind == "text":
            self._append(block, text)
            return
        self._held += text
        if not (text.isspace() or (block is not None and block.kind == "call")):
            self._release_text()

    def _release_text(self) -> None:
        text, self._held = self._held, ""
        self._append(self._begin("text"), text)

    def _add_call(self, call: ToolCallDelta) -> None:
        function = call.function or FunctionDelta()
        if (block := self._calls.get(call.index)) is None:
            if not function.name:
                return
            # Models set their calls apart with blank lines, which are no part of the answer.
            if self._held.strip():
                self._release_text()
            self._held, self._logprobs = "", []
            call_id = call.id or f"call_{self._request_id}_{call.index}"
            block = self._calls[call.index] = self._begin("call", call_id, function.name)
        if function.arguments:
            self._append(block, function.arguments)

    def _finish(self, reason: str) -> None:
        self.finish_reason = reason
        if self._held.strip() or (self._held and not self._calls):
            self._release_text()
        elif not self.blocks:
            self._begin("text")
        self._close(complete=reason not in ("length", "content_filter"))

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Block:
        self._close(complete=True)
        block = self._open = Block(kind, len(self.blocks), call_id, name)
        self.blocks.append(block)
        if self._stream:
            self._opened(block)
        return block

    def _append(self, block: Block, text: str) -> None:
        block.pieces.append(text)
        logprobs: Sequence[msgspec.Raw] = ()
        if self._logprobs and block.kind == "text":
            logprobs, self._logprobs = self._logprobs, []
            block.logprobs += logprobs
        if self._stream:
            self._grew(block, text, logprobs)

    def _close(self, *, complete: bool) -> None:
        if (block := self._open) is None:
            return
        if block.kind == "call" and complete and not block.pieces:
            self._append(block, "{}")
        block.complete, self._open = complete, None
        if self._stream:
            self._closed(block)
