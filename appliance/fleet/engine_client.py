"""The controller's calls to an engine. Its prompts are its own, each under a new random salt."""

import asyncio
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx
import msgspec

from appliance.fleet.scraping import Scraper

# Lower runs first, so a probe never waits behind tenants' requests.
_PRIORITY = -1_000_000
_ADAPTER_SECONDS = 300.0
_NAMES = (
    "num_requests_running|num_requests_waiting|kv_cache_usage_perc|num_preemptions_total"
    "|prompt_tokens_total|generation_tokens_total"
)
_SAMPLE = re.compile(rf"\nvllm:({_NAMES})\{{[^\n]*\}} ([\d.e+-]+)".encode())
_KV_TOKENS = re.compile(rb'\nvllm:cache_config_info\{[^\n]*kv_cache_size_tokens="(\d+)"')


class NoAnswer(Exception):
    """Its text is ours, never the engine's."""


class Metrics(msgspec.Struct, frozen=True, kw_only=True):
    running: int
    waiting: int
    kv_use: float
    # Totals since the engine started. `tokens` counts prompts and output.
    preemptions: int
    tokens: int
    kv_tokens: int | None


class Logprobs(msgspec.Struct):
    tokens: list[str]
    top_logprobs: list[dict[str, float] | None]


class Choice(msgspec.Struct):
    text: str
    logprobs: Logprobs | None = None
    # What an embedding model answers with.
    vector: list[float] = []


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Completion(msgspec.Struct):
    choices: list[Choice]
    usage: _Usage


def parse_metrics(text: bytes) -> Metrics:
    """A scrape is 74 kB a second from each engine, so only the lines that matter are looked at."""
    totals: dict[bytes, float] = {}
    text = b"\n" + text
    kv_tokens = _KV_TOKENS.search(text)
    try:
        for name, value in _SAMPLE.findall(text):
            totals[name] = totals.get(name, 0) + float(value)
        return Metrics(
            running=int(totals[b"num_requests_running"]),
            waiting=int(totals[b"num_requests_waiting"]),
            kv_use=min(1.0, totals[b"kv_cache_usage_perc"]),
            preemptions=int(totals.get(b"num_preemptions_total", 0)),
            tokens=int(totals[b"prompt_tokens_total"] + totals[b"generation_tokens_total"]),
            kv_tokens=int(kv_tokens[1]) if kv_tokens else None,
        )
    except (KeyError, ValueError, OverflowError) as error:
        raise NoAnswer("its metrics are not vLLM's") from error


class EngineClient:
    def __init__(self, address: str, model: str) -> None:
        self._model = model
        self._scraper = Scraper(address)
        # There is no TLS on a unix socket, and loading certificates would hold up the loop.
        transport = httpx.AsyncHTTPTransport(uds=address, verify=False)
        self._http = httpx.AsyncClient(
            transport=transport, base_url="http://engine", timeout=None, trust_env=False
        )

    async def close(self) -> None:
        self._scraper.close()
        await self._http.aclose()

    async def metrics(self, seconds: float) -> Metrics:
        try:
            async with asyncio.timeout(seconds):
                status, body = await self._scraper.scrape()
        except OSError as error:
            raise NoAnswer("it did not answer") from error
        if status != httpx.codes.OK:
            raise NoAnswer(f"it answered with status {status}")
        return parse_metrics(body)

    async def check_core(self, seconds: int) -> None:
        """Unlike `/health`, this reaches the engine core. It leaves the metrics alone."""
        await self._call("GET", f"/health_generate?timeout_s={seconds}", seconds + 1)

    async def generate(self, prompt: str | Sequence[int], tokens: int, **fields: Any) -> Choice:
        """Has no deadline of its own: cancelling it frees the engine."""
        request = self._own_request(prompt=prompt, max_tokens=tokens, temperature=0) | fields
        body = await self._call("POST", "/v1/completions", None, request)
        try:
            completion = msgspec.json.decode(body, type=_Completion)
        except msgspec.MsgspecError as error:
            raise NoAnswer("its answer was malformed") from error
        if not completion.choices or completion.usage.completion_tokens < 1:
            raise NoAnswer("it made no token")
        return completion.choices[0]

    async def load_adapter(self, name: str, folder: Path) -> None:
        """An earlier controller may have loaded it, and vLLM refuses a name that it has."""
        if f'"id":"{name}"'.encode() not in await self._call("GET", "/v1/models", _ADAPTER_SECONDS):
            order = {"lora_name": name, "lora_path": str(folder)}
            await self._call("POST", "/v1/load_lora_adapter", _ADAPTER_SECONDS, order)

    async def unload_adapter(self, name: str) -> None:
        await self._call("POST", "/v1/unload_lora_adapter", _ADAPTER_SECONDS, {"lora_name": name})

    def _own_request(self, **fields: Any) -> dict[str, Any]:
        salt = secrets.token_hex(32)
        return {"model": self._model, "cache_salt": salt, "priority": _PRIORITY, **fields}

    async def _call(
        self, method: str, path: str, seconds: float | None, body: object = None
    ) -> bytes:
        try:
            async with asyncio.timeout(seconds):
                response = await self._http.request(method, path, json=body)
        except (httpx.HTTPError, OSError) as error:
            raise NoAnswer("it did not answer") from error
        if response.status_code != httpx.codes.OK:
            raise NoAnswer(f"it answered with status {response.status_code}")
        return response.content
