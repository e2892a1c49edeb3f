"""The workloads, and what is measured under each of them."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import msgspec
import uvloop

from appliance.benchmark.client import Address, Answer, Shot, closed_loop, open_loop, post
from appliance.benchmark.cost import cpu_seconds, memory_mib
from appliance.benchmark.figures import quantile
from appliance.benchmark.mock_engine import expected_text

_CHAT = "/v1/chat/completions"
_WORDS = "the of and to in is that for it as with was on be by at this have from or one had".split()  # noqa: SIM905
_AGENT_TURNS, _AGENT_TOOLS, _AGENTS_A_SECOND = 200, 30, 4


class Load(NamedTuple):
    requests: int
    at_once: int
    tokens: int
    prompt_words: int = 50
    # More fields of the request.
    fields: dict[str, Any] = {}  # noqa: RUF012

    def of(self, streams: int) -> "Load":
        return self._replace(requests=streams, at_once=streams)


WARM_UP = Load(100, 8, tokens=2, prompt_words=500)
STEADY = Load(200, 200, tokens=200)
CROWDED = Load(1000, 1000, tokens=600)
NOT_STREAMED = Load(200, 200, tokens=200, fields={"stream": False, "stream_options": None})
SHORT = Load(1500, 8, tokens=1, prompt_words=500)
LONE = Load(200, 1, tokens=1, prompt_words=500)
BESIDE_AGENTS = Load(100, 100, tokens=300)
# The mock engine takes `seed` for the gap between tokens, in ms.
HELD_OPEN = Load(10_000, 10_000, tokens=10, fields={"seed": 4000})


@dataclass
class Subject:
    """Something that answers chats: a gateway, a peer, or the engine itself."""

    address: Address
    pid: int
    key: str
    model: str
    # A real model's words cannot be foretold, so only the end of its answers is checked.
    is_mocked: bool = True
    sent: int = 0
    # The request id and the output tokens of each answer that was whole.
    whole: list[tuple[str, int]] = field(default_factory=list)

    def drive(self, load: Load) -> list[Answer]:
        answers = uvloop.run(self._users(load))
        self._check(answers, load.tokens)
        return answers

    def cpu_us_a_token(self, load: Load) -> float:
        before, checked = cpu_seconds(self.pid), len(self.whole)
        self.drive(load)
        tokens = sum(tokens for _, tokens in self.whole[checked:])
        return 1e6 * (cpu_seconds(self.pid) - before) / max(tokens, 1)

    def first_token_ms(self, load: Load = LONE) -> float:
        return 1000 * median(answer.wait for answer in self.drive(load))

    def cpu_us_a_refusal(self, key: str, status: int, load: Load = SHORT) -> float:
        request = post(_CHAT, key, self._body(load))
        self._check([a for a in uvloop.run(closed_loop(self.address, request, 2, 1)) if a.whole], 1)
        before = cpu_seconds(self.pid)
        answers = uvloop.run(closed_loop(self.address, request, 3 * load.requests, load.at_once))
        refused = sum(answer.status == status for answer in answers)
        self._check([answer for answer in answers if answer.status != status], load.tokens)
        return 1e6 * (cpu_seconds(self.pid) - before) / max(refused, 1)

    def gap_p99_ms(self, agent_tokens: int, load: Load = BESIDE_AGENTS) -> float:
        """Between pieces of steady streams, while prompts of this size arrive (0: none)."""
        count = load.tokens // 50 * _AGENTS_A_SECOND if agent_tokens else 0
        shots = [
            Shot(0.5 + n / _AGENTS_A_SECOND, post(_CHAT, self.key, self._agent(agent_tokens)))
            for n in range(count)
        ]

        async def both() -> tuple[list[Answer], list[Answer]]:
            agents = open_loop(self.address, shots, time.monotonic())
            return await asyncio.gather(self._users(load, keeps_arrivals=True), agents)

        steady, agents = uvloop.run(both())
        self._check(steady, load.tokens)
        self._check(agents, 1)
        gaps = [b - a for answer in steady for a, b in pairwise(answer.arrivals or ())]
        return 1000 * quantile(gaps, 0.99)

    def kb_an_open_stream(self, load: Load = HELD_OPEN) -> tuple[float, int]:
        """With the most streams that were open at one time."""
        before = memory_mib(self.pid, "VmRSS")
        answers = self.drive(load)
        first_end = min(answer.ended_at for answer in answers)
        together = sum(answer.sent_at + answer.wait < first_end for answer in answers)
        return (memory_mib(self.pid, "VmHWM") - before) * 2**20 / 1000 / max(together, 1), together

    async def _users(self, load: Load, *, keeps_arrivals: bool = False) -> list[Answer]:
        request = post(_CHAT, self.key, self._body(load))
        return await closed_loop(
            self.address, request, load.requests, load.at_once, keeps_arrivals=keeps_arrivals
        )

    def _body(self, load: Load) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": " ".join(["the"] * load.prompt_words)}],
            "max_tokens": load.tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return {name: value for name, value in (body | load.fields).items() if value is not None}

    def _agent(self, tokens: int) -> dict[str, Any]:
        """A conversation that the gateway has not seen."""
        turns = [
            " ".join(random.choices(_WORDS, k=tokens // _AGENT_TURNS)) for _ in range(_AGENT_TURNS)
        ]
        roles = ("assistant", "user")
        messages = [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns, 1)]
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        tools = [
            {"type": "function", "function": {"name": f"tool{n}", "parameters": schema}}
            for n in range(_AGENT_TOOLS)
        ]
        return self._body(Load(1, 1, 1, fields={"messages": messages[:-1], "tools": tools}))

    def _check(self, answers: list[Answer], tokens: int) -> None:
        self.sent += len(answers)
        wanted = expected_text(tokens)
        for answer in answers:
            if (told := _told(answer)) and (told[0] == wanted or not self.is_mocked):
                self.whole.append((answer.request_id, tokens if self.is_mocked else told[1]))


def _told(answer: Answer) -> tuple[str, int] | None:
    """The text and the output tokens of an answer that ended as it should."""
    if answer.whole:
        events, part = answer.events(), "delta"
    elif answer.complete and answer.status == 200 and answer.body.startswith(b"{"):
        events, part = [msgspec.json.decode(answer.body)], "message"
    else:
        return None
    text = "".join([c[part].get("content") or "" for e in events for c in e.get("choices", ())])
    return text, (events[-1].get("usage") or {}).get("completion_tokens", 0)
