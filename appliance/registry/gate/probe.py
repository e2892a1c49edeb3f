"""The gate's requests to one engine. The prompts are its own, under random salts."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from appliance.fleet import golden
from appliance.fleet.embedding_client import EMBEDDINGS, Embedded
from appliance.fleet.engine_client import Choice, NoAnswer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# As the gateway asks.
_METERED = {"include_usage": True, "continuous_usage_stats": True}
_METRICS_SECONDS = 30.0


class Details(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: Details | None = None


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class Call(Struct):
    function: Function
    index: int | None = None


class Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None


class Part(Struct):
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None


class Frame(Struct):
    """A chunk of a stream, or a whole answer."""

    choices: list[Part] = []
    usage: Usage | None = None
    error: Any = None


class Said(Struct, frozen=True, kw_only=True):
    """A chat answer, put together."""

    content: str = ""
    reasoning: str = ""
    # Each call's name and arguments.
    calls: tuple[tuple[str, str], ...] = ()
    finish_reason: str | None = None


class _Continuation(Struct):
    choices: tuple[Choice]


def new_salt() -> str:
    return secrets.token_hex(32)


def from_user(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def joined(frames: list[Frame]) -> Said:
    content, reasoning, finish_reason = "", "", None
    calls: dict[int, tuple[str, str]] = {}
    for part in (part for frame in frames for part in frame.choices):
        message = part.delta or part.message or Message()
        content += message.content or ""
        reasoning += message.reasoning or ""
        finish_reason = part.finish_reason or finish_reason
        for place, call in enumerate(message.tool_calls or ()):
            index, more = place if call.index is None else call.index, call.function
            name, arguments = calls.get(index, ("", ""))
            calls[index] = name + (more.name or ""), arguments + (more.arguments or "")
    return Said(
        content=content, reasoning=reasoning, calls=(*calls.values(),), finish_reason=finish_reason
    )


class Probe:
    """Every failure is a `NoAnswer`. Cancelling a call frees the engine."""

    def __init__(self, address: str, model: str, seconds: float) -> None:
        self._model = model
        self.seconds = seconds
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=address, verify=False, limits=limits)
        self._http = httpx.AsyncClient(
            transport=transport, base_url="http://engine", timeout=None, trust_env=False
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def metrics(self) -> str:
        with _failures():
            async with asyncio.timeout(_METRICS_SECONDS):
                return _accepted(await self._http.get("/metrics")).text

    async def whole(self, route: str, **fields: Any) -> Frame:
        with _failures():
            return msgspec.json.decode(await self._post(route, fields), type=Frame)

    async def continuation(self, prompt: str, tokens: int, **fields: Any) -> list[golden.Step]:
        fields |= {"prompt": prompt, "max_tokens": tokens, "logprobs": golden.ALTERNATIVES}
        with _failures():
            body = await self._post(COMPLETIONS, fields)
            return golden.steps_of(msgspec.json.decode(body, type=_Continuation).choices[0])

    async def embed(self, given: object, **fields: Any) -> Embedded:
        with _failures():
            body = await self._post(EMBEDDINGS, fields | {"input": given})
            return msgspec.json.decode(body, type=Embedded)

    async def golden_answer(self, task: str) -> list[golden.Step]:
        if task != "embedding":
            return await self.continuation(golden.PROMPT, golden.TOKENS)
        found = (await self.embed(golden.PROMPT)).data
        return golden.steps_of(Choice("", vector=found[0].embedding if found else []))

    async def frames(self, route: str, **fields: Any) -> list[Frame]:
        return [frame for _, frame in await self.timed(route, **fields)]

    async def timed(self, route: str, **fields: Any) -> list[tuple[float, Frame]]:
        """A whole stream, with the seconds from the request to each frame."""
        began = time.monotonic()
        with _failures():
            async with asyncio.timeout(self.seconds), self.stream(route, **fields) as frames:
                timed = [(time.monotonic() - began, frame) async for frame in frames]
        if not any(frame.choices for _, frame in timed):
            raise NoAnswer("it made no token")
        return timed

    @contextlib.asynccontextmanager
    async def stream(
        self, route: str, headers: dict[str, str] | None = None, **fields: Any
    ) -> AsyncIterator[AsyncIterator[Frame]]:
        """Has no deadline of its own. Leaving the block ends the request."""
        body = self._body(fields | {"stream": True, "stream_options": _METERED})
        with _failures():
            async with self._http.stream("POST", route, json=body, headers=headers) as response:
                yield _frames(_accepted(response))

    async def _post(self, route: str, fields: dict[str, Any]) -> bytes:
        async with asyncio.timeout(self.seconds):
            return _accepted(await self._http.post(route, json=self._body(fields))).content

    def _body(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"model": self._model, "temperature": 0, "cache_salt": new_salt()} | fields


async def _frames(response: httpx.Response) -> AsyncIterator[Frame]:
    ended = False
    async for line in _lines(response):
        if line == "data: [DONE]":
            ended = True
        elif line.startswith("data: "):
            frame = msgspec.json.decode(line.removeprefix("data: "), type=Frame)
            if frame.error is not None:
                raise NoAnswer("it ended a stream with an error")
            yield frame
    if not ended:
        raise NoAnswer("it cut a stream short")


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    """httpx's own also break at U+0085, U+2028 and U+2029, which a token may hold unescaped."""
    unfinished = ""
    async for text in response.aiter_text():
        *lines, unfinished = (unfinished + text).split("\n")
        for line in lines:
            yield line


def _accepted(response: httpx.Response) -> httpx.Response:
    if response.status_code != httpx.codes.OK:
        raise NoAnswer(f"it answered with status {response.status_code}")
    return response


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise NoAnswer("it did not answer in time") from error
    except (httpx.HTTPError, OSError) as error:
        raise NoAnswer("its connection broke") from error
    except msgspec.MsgspecError as error:
        raise NoAnswer("its answer was malformed") from error
