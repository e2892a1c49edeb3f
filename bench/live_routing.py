"""Prefix hit rate and balance of a Mooncake trace under one key, on a live simulated box.

    python -m bench.live_routing mooncake_conversation_trace.jsonl [--json]

Everything is half size: a block of the trace is 256 token ids, each engine caches 1,400 of them,
and answers are half as long. Arrivals and engines are sped up alike, so the load is the trace's.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from appliance.admission.prefixes import BLOCK_TOKENS
from appliance.benchmark.client import Shot, open_loop, post
from appliance.benchmark.figures import Figure, report
from appliance.errors import TokenboothError
from appliance.simulator.engine.__main__ import KV_BYTES_A_TOKEN
from appliance.simulator.faults import Faults
from appliance.simulator.traces import TRACE_BLOCK_TOKENS, TraceRequest, read_trace
from bench.live_box import MODEL, UNCAPPED, fixed_box
from bench.routing import BLOCKS_AN_ENGINE, ENGINES, lru_hits

# The router's own block is the smallest in which it can still tell the trace's blocks apart.
SCALE = BLOCK_TOKENS / TRACE_BLOCK_TOKENS
CONTEXT = 65_536

_FILLER = b"7," * (BLOCK_TOKENS - 3)


def shot(request: TraceRequest, key: str, speed: float) -> Shot:
    """A block's first three tokens spell its id. One more token ends the prompt, since an engine
    always computes the last."""
    blocks = (b"%d,%d,%d,%b" % (b >> 20, b >> 10 & 1023, b & 1023, _FILLER) for b in request.blocks)
    body = {
        "model": MODEL,
        "prompt": msgspec.Raw(b"[%b7]" % b"".join(blocks)),
        "max_tokens": max(1, round(request.output_tokens * SCALE)),
        "stream": False,
    }
    return Shot(request.at / speed, post("/v1/completions", key, body))


def measure(box: Any, trace: list[TraceRequest], speed: float) -> Iterator[Figure]:
    tenant = box.tenant(credit="10000", **UNCAPPED)
    box.inject(tokens_per_second=Faults().tokens_per_second * speed * SCALE)
    shots = (shot(request, tenant.key, speed) for request in trace)
    answers = uvloop.run(open_loop(box.port, shots, time.monotonic()))
    failed = sum(answer.status != 200 for answer in answers)
    yield Figure("refused or failed", f"{failed} of {len(trace)}", "none", not failed)
    # A machine that cannot keep the pace fills the engines, which leaves routing less choice.
    open_at_once = sum(a.ended_at - a.sent_at for a in answers) / (max(trace[-1].at, 1) / speed)
    yield Figure("requests open at once, mean", f"{open_at_once:.0f}")
    hits, prefill = 0, Counter[int]()
    for record in tenant.records():
        hits += record["cached_tokens"] // BLOCK_TOKENS
        prefill[record["engine_id"]] += record["prompt_tokens"] - record["cached_tokens"]
    blocks = sum(len(request.blocks) for request in trace)
    pooled = lru_hits(trace, 1, ENGINES * BLOCKS_AN_ENGINE)
    in_turn = lru_hits(trace, ENGINES, BLOCKS_AN_ENGINE)
    value = f"round robin {in_turn / blocks:.1%}, one pooled cache {pooled / blocks:.1%}"
    yield Figure("block hit rates of plain LRU caches", value)
    value = f"{hits / blocks:.1%}, which is {hits / max(pooled, 1):.1%} of the pooled cache's"
    yield Figure("block hit rate, as billed", value, "90% or more", hits >= 0.9 * pooled)
    busiest = max(prefill.values()) * ENGINES / prefill.total()
    value = f"{busiest:.3f} x the mean"
    yield Figure("prefill work of the busiest engine", value, "1.25 at most", busiest <= 1.25)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=2000, help="how many, from its start")
    parser.add_argument("--speed", type=float, default=5, help="times as fast as recorded")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.requests < 1 or not 1 <= arguments.speed <= 100:
        parser.error("--requests must be 1 or more, and --speed from 1 to 100")
    try:
        trace = read_trace(arguments.trace)[: arguments.requests]
    except TokenboothError as error:
        parser.error(str(error))
    if not any(request.blocks for request in trace):
        parser.error("this trace does not say which prompts share a prefix; give a Mooncake trace")
    title = f"{len(trace)} requests on a live box of {ENGINES} simulated engines"
    cache = BLOCKS_AN_ENGINE * BLOCK_TOKENS * KV_BYTES_A_TOKEN
    with fixed_box(ENGINES, context_length=CONTEXT, kv_cache_bytes=cache) as box:
        return report(title, measure(box, trace, arguments.speed), as_json=arguments.json)


if __name__ == "__main__":
    sys.exit(main())
