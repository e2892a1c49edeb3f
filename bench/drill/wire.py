"""Writes each API's requests, and reads its answers, with none of the gateway's own code."""

import base64
import re
from typing import Any, NamedTuple

import msgspec

from appliance.benchmark.client import Answer
from bench.drill.books import Ending, Usage

CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS = (
    f"/v1/{name}"
    for name in ("chat/completions", "completions", "responses", "messages", "embeddings")
)
# In a simulated answer each word and each full stop is one token.
_TOKEN = re.compile(r"\w+|\.")
_TERMINAL_TYPES = ("response.completed", "response.incomplete", "message_stop")

Json = dict[str, Any]


class Reading(NamedTuple):
    ending: Ending
    code: str = ""
    tokens: int = 0
    usage: Usage | None = None
    # The answer's own `id`, where it was not streamed.
    answer_id: str = ""


def http(
    method: str, path: str, key: str, body: object = None, kind: str = "application/json"
) -> bytes:
    content = body if isinstance(body, bytes) else msgspec.json.encode(body) if body else b""
    head = (
        f"{method} {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
        f"content-type: {kind}\r\ncontent-length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content


def body_for(
    route: str, model: str, prompt: str, max_tokens: int, user: str = "", image: bytes = b""
) -> Json:
    if route == EMBEDDINGS:
        return {"model": model, "input": prompt}
    body: Json = {"model": model}
    if user:
        body |= {"metadata": {"user_id": user}} if route == MESSAGES else {"user": user}
    if route == COMPLETIONS:
        return body | {"prompt": prompt, "max_tokens": max_tokens}
    if route == RESPONSES:
        return body | {"input": prompt, "max_output_tokens": max_tokens}
    content: object = prompt
    if image:
        url = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + image).decode()
        content = [
            {"type": "text", "text": prompt},
            {"type": "image_url", "image_url": {"url": url}},
        ]
    return body | {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}


def read(answer: Answer, *, streamed: bool) -> Reading:
    if answer.status == 200 and streamed:
        return _read_stream(answer)
    if not answer.complete:
        return Reading("cut")
    try:
        body = msgspec.json.decode(answer.body, type=Json)
    except msgspec.DecodeError:
        if answer.status == 200:
            return Reading("silent")
        return Reading("error", f"status {answer.status} without JSON")
    return read_whole(body) if answer.status == 200 else Reading("error", body["error"]["code"])


def read_whole(body: Json) -> Reading:
    if "choices" in body:
        parts = [choice.get("message", choice) for choice in body["choices"]]
    else:
        parts = [part for item in body.get("output", [body]) for part in item.get("content", ())]
    text = "".join(part.get("content") or part.get("text") or "" for part in parts)
    return Reading("whole", "", _count(text), _usage(body["usage"]), body.get("id", ""))


def _read_stream(answer: Answer) -> Reading:
    ending: Ending = "silent" if answer.complete else "cut"
    text, code, usage = [], "", None
    # What follows the last line end is a frame that was cut.
    for line in answer.body.split(b"\n")[:-1]:
        if line == b"data: [DONE]":
            ending = "whole"
        elif line.startswith(b"data: "):
            event = msgspec.json.decode(line[6:])
            kind = event.get("type")
            if event.get("error"):
                ending, code = "error", event["error"]["code"]
            elif kind in _TERMINAL_TYPES:
                ending = "whole"
            text.append(_text_of(event))
            usage = event.get("response", event).get("usage") or usage
    told = _usage(usage) if usage and ending == "whole" else None
    return Reading(ending, code, _count("".join(text)), told)


def _text_of(event: Json) -> str:
    if choices := event.get("choices"):
        return choices[0].get("text") or choices[0].get("delta", {}).get("content") or ""
    if event.get("type") == "response.output_text.delta":
        return str(event["delta"])
    return str(event["delta"].get("text", "")) if event.get("type") == "content_block_delta" else ""


def _count(text: str) -> int:
    return len(_TOKEN.findall(text))


def _usage(told: Json) -> Usage:
    if "cache_read_input_tokens" in told:
        cached = told["cache_read_input_tokens"]
        prompt = told["input_tokens"] + cached
    else:
        name = "prompt_tokens" if "prompt_tokens" in told else "input_tokens"
        prompt, cached = told[name], told.get(f"{name}_details", {}).get("cached_tokens", 0)
    output = told.get("completion_tokens") or told.get("output_tokens") or 0
    return Usage(prompt, cached, output, told["cost_nano"])
