"""Fairness, goodput, memory and an engine's death, on a live box with simulated engines.

    python -m bench.live_overload [--only PART] [--stretch 1] [--seed N] [--json]

The gateway, its desk, the controller and the engines are real processes, and time is real.
"""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from statistics import mean
from typing import Any, NamedTuple

import uvloop

from appliance.benchmark.client import Answer, Shot, open_loop, post
from appliance.benchmark.cost import memory_mib
from appliance.benchmark.figures import Figure, quantile, report
from appliance.simulator import faults
from bench.live_box import MODEL, UNCAPPED, fixed_box

# A pool this small is overloaded tenfold by traffic that two cores can carry.
ENGINES, SLOTS = 4, 8
OUTPUT_TOKENS = (25, 75)
PROMPT = "Please tell me more about the weather in the north of the country. " * 8
LIGHT_RATE = 4.0
SLO_SECONDS = 1.0
# A queue is a burst for its first 5 s, and takes a few more to shrink to its overload length.
SETTLING_SECONDS = 9.0
FLAT_GROWTH = 0.02


class Flow(NamedTuple):
    tenant: Any
    # Requests a second, arriving at random.
    rate: float


class Run(NamedTuple):
    # For each flow.
    answers: list[list[Answer]]
    # The part of the run that counts.
    since: float
    until: float

    def counted(self, flow: int = 0) -> list[Answer]:
        """Whole answers that began in the part that counts."""
        answers = self.answers[flow]
        return [a for a in answers if a.whole and self.since <= a.sent_at + a.wait < self.until]

    def tokens_a_second(self, within: float = float("inf")) -> float:
        timely = (answer for answer in self.counted() if answer.wait <= within)
        return sum(usage(a)["completion_tokens"] for a in timely) / (self.until - self.since)


def usage(answer: Answer) -> dict[str, int]:
    counts: dict[str, int] = answer.events()[-1]["usage"]
    return counts


@dataclass
class Bench:
    box: Any
    random: Random
    stretch: float

    def tenant(self, **terms: object) -> Any:
        return self.box.tenant(credit="10000", **UNCAPPED, **terms)

    def offer(
        self,
        *flows: Flow,
        seconds: float,
        settling: float = 0,
        meanwhile: Callable[[float], None] = lambda seconds: None,
    ) -> Run:
        """`meanwhile` is called in a thread as the part that counts begins, with its length."""
        seconds *= self.stretch
        plans = [list(self._shots(flow, settling + seconds)) for flow in flows]
        start = time.monotonic()

        async def aside() -> None:
            await asyncio.sleep(settling)
            await asyncio.to_thread(meanwhile, seconds)

        async def everything() -> list[list[Answer]]:
            sending = asyncio.gather(*(open_loop(self.box.port, plan, start) for plan in plans))
            await aside()
            return await sending

        return Run(uvloop.run(everything()), start + settling, start + settling + seconds)

    @cached_property
    def capacity(self) -> float:
        """Requests a second that the pool serves when it is never short of work."""
        run = self.offer(Flow(self.tenant(), 2 * ENGINES * SLOTS), seconds=6, settling=2)
        return run.tokens_a_second() / mean(OUTPUT_TOKENS)

    def _shots(self, flow: Flow, seconds: float) -> Iterator[Shot]:
        at = 0.0
        while (at := at + self.random.expovariate(flow.rate)) < seconds:
            body = {
                "model": MODEL,
                "messages": [{"role": "user", "content": f"{at:.6f} {PROMPT}"}],
                "max_tokens": self.random.randint(*OUTPUT_TOKENS),
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            yield Shot(at, post("/v1/chat/completions", flow.tenant.key, body))


def p99(answers: list[Answer]) -> float:
    return quantile([answer.wait for answer in answers if answer.whole], 0.99)


def refused(answers: list[Answer]) -> str:
    return f"{sum(not answer.whole for answer in answers)} of {len(answers)}"


def light_beside_heavy(bench: Bench) -> Iterator[Figure]:
    light, heavy = Flow(bench.tenant(), LIGHT_RATE), Flow(bench.tenant(), 10 * bench.capacity)
    alone = p99(bench.offer(light, seconds=15).answers[0])
    lights, heavies = bench.offer(light, heavy, seconds=25).answers
    turnover = mean(a.ended_at - a.sent_at - a.wait for a in heavies if a.whole)
    quick = quantile([a.ended_at - a.sent_at for a in heavies if a.status == 503], 0.5)
    yield Figure("heavy tenant at 10x, refused", f"{refused(heavies)}, p50 {1000 * quick:.1f} ms")
    yield Figure("light tenant, refused", refused(lights), "none", all(a.whole for a in lights))
    most = 2 * alone + turnover
    yield Figure(
        "light tenant, p99 first token",
        f"{p99(lights):.3f} s",
        f"2 x {alone:.3f} s alone + {turnover:.3f} s turnover = {most:.3f} s",
        p99(lights) <= most,
    )
    # Within one tenant the order is that of arrival.
    lights, _ = bench.offer(Flow(heavy.tenant, LIGHT_RATE), heavy, seconds=15).answers
    value = f"{refused(lights)} refused, p99 first token {p99(lights):.3f} s"
    yield Figure("light traffic, first come first served", value)


def weights(bench: Bench) -> Iterator[Figure]:
    flows = [Flow(bench.tenant(weight=weight), 2 * bench.capacity) for weight in (1, 3)]
    run = bench.offer(*flows, seconds=25, settling=3)
    one, three = (
        sum(u["prompt_tokens"] + 2 * u["completion_tokens"] for u in map(usage, run.counted(flow)))
        for flow in (0, 1)
    )
    ratio = three / one
    yield Figure("service at weights 1:3", f"1:{ratio:.3f}", "within 5%", abs(ratio / 3 - 1) < 0.05)


def goodput(bench: Bench) -> Iterator[Figure]:
    tenant, root = bench.tenant(), bench.box.desk()["gateway_pid"]
    memory = []

    def watch_memory(seconds: float) -> None:
        for _ in range(4):
            memory.append(memory_mib(root, "RssAnon"))
            time.sleep(seconds / 4)
        memory.append(memory_mib(root, "RssAnon"))

    by_load = {}
    for load in (0.8, 1.0):
        run = bench.offer(Flow(tenant, load * bench.capacity), seconds=10, settling=2)
        by_load[load] = run.tokens_a_second(SLO_SECONDS)
    flood = Flow(tenant, 3 * bench.capacity)
    run = bench.offer(flood, seconds=40, settling=SETTLING_SECONDS, meanwhile=watch_memory)
    by_load[3.0] = run.tokens_a_second(SLO_SECONDS)
    each = ", ".join(f"{tokens:.0f} at {load:g}x" for load, tokens in by_load.items())
    yield Figure(f"tokens a second that began within {SLO_SECONDS:g} s", each)
    # No load can give more goodput than all that a full pool serves, late or not.
    share = by_load[3.0] / max(*by_load.values(), run.tokens_a_second())
    yield Figure("goodput at 3x", f"{share:.1%} of the peak", "90% or more", share >= 0.9)
    growth = memory[-1] / memory[0] - 1
    yield Figure(
        f"gateway memory over {run.until - run.since:.0f} s at 3x",
        f"{', '.join(f'{mib:.1f}' for mib in memory)} MiB, {growth:+.1%}",
        f"grows under {FLAT_GROWTH:.0%}",
        growth < FLAT_GROWTH,
    )


def engine_death(bench: Bench) -> Iterator[Figure]:
    box, tenant = bench.box, bench.tenant()
    flow, victim = Flow(tenant, 0.7 * bench.capacity), box.engines()[0]
    on_it: set[str] = set()

    def kill(_: float) -> None:
        # So that it dies with requests that have not begun, as well as with those that have.
        faults.inject(Path(victim["address"]), first_token_delay=60, pause_after_tokens=1)
        time.sleep(0.6)
        rows = box.query("SELECT id FROM open_requests WHERE engine_id = ?", victim["id"])
        os.killpg(victim["pid"], signal.SIGKILL)
        on_it.update(row["id"] for row in rows)

    [answers] = bench.offer(flow, seconds=6, settling=3, meanwhile=kill).answers
    engine_of = {record["id"]: record["engine_id"] for record in tenant.records()}
    failed = [answer for answer in answers if not answer.whole]
    begun = [a for a in failed if a.first_token_at and engine_of.get(a.request_id) == victim["id"]]
    told = [a for a in begun if a.complete and "error" in a.events()[-1]]
    moved = [
        a for a in answers if a.request_id in on_it and engine_of[a.request_id] != victim["id"]
    ]
    yield Figure(
        f"one of {ENGINES} engines killed",
        f"{len(answers)} sent, {len(on_it)} on it, {len(moved)} of them served elsewhere",
    )
    value = f"{len(begun)}, {len(told)} with an error event"
    yield Figure("begun on it, and failed", value, "each has one", 0 < len(begun) == len(told))
    others = len(failed) - len(begun)
    yield Figure("other failures", str(others), "none", others == 0)


PARTS = {part.__name__: part for part in (light_beside_heavy, weights, goodput, engine_death)}


def measure(bench: Bench, only: str | None) -> Iterator[Figure]:
    yield Figure("capacity", f"{bench.capacity:.1f} requests a second")
    for name, part in PARTS.items():
        if only in (None, name):
            yield from part(bench)
    bench.box.assert_books_balance()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--stretch", type=float, default=1, help="run each part this much longer")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not 1 <= arguments.stretch <= 30:
        parser.error("--stretch must be from 1 to 30")
    title = f"A live box of {ENGINES} simulated engines with {SLOTS} slots each"
    with fixed_box(ENGINES, settings="[gateway]\nworkers = 2\n", max_sequences=SLOTS) as box:
        bench = Bench(box, Random(arguments.seed), arguments.stretch)
        return report(title, measure(bench, arguments.only), as_json=arguments.json)


if __name__ == "__main__":
    sys.exit(main())
