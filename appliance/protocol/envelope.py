"""Wraps choices and usage as a tenant gets them: under our id and the model's public name."""

import msgspec

from appliance.protocol.field_policy import Endpoint

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_TEXT = b'[{"index":0,"delta":{"content":%b},"logprobs":null,"finish_reason":null}]}\n\n'
_encode = msgspec.json.Encoder().encode


class Envelope:
    __slots__ = ("_opening",)

    def __init__(
        self, endpoint: Endpoint, request_id: str, model: str, created: int, *, stream: bool
    ) -> None:
        if endpoint is Endpoint.CHAT:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        head = {"id": f"{prefix}-{request_id}", "object": kind, "created": created, "model": model}
        self._opening = _encode(head)[:-1] + b',"choices":'

    def frame(self, choices: object) -> bytes:
        return b"data: %b%b}\n\n" % (self._opening, _encode(choices))

    def text_template(self) -> bytes:
        """The `frame` of a chat's only choice when it holds just text, with `%b` for that."""
        return b"data: " + self._opening.replace(b"%", b"%%") + _TEXT

    def with_usage(self, choices: object, usage: object) -> bytes:
        return b'%b%b,"usage":%b}' % (self._opening, _encode(choices), _encode(usage))


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
