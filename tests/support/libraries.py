"""The published client libraries behind one interface, and the routes that they speak.

A call's mode is `whole`, `events`, `helper` (streamed, and put together by the library) or `leave`
(the stream is closed after its first event).
"""

import json
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import islice

import anthropic
import openai

from tests.support.dialects import CITY


@dataclass
class Outcome:
    answer: object = None
    headers: dict = field(default_factory=dict)
    # The name of the exception's class.
    raised: str | None = None
    status: int | None = None
    code: str | None = None
    message: str = ""


class PythonLibrary:
    _ARGUMENTS = ("model", "messages", "input", "prompt", "max_tokens", "tools")

    def __init__(self, module):
        self._module = module
        self._http = module.DefaultHttpxClient(trust_env=False)

    def call(self, url, key, route, body, mode):
        api = reduce(getattr, route.split("."), self._client(url, key))
        named = {name: value for name, value in body.items() if name in self._ARGUMENTS}
        named["extra_body"] = {name: value for name, value in body.items() if name not in named}
        try:
            return self._call(api, route, named, mode)
        except self._module.APIError as error:
            details = error.body.get("error", error.body) if error.body else {}
            status = getattr(error, "status_code", None)
            return Outcome(None, {}, type(error).__name__, status, details.get("code"), str(error))

    def _client(self, url, key):
        options = {"api_key": key, "max_retries": 0, "http_client": self._http}
        if self._module is openai:
            return openai.OpenAI(base_url=f"{url}/v1", **options)
        return anthropic.Anthropic(base_url=url, **options)

    def _call(self, api, route, named, mode):
        if mode == "whole":
            raw = api.with_raw_response.create(**named)
            return Outcome(raw.parse().model_dump(), dict(raw.headers))
        if mode == "helper":
            kind = {"responses": "response", "messages": "message"}.get(route, "completion")
            with api.stream(**named) as stream:
                return Outcome(getattr(stream, f"get_final_{kind}")().model_dump(warnings=False))
        with api.create(**named, stream=True) as stream:
            events = islice(stream, 1 if mode == "leave" else None)
            return Outcome([event.model_dump() for event in events])


@cache
def python_library(name):
    return PythonLibrary({"openai": openai, "anthropic": anthropic}[name])


class JsLibrary:
    def __init__(self, driver):
        self._driver = driver

    def call(self, url, key, route, body, mode):
        asked = {"url": url, "key": key, "route": route, "body": body, "mode": mode}
        print(json.dumps(asked), file=self._driver.stdin, flush=True)
        return Outcome(**json.loads(self._driver.stdout.readline()))


class Chat:
    name, path, history, cap = "chat.completions", "/v1/chat/completions", "messages", "max_tokens"

    def tool(self, name):
        return {"type": "function", "function": {"name": name, "parameters": CITY}}

    def forcing(self, name):
        return {"type": "function", "function": {"name": name}}

    def text(self, answer):
        return answer["choices"][0]["message"]["content"]

    def calls(self, answer):
        """The id, name and arguments of each."""
        calls = answer["choices"][0]["message"].get("tool_calls") or []
        return [
            (c["id"], c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls
        ]

    def answered(self, answer, result):
        """The answer as the library gave it, and the result of each of its calls."""
        ids = [call_id for call_id, *_ in self.calls(answer)]
        results = [{"role": "tool", "tool_call_id": one, "content": result} for one in ids]
        return [answer["choices"][0]["message"], *results]


class Responses:
    name, path, history, cap = "responses", "/v1/responses", "input", "max_output_tokens"

    def tool(self, name):
        return {"type": "function", "name": name, "parameters": CITY}

    def forcing(self, name):
        return {"type": "function", "name": name}

    def text(self, answer):
        return "".join(i["content"][0]["text"] for i in answer["output"] if i["type"] == "message")

    def calls(self, answer):
        calls = [item for item in answer["output"] if item["type"] == "function_call"]
        return [(call["call_id"], call["name"], json.loads(call["arguments"])) for call in calls]

    def answered(self, answer, result):
        ids = [call_id for call_id, *_ in self.calls(answer)]
        results = [{"type": "function_call_output", "call_id": i, "output": result} for i in ids]
        return [*answer["output"], *results]


class Messages:
    name, path, history, cap = "messages", "/v1/messages", "messages", "max_tokens"

    def tool(self, name):
        return {"name": name, "input_schema": CITY}

    def forcing(self, name):
        return {"type": "tool", "name": name}

    def text(self, answer):
        return "".join(block["text"] for block in answer["content"] if block["type"] == "text")

    def calls(self, answer):
        return [(b["id"], b["name"], b["input"]) for b in answer["content"] if "input" in b]

    def answered(self, answer, result):
        ids = [call_id for call_id, *_ in self.calls(answer)]
        results = [{"type": "tool_result", "tool_use_id": one, "content": result} for one in ids]
        turn = {"role": "assistant", "content": answer["content"]}
        return [turn, {"role": "user", "content": results}]


@dataclass
class Client:
    """One library, speaking one route."""

    library: PythonLibrary | JsLibrary
    route: Chat | Responses | Messages

    def body(self, model, prompt="Say hello.", **fields):
        """Under so high a cap, the simulated model stops by itself."""
        history = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return {"model": model, self.route.history: history, self.route.cap: 2048, **fields}

    def ask(self, tenant, prompt="Say hello.", mode="whole", **fields):
        body = self.body(fields.pop("model", tenant.box.model), prompt, **fields)
        return self.library.call(tenant.box.url, tenant.key, self.route.name, body, mode)

    def answer(self, *arguments, **fields):
        outcome = self.ask(*arguments, **fields)
        assert outcome.raised is None, outcome.message
        return outcome.answer
