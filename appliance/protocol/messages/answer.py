"""A message, whole or as its stream of events, and errors in Anthropic's shape."""

from collections.abc import Callable, Sequence

import msgspec

from appliance.protocol.errors import KINDS, Fault
from appliance.protocol.meter import Counts
from appliance.protocol.translation.blocks import Block, BlockWriter
from appliance.protocol.translation.reading import Json
from appliance.protocol.usage import Billed

_encode = msgspec.json.Encoder().encode

PING = b'event: ping\ndata: {"type":"ping"}\n\n'

# Clients insist on one, and send it back. Nothing is signed, and none is checked.
_SIGNATURE = "dW5zaWduZWQ="
_DELTAS = {
    "reasoning": b'"thinking_delta","thinking":',
    "text": b'"text_delta","text":',
    "call": b'"input_json_delta","partial_json":',
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(fault: Fault, request_id: str, *, partial: bool | None = None) -> bytes:
    error = {
        "type": _ERROR_TYPES.get(fault.status, "invalid_request_error"),
        "message": fault.message,
        "code": fault.code,
        "param": fault.param,
        "retryable": KINDS[fault.code].retryable,
    }
    if partial is not None:
        error["partial"] = partial
    return _encode({"type": "error", "error": error, "request_id": request_id})


def error_event(fault: Fault, request_id: str, *, partial: bool) -> bytes:
    return b"event: error\ndata: %b\n\n" % error_body(fault, request_id, partial=partial)


class MessageWriter(BlockWriter):
    def __init__(
        self,
        request_id: str,
        model: str,
        prompt_tokens: int,
        counts: Callable[[], Counts],
        *,
        stream: bool,
        shows_thinking: bool,
    ) -> None:
        super().__init__(request_id, stream=stream, shows_reasoning=shows_thinking)
        self._model = model
        self._prompt_tokens = prompt_tokens
        self._counts = counts

    def whole(self, billed: Billed) -> bytes:
        content = [_content(block, _SIGNATURE) for block in self.blocks]
        return _encode(self._message(content, _usage(billed)) | self._ending(billed))

    def last_frames(self, billed: Billed) -> bytes:
        self._event("message_delta", {"delta": self._ending(billed), "usage": _usage(billed)})
        self._event("message_stop", {})
        return self._take_events()

    def _event(self, kind: str, fields: Json) -> None:
        data = _encode({"type": kind, **fields})
        self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _start(self) -> None:
        """What the engine has said so far. The last event has what was charged."""
        counts = self._counts()
        prompt = counts.prompt or self._prompt_tokens
        usage = _tokens(prompt, min(counts.cached or 0, prompt), 0)
        self._event("message_start", {"message": self._message([], usage)})

    def _opened(self, block: Block) -> None:
        start = {"index": block.index, "content_block": _content(block, "")}
        self._event("content_block_start", start)
        block.prefix = (
            b'event: content_block_delta\ndata: {"type":"content_block_delta",'
            b'"index":%d,"delta":{"type":%b' % (block.index, _DELTAS[block.kind])
        )

    def _grew(self, block: Block, text: str, logprobs: Sequence[msgspec.Raw]) -> None:
        self._events.append(b"%b%b}}\n\n" % (block.prefix, _encode(text)))

    def _closed(self, block: Block) -> None:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._event("content_block_delta", {"index": block.index, "delta": delta})
        self._event("content_block_stop", {"index": block.index})

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self, billed: Billed) -> Json:
        if self.finish_reason == "length":
            reason = "max_tokens"
        elif self.finish_reason == "content_filter":
            reason = "refusal"
        elif billed.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": billed.stop_string}
        else:
            # A call that was forced by name ends as `stop`.
            reason = "tool_use" if self.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _content(block: Block, signature: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(block: Block) -> Json:
    """It has to be an object, even of a call that was cut short."""
    try:
        return msgspec.json.decode(block.text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def _tokens(prompt: int, cached: int, output: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        # Writing to the cache has no price of its own.
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    }


def _usage(billed: Billed) -> Json:
    usage = _tokens(billed.prompt_tokens, billed.cached_tokens, billed.completion_tokens)
    usage.update(cost=billed.cost, cost_nano=billed.cost_nano)
    if billed.reasoning_tokens is not None:
        usage["output_tokens_details"] = {"thinking_tokens": billed.reasoning_tokens}
    return usage
