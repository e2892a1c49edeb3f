"""What a dialect costs a worker, beside chat: `python -m bench.dialects`. CPU time, no box."""

import json
import time
from collections.abc import Callable
from functools import partial

import msgspec

from appliance.protocol.chunks import ChatChoice, Delta
from appliance.protocol.envelope import Envelope
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.messages.answer import MessageWriter
from appliance.protocol.messages.request import MessagesRequest
from appliance.protocol.meter import Counts
from appliance.protocol.requests import parse_request
from appliance.protocol.responses.answer import Heading, ResponseWriter
from appliance.protocol.responses.memory import chained
from appliance.protocol.responses.recalling import encoded, history
from appliance.protocol.responses.request import ResponsesRequest

TOKEN = [ChatChoice(0, Delta(content=" river"))]
TURNS = [
    {"role": "assistant" if turn % 2 else "user", "content": "river " * 160} for turn in range(101)
]


def micros(job: Callable[[], object], times: int) -> float:
    """The best of five rounds."""
    rounds = []
    for _ in range(5):
        began = time.process_time()
        for _ in range(times):
            job()
        rounds.append(time.process_time() - began)
    return min(rounds) / times * 1e6


def read_response(body: bytes) -> None:
    asked = ResponsesRequest(body, FieldRules())
    steps = history(asked, {})
    parse_request(Endpoint.CHAT, msgspec.json.encode(asked.chat_body(steps)))
    chained(b"scope", encoded(steps))


def read_message(body: bytes) -> None:
    chat = MessagesRequest(body, FieldRules()).chat_body(model_reasons=False)
    parse_request(Endpoint.CHAT, msgspec.json.encode(chat))


def main() -> None:
    heading = Heading(
        stem="0" * 40, model="m", created=0, settings={}, tools={}, stream=True, brief_opening=False
    )
    writers: dict[str, Callable[[list[ChatChoice]], bytes]] = {
        "chat": Envelope(Endpoint.CHAT, "0" * 36, "m", 0, stream=True).frame,
        "responses": ResponseWriter(heading).frames,
        "messages": MessageWriter(
            "0" * 36, "m", 1, Counts, stream=True, shows_thinking=True
        ).frames,
    }
    chat = json.dumps({"model": "m", "max_tokens": 1, "messages": TURNS}).encode()
    readers: dict[str, Callable[[], object]] = {
        "chat": partial(parse_request, Endpoint.CHAT, chat),
        "responses": partial(read_response, json.dumps({"model": "m", "input": TURNS}).encode()),
        "messages": partial(read_message, chat),
    }
    print(f"{'':10} {'µs a token':>11} {f'µs a body of {len(chat) // 1000} kB':>21}")
    for name, write in writers.items():
        token, body = micros(partial(write, TOKEN), 20_000), micros(readers[name], 50)
        print(f"{name:10} {token:11.2f} {body:21.0f}")


if __name__ == "__main__":
    main()
