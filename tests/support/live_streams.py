"""A fixed number of streams kept open against a box on loopback, for a bounded time."""

import asyncio
import json
import ssl
import threading
import time
from collections import Counter

import httpx

from tests.support.waiting import wait_for

_MOST_SECONDS = 400
_MOST_REQUESTS = 20_000


class LiveStreams:
    """Half of the clients keep their connection alive. One more sends short requests on new ones.

    An outcome is `whole`, `short`, `error event`, a status, or the name of a transport's error.
    """

    def __init__(self, url, key, count, tokens, *, model="sim-chat"):
        self.outcomes, self.tokens, self.open = Counter(), 0, 0
        self.longest_wait = 0.0
        self._url, self._model = f"{url}/v1/chat/completions", model
        self._headers = {"authorization": f"Bearer {key}"}
        self._clients = [(tokens + n % 10, n % 2) for n in range(count)] + [(1, 0)]
        self._count, self._stopping = count, False
        self._tls = ssl.create_default_context()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._thread.start()
        try:
            wait_for(lambda: self.open >= self._count, f"{self._count} open streams", 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()

    async def _run(self):
        await asyncio.gather(*(self._client(*each) for each in self._clients))

    async def _client(self, tokens, kept_alive):
        limits = httpx.Limits(max_keepalive_connections=kept_alive)
        async with httpx.AsyncClient(
            limits=limits, timeout=120, trust_env=False, verify=self._tls, headers=self._headers
        ) as http:
            while not self._stopping and time.monotonic() < self._deadline:
                try:
                    outcome = await self._ask(http, tokens)
                except httpx.TransportError as error:
                    outcome = type(error).__name__
                self.outcomes[outcome] += 1
                self._stopping |= self.outcomes.total() > _MOST_REQUESTS
                await asyncio.sleep(0 if outcome == "whole" else 0.2)

    async def _ask(self, http, tokens):
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": "Tell a story."}],
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        began = time.monotonic()
        async with http.stream("POST", self._url, json=body) as response:
            if not response.is_success:
                return response.status_code
            self.longest_wait = max(self.longest_wait, time.monotonic() - began)
            self.open += tokens > 1
            try:
                *_, last, done, _ = [b"", b"", *(await response.aread()).split(b"\n\n")]
            finally:
                self.open -= tokens > 1
        if done != b"data: [DONE]":
            return "error event"
        written = json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"]
        self.tokens += written
        return "whole" if written == tokens else "short"
