"""What a batch that fills a simulated box does to live time to first token.

    python -m bench.batch_impact [--virtual] [--json]

The same live arrivals are sent alone and then beside a batch, in turns, on one live box.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import uvloop

from appliance.admission.tuning import QueueSettings
from appliance.benchmark.client import Shot, open_loop, post
from appliance.benchmark.figures import Figure, quantile, report
from appliance.simulator.faults import Faults
from bench.batch_model import SLOTS, Model, Work, around, live_arrivals
from bench.live_box import MODEL, UNCAPPED, fixed_box
from tests.support.batching import ended, line, submit
from tests.support.waiting import wait_for

SETTINGS = "[batches]\nenabled = true\n"
_COMPLETIONS = "/v1/completions"
_WARM_SECONDS = 5.0


def compare(alone: list[float], beside: list[float], slots_used: float) -> Iterator[Figure]:
    yield Figure(
        "slots in use beside the batch", f"{slots_used:.0%}", "80% or more", slots_used >= 0.8
    )
    for name, share in (("p50", 0.5), ("p99", 0.99)):
        before, after = quantile(alone, share), quantile(beside, share)
        value = (
            f"{before * 1000:.0f} ms alone, {after * 1000:.0f} ms beside: {after / before - 1:+.1%}"
        )
        target = ("under +20%", after < 1.2 * before) if name == "p99" else ()
        yield Figure(f"live first token, {name} of {len(beside)}", value, *target)


def in_virtual_time(work: Work, engines: int, seconds: float) -> Iterator[Figure]:
    alone = Model(work, engines).run(seconds, with_batch=False)
    beside = Model(work, engines).run(seconds, with_batch=True)
    yield from compare(alone.first_tokens, beside.first_tokens, beside.slots_used)
    yield Figure("lines that gave way", str(beside.aborted))
    plain = Model(work, engines, gives_way=False).run(seconds, with_batch=True)
    yield Figure("p99 with priority alone", f"{quantile(plain.first_tokens, 0.99) * 1000:.0f} ms")


def _prompt(random: Random, tokens: int) -> list[int]:
    return [random.randrange(10, 99) for _ in range(tokens)]


def _first_tokens(box: Any, key: str, work: Work, seconds: float) -> list[float]:
    # New prompts each time, or the second turn would find the first in the cache.
    random, shots = Random(), []
    for at, prompt, output in live_arrivals(work, len(box.engines()), seconds + _WARM_SECONDS):
        body = {"prompt": _prompt(random, prompt), "max_tokens": output, "stream": True}
        shots.append(Shot(at, post(_COMPLETIONS, key, {"model": MODEL, **body})))
    answers = uvloop.run(open_loop(box.port, shots, time.monotonic()))
    return [a.wait for a, shot in zip(answers, shots, strict=True) if shot.at > _WARM_SECONDS]


def on_live_box(box: Any, work: Work, seconds: float, turns: int) -> Iterator[Figure]:
    live, client = box.tenant(credit="1000", **UNCAPPED), box.tenant(credit="1000").openai()
    slots, random = SLOTS * len(box.engines()), Random(2)
    lines = [
        line(
            str(number),
            url=_COMPLETIONS,
            prompt=_prompt(random, around(random, work.line_prompt)),
            max_tokens=around(random, work.line_output),
        )
        for number in range(min(50_000, int(slots * (seconds + 60) * 50 / work.line_output)))
    ]
    alone, beside, used, answered = [], [], [], 0
    for _ in range(turns):
        alone += _first_tokens(box, live.key, work, seconds)
        batch = submit(client, b"\n".join(lines), _COMPLETIONS)
        running = "SELECT 1 FROM open_requests WHERE engine_id"
        wait_for(lambda query=running: len(box.query(query)) >= 0.8 * slots, "a full box")
        began, worked = time.time(), _worker_seconds(box)
        beside += _first_tokens(box, live.key, work, seconds)
        lasted = time.time() - began
        busy = (_worker_seconds(box) - worked) / lasted
        batch = ended(box, client, client.batches.cancel(batch.id))
        answered += batch.request_counts.completed
        used.append(_slot_seconds(box, began, began + lasted) / (slots * lasted))
    yield from compare(alone, beside, sum(used) / turns)
    yield Figure("the workers' CPU beside the batch", f"{busy:.0%} of a core")
    aborted = len(box.query("SELECT 1 FROM requests WHERE error_code = 'gave_way'"))
    yield Figure("lines answered, and lines that gave way", f"{answered}, {aborted}")


def _worker_seconds(box: Any) -> float:
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2] for pid in box.worker_pids()]
    return sum(int(ticks) for stat in stats for ticks in stat.split()[11:13]) / 100


def _slot_seconds(box: Any, start: float, end: float) -> float:
    spans = box.query(
        """SELECT (admitted_at + queue_us) / 1e6 AS began, settled_at / 1e6 AS ended
           FROM requests WHERE engine_id"""
    )
    return float(sum(max(0, min(end, s["ended"]) - max(start, s["began"])) for s in spans))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--virtual", action="store_true", help="in virtual time, with no box")
    parser.add_argument("--engines", type=int, default=2, choices=range(1, 9))
    parser.add_argument("--seconds", type=float, help="of each turn: 60, or 600 if virtual")
    parser.add_argument("--turns", type=int, default=2, choices=range(1, 11))
    slower = "slows engines and arrivals alike, for a machine that cannot keep up"
    parser.add_argument("--slower", type=int, default=1, choices=range(1, 11), help=slower)
    for name, usual in Work._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(usual), default=usual)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    work = Work(*(getattr(given, name) for name in Work._fields))
    seconds = given.seconds or (600 if given.virtual else 60)
    if min(work) <= 0 or not 20 <= seconds <= 3600:
        parser.error("rates and sizes must be above 0, and --seconds from 20 to 3600")
    title = f"A batch beside live work, on {given.engines} simulated engines"
    if given.virtual:
        figures = in_virtual_time(work, given.engines, seconds)
        return report(f"{title}, in virtual time", figures, as_json=given.json)
    pace = QueueSettings().batch_prompt_tokens_per_second // given.slower
    settings = f"{SETTINGS}[queue]\nbatch_prompt_tokens_per_second = {pace}\n"
    work = work._replace(live_rate=work.live_rate / given.slower)
    with fixed_box(given.engines, settings=settings) as box:
        box.inject(tokens_per_second=Faults().tokens_per_second / given.slower)
        return report(title, on_live_box(box, work, seconds, given.turns), as_json=given.json)


if __name__ == "__main__":
    sys.exit(main())
