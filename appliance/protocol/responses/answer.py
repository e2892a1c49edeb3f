"""A response, whole or as its stream of typed events."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from appliance.protocol.errors import Fault
from appliance.protocol.responses.tools import Offered, custom_arguments, custom_input
from appliance.protocol.translation.blocks import Block, BlockWriter
from appliance.protocol.translation.history import Call, Said, Step, Thought
from appliance.protocol.translation.reading import Json
from appliance.protocol.usage import Billed

_encode = msgspec.json.Encoder().encode

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# An item's type, the start of its id, and the family of its delta events.
_REASONING = ("reasoning", "rs", "reasoning_text")
_MESSAGE = ("message", "msg", "output_text")
_FUNCTION = ("function_call", "fc", "function_call_arguments")
_CUSTOM = ("custom_tool_call", "ctc", "custom_tool_call_input")


class Heading(Struct, kw_only=True):
    """What is known of a response before it has any output."""

    request_id: str = ""
    stem: str = ""
    model: str
    created: int
    # What it repeats of its request.
    settings: Json
    tools: Mapping[str, Offered]
    stream: bool
    # A padded stream is paced, so its first events leave the long settings to the last one.
    brief_opening: bool
    stored: bool = False


class ResponseWriter(BlockWriter):
    def __init__(self, heading: Heading) -> None:
        super().__init__(heading.request_id, stream=heading.stream)
        self.heading = heading
        self._sequence = -1

    def steps(self) -> list[Step]:
        """One for each output item, equal to what the item gives when a client sends it back."""
        return [self._step(block) for block in self.blocks]

    def whole(self, billed: Billed, now: int) -> bytes:
        return _encode(self._ended(billed, now))

    def last_frames(self, billed: Billed, now: int) -> bytes:
        response = self._ended(billed, now)
        self._event(f"response.{response['status']}", {"response": response})
        return self._take_events()

    def failure(self, fault: Fault, *, partial: bool, with_error_event: bool = True) -> bytes:
        """OpenAI's libraries raise only for a nested `error`, and Codex reads `response.failed`."""
        opening = self.frames(())
        if with_error_event:
            flat = {"code": fault.code, "message": fault.message, "param": fault.param}
            nested = msgspec.json.decode(fault.body(self._request_id, partial=partial))
            self._event("error", flat | nested)
        response = self._response("failed")
        response.update(error={"code": _failure_code(fault), "message": fault.message}, store=False)
        self._event("response.failed", {"response": response})
        return opening + self._take_events()

    def _event(self, kind: str, fields: Json) -> None:
        self._sequence += 1
        data = _encode({"type": kind, **fields, "sequence_number": self._sequence})
        self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _start(self) -> None:
        response = self._response("in_progress")
        if self.heading.brief_opening:
            response.update(instructions=None, tools=[])
        self._event("response.created", {"response": response})
        self._event("response.in_progress", {"response": response})

    def _opened(self, block: Block) -> None:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        self._event("response.output_item.added", {"output_index": block.index, "item": item})
        if block.kind != "call":
            self._event("response.content_part.added", self._place(block) | {"part": _part(block)})
        kind = f"response.{self._names(block)[2]}.delta"
        head = _encode({"type": kind, **self._place(block)})[:-1]
        block.prefix = b'event: %b\ndata: %b,"delta":' % (kind.encode(), head)

    def _grew(self, block: Block, text: str, logprobs: Sequence[msgspec.Raw]) -> None:
        if block.kind == "text":
            more = b',"logprobs":%b' % _encode(logprobs) if logprobs else b',"logprobs":[]'
        elif block.kind == "call" and self._names(block) is _CUSTOM:
            # Its text is known only once the JSON around it is whole.
            return
        else:
            more = b""
        self._sequence += 1
        self._events.append(
            b'%b%b%b,"sequence_number":%d}\n\n'
            % (block.prefix, _encode(text), more, self._sequence)
        )

    def _closed(self, block: Block) -> None:
        item, place, names = self._item(block), self._place(block), self._names(block)
        done = f"response.{names[2]}.done"
        if names is _CUSTOM:
            self._event(f"response.{names[2]}.delta", place | {"delta": item["input"]})
            self._event(done, place | {"input": item["input"]})
        elif names is _FUNCTION:
            self._event(done, place | {"name": item["name"], "arguments": item["arguments"]})
        else:
            part = item["content"][0]
            self._event(done, place | {k: part[k] for k in ("text", "logprobs") if k in part})
            self._event("response.content_part.done", place | {"part": part})
        self._event("response.output_item.done", {"output_index": block.index, "item": item})

    def _tool(self, block: Block) -> Offered:
        return self.heading.tools.get(block.name) or Offered(block.name)

    def _names(self, block: Block) -> tuple[str, str, str]:
        if block.kind == "call":
            return _CUSTOM if self._tool(block).custom else _FUNCTION
        return _MESSAGE if block.kind == "text" else _REASONING

    def _item_id(self, block: Block) -> str:
        return f"{self._names(block)[1]}_{self.heading.stem}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str | None = None) -> Json:
        status = status or ("completed" if block.complete else "incomplete")
        item: Json = {"id": self._item_id(block), "type": self._names(block)[0], "status": status}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_part(block)]}
        tool = self._tool(block)
        item.update(call_id=block.call_id, name=tool.name)
        if tool.namespace:
            item["namespace"] = tool.namespace
        said = {"input": custom_input(block.text)} if tool.custom else {"arguments": block.text}
        return item | said

    def _step(self, block: Block) -> Step:
        if block.kind != "call":
            return Said("assistant", [block.text]) if block.kind == "text" else Thought(block.text)
        tool = self._tool(block)
        arguments = custom_arguments(custom_input(block.text)) if tool.custom else block.text
        return Call(block.call_id, tool.name, arguments, tool.namespace)

    def _response(self, status: str) -> Json:
        heading = self.heading
        return {
            "id": f"resp_{heading.stem}",
            "object": "response",
            "created_at": heading.created,
            "model": heading.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(block) for block in self.blocks],
            "store": heading.stored,
            **heading.settings,
        }

    def _ended(self, billed: Billed, now: int) -> Json:
        if reason := _INCOMPLETE.get(self.finish_reason or ""):
            response = self._response("incomplete") | {"incomplete_details": {"reason": reason}}
        else:
            response = self._response("completed") | {"completed_at": now}
        return response | {"usage": _usage(billed)}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }


def _usage(billed: Billed) -> Json:
    return {
        "input_tokens": billed.prompt_tokens,
        # Writing to the cache has no price of its own.
        "input_tokens_details": {"cached_tokens": billed.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": billed.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": billed.reasoning_tokens or 0},
        "total_tokens": billed.prompt_tokens + billed.completion_tokens,
        "cost": billed.cost,
        "cost_nano": billed.cost_nano,
    }


def _failure_code(fault: Fault) -> str:
    """The spec's own few, and the one on which Codex compacts its history."""
    if fault.code == "context_length_exceeded":
        return fault.code
    return {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(fault.status, "server_error")
