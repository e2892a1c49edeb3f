"""Generates a month of requests, and plays them through slots so that waits and loads agree."""

import heapq
import math
import uuid
from collections import Counter
from dataclasses import dataclass, field
from random import Random
from typing import Any

from appliance.clock import DAY, HOUR, MINUTE, SECOND, Micros
from appliance.demo import story
from appliance.demo.story import SLOTS, Company, Habit
from appliance.simulator.models import CHAT, EMBED, VISION

_GPUS = {CHAT: (0, 1, 2, 3, 4), VISION: (5, 6), EMBED: (7,)}
_COLD_START = 140 * SECOND
_LONGEST_WAIT = 25 * SECOND
_BLOCK_TOKENS = 16
_LONGEST_PROMPT, _LONGEST_OUTPUT = 24_000, 8192
# Microseconds for a token of the prompt, and for one of the output.
_SPEEDS = {story.OLD_VERSION: (42, 31_000), story.NEW_VERSION: (34, 25_000)}
_OTHER_SPEED = (55, 21_000)


@dataclass(frozen=True)
class Deployment:
    """A version of a model, in its pool, for a time."""

    model: str
    version: str
    model_id: int
    pool_id: int
    since: Micros
    until: Micros


@dataclass
class Run:
    """An engine."""

    id: int
    deployment: Deployment
    gpu: int
    started_at: Micros
    ready_at: Micros
    # It ends when its last request does.
    ended_at: Micros
    draining_at: Micros | None = None


@dataclass
class Month:
    start: Micros
    now: Micros
    # As `load_history` takes them, but with `tenant` for the tenant's, key's and price's ids.
    requests: list[dict[str, Any]] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    # By minute, tenant, pool and code.
    refusals: Counter[tuple[Micros, str, int, str]] = field(default_factory=Counter)

    @property
    def fault(self) -> range:
        """When the chat model's first GPU overheats: the busy part of a working day."""
        day = self.start // DAY + story.FAULT_DAY
        day -= max(0, (day + 3) % 7 - 4)
        return range(day * DAY + 14 * HOUR, day * DAY + 14 * HOUR + story.FAULT_LASTS)


def generate(deployments: list[Deployment], start: Micros, now: Micros, seed: int) -> Month:
    month, random = Month(start, now), Random(seed)
    for deployment in deployments:
        _Pool(month, deployment, random).play()
    month.requests.sort(key=lambda request: request["admitted_at"] + request["duration_us"])
    return month


class _Pool:
    def __init__(self, month: Month, deployment: Deployment, random: Random) -> None:
        self._month, self._deployment, self._random = month, deployment, random
        self._fault = month.fault
        self._prefill_us, self._decode_us = _SPEEDS.get(deployment.version, _OTHER_SPEED)
        self._users = [
            (company, habit)
            for company in story.COMPANIES
            for habit in company.habits
            if habit.model == deployment.model
        ]
        self._running: list[Run] = []
        # A heap of when each slot is free, and its engine's place in `_running`.
        self._slots: list[tuple[Micros, int]] = []

    def play(self) -> None:
        since, until, random = self._deployment.since, self._deployment.until, self._random
        moods: list[float] = []
        for hour in range(since, until, HOUR):
            if not moods or hour % DAY == 0:
                moods = [random.lognormvariate(0, 0.1) for _ in self._users]
            rates = [
                mood * habit.requests_a_day / DAY * company.rate(self._month.start, hour)
                for mood, (company, habit) in zip(moods, self._users, strict=True)
            ]
            self._scale(hour, rates)
            at, end = hour, min(hour + HOUR, until)
            while (at := at + round(random.expovariate(sum(rates)))) < end:
                self._serve(at, *random.choices(self._users, rates)[0])
            for rate, (company, _) in zip(rates, self._users, strict=True):
                if rate and random.random() < company.hammers:
                    self._hammer(company, hour, end)
        self._resize(until, 0)

    def _scale(self, at: Micros, rates: list[float]) -> None:
        load = sum(
            rate * habit.output_tokens * 1.2 * self._decode_us
            for rate, (_, habit) in zip(rates, self._users, strict=True)
        )
        wanted = math.ceil((load + 2.6 * math.sqrt(load) + 0.9) / SLOTS)
        self._resize(at, min(wanted, len(_GPUS[self._deployment.model])))

    def _resize(self, at: Micros, engines: int) -> None:
        month, deployment = self._month, self._deployment
        while len(self._running) > engines:
            run = self._running.pop()
            run.draining_at, run.ended_at = at, max(at, run.ended_at)
            self._slots = sorted(slot for slot in self._slots if slot[1] < len(self._running))
        for place in range(len(self._running), engines):
            gpu = _GPUS[deployment.model][place]
            started = at if at == deployment.since else at - _COLD_START
            # A GPU is held by one engine at a time, also across a change of version.
            started = max([started, *(run.ended_at for run in month.runs if run.gpu == gpu)])
            ready = max(at, started)
            run = Run(len(month.runs) + 1, deployment, gpu, started, ready, ready)
            month.runs.append(run)
            self._running.append(run)
            for _ in range(SLOTS):
                heapq.heappush(self._slots, (ready, place))

    def _hammer(self, company: Company, hour: Micros, end: Micros) -> None:
        first = hour + self._random.randrange(55) * MINUTE
        for minute in range(first, min(first + 2 * MINUTE, end - MINUTE), MINUTE):
            count = round(self._random.lognormvariate(3, 0.6))
            self._refuse(minute, company, "rpm_limit", max(1, count))

    def _refuse(self, at: Micros, company: Company, code: str, count: int = 1) -> None:
        minute = at - at % MINUTE
        self._month.refusals[minute, company.name, self._deployment.pool_id, code] += count

    def _serve(self, at: Micros, company: Company, habit: Habit) -> None:
        random, deployment = self._random, self._deployment
        free_at, place = self._slots[0]
        if free_at - at > _LONGEST_WAIT:
            self._refuse(at, company, "pool_saturated")
            return
        run = self._running[place]
        request = self._answer(at, company, habit, run, max(0, free_at - at))
        if (end := at + request["duration_us"]) >= self._month.now:
            return
        heapq.heapreplace(self._slots, (end, place))
        run.ended_at = max(run.ended_at, end)
        bits = at // 1000 << 80 | 7 << 76 | 2 << 62 | random.getrandbits(62)
        request |= {
            "id": str(uuid.UUID(int=bits)),
            "tenant": company.name,
            "tier": company.tier,
            "model": deployment.model,
            "model_id": deployment.model_id,
            "pool_id": deployment.pool_id,
            "engine_id": run.id,
            "admitted_at": at,
        }
        self._month.requests.append(request)

    def _answer(
        self, at: Micros, company: Company, habit: Habit, run: Run, wait: Micros
    ) -> dict[str, Any]:
        random = self._random
        wait += round(random.lognormvariate(6.2, 0.5))
        prompt = min(_LONGEST_PROMPT, round(habit.prompt_tokens * random.lognormvariate(0, 0.45)))
        if habit.model == EMBED:
            return {
                "endpoint": "/v1/embeddings",
                "streamed": False,
                "finish_reason": None,
                "prompt_tokens": min(prompt, 8192),
                "completion_tokens": 0,
                "queue_us": wait,
                "duration_us": wait + 9000 + prompt * 11,
            }
        # A new engine's cache is empty.
        is_warm = random.random() < (0.93 if at - run.ready_at > 20 * MINUTE else 0.5)
        shared = prompt * habit.shared_prefix * random.uniform(0.85, 1.05) * is_warm
        cached = int(shared) // _BLOCK_TOKENS * _BLOCK_TOKENS
        output = min(_LONGEST_OUTPUT, round(habit.output_tokens * random.lognormvariate(0, 0.6)))
        is_hot = run.gpu == 0 and at in self._fault
        pace = random.lognormvariate(0, 0.13) * (2.6 if is_hot else 1)
        first = wait + round((45_000 + (prompt - cached) * self._prefill_us) * pace)
        ending: dict[str, Any] = {"finish_reason": "length"} if output == _LONGEST_OUTPUT else {}
        if random.random() < (0.4 if is_hot else 0.0006):
            ending = {"outcome": "engine_failed", "status": 502, "error_code": "engine_failed"}
        elif random.random() < company.leaves_early:
            ending = {"outcome": "client_left", "status": 499}
        if "outcome" in ending:
            output, ending["finish_reason"] = round(output * random.uniform(0.02, 0.5)), None
        return ending | {
            "endpoint": "/v1/chat/completions",
            "prompt_tokens": prompt,
            "cached_tokens": cached,
            "completion_tokens": max(1, output),
            "queue_us": wait,
            "first_token_us": first,
            "duration_us": first + round(output * self._decode_us * pace),
        }
