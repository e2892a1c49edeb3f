"""The invented tenants' live requests: real ones, with their keys, to the gateway on loopback."""

import asyncio
import threading
import time
from collections.abc import Mapping
from random import Random
from typing import NamedTuple, Self

from appliance.benchmark.client import Client, post
from appliance.demo import story
from appliance.simulator.models import CHAT, EMBED, VISION

# Requests are short, since each token costs the machine that shows the demo some CPU.
_PROMPT_WORDS, _OUTPUT_TOKENS = 400, 80
# However slow the machine, requests do not pile up beyond this.
_MOST_OPEN = 200
_TICK_SECONDS = 0.05
_WORDS = "a boat came down the river past the quiet village in early winter light".split()  # noqa: SIM905


class Flow(NamedTuple):
    tenant: str
    model: str
    requests_a_second: float
    # Of each prompt, so that it is found in the prefix cache.
    shared_prefix: float = 0.0


RUNAWAY = Flow("ponderworks", CHAT, 0.5, 0.45)
FLOWS = (
    Flow("codewombat", CHAT, 0.8, 0.9),
    Flow("helpful-heron", CHAT, 0.8, 0.8),
    RUNAWAY,
    Flow(story.RUNNING_LOW, CHAT, 0.5, 0.65),
    Flow(story.ABUSIVE, CHAT, 0.4),
    Flow("paperclip-owl", VISION, 0.3, 0.15),
    Flow("paperclip-owl", EMBED, 0.3),
)


class LiveTraffic:
    """Sends, on a thread of its own, for as long as its `with` block lasts."""

    def __init__(self, port: int, keys: Mapping[str, str]) -> None:
        self._port, self._keys, self._random = port, keys, Random(0)
        # How many times its usual rate a flow sends. Replace it whole: another thread reads it.
        self.surges: Mapping[Flow, float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._send()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    async def _send(self) -> None:
        client, random, then = Client(self._port), self._random, time.monotonic()
        asked: set[asyncio.Task[object]] = set()
        # Each flow sends when it has earned a request. Its gaps vary, but less than Poisson's
        # would, which in so small a pool would be incidents of their own.
        earned = {flow: random.random() for flow in FLOWS}
        while not self._stopped.is_set():
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            elapsed, then = min(now - then, 1), now
            for flow in FLOWS:
                earned[flow] += elapsed * flow.requests_a_second * self.surges.get(flow, 1)
                while earned[flow] >= 1:
                    earned[flow] -= random.uniform(0.3, 1.7)
                    if len(asked) < _MOST_OPEN:
                        asked.add(task := asyncio.create_task(client.ask(self._request(flow))))
                        task.add_done_callback(asked.discard)
        client.close()

    def _request(self, flow: Flow) -> bytes:
        random, key = self._random, self._keys[flow.tenant]
        shared = round(_PROMPT_WORDS * flow.shared_prefix)
        own = round((_PROMPT_WORDS - shared) * random.uniform(0.5, 1.5))
        prompt = " ".join(random.choices(_WORDS, k=own))
        if flow.model == EMBED:
            return post("/v1/embeddings", key, {"model": EMBED, "input": prompt})
        opening = " ".join(Random(flow.tenant).choices(_WORDS, k=shared))
        messages = [{"role": "system", "content": opening}] * bool(shared)
        body = {
            "model": flow.model,
            "messages": [*messages, {"role": "user", "content": prompt}],
            "max_tokens": round(_OUTPUT_TOKENS * random.uniform(0.5, 1.5)),
            "stream": True,
        }
        return post("/v1/chat/completions", key, body)
