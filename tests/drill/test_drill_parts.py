"""The drill's client, its clock and its traffic."""

import asyncio
import os
import subprocess
import sys
import time
from itertools import islice

import pytest

from appliance.benchmark.client import Answer, Client
from bench.drill import wire
from bench.drill.injected_clock import InjectedClock
from bench.drill.shapes import shapes

TEXT = b'data: {"choices":[{"delta":{"content":" The river."}}]}\n\n'
FAILURE = b'data: {"error":{"code":"engine_failed"}}\n\n'


@pytest.mark.parametrize(
    ("body", "complete", "reading"),
    [
        (TEXT + b"data: [DONE]\n\n", True, ("whole", "", 3)),
        (TEXT + FAILURE, True, ("error", "engine_failed", 3)),
        (TEXT, True, ("silent", "", 3)),
        (TEXT + TEXT[:30], False, ("cut", "", 3)),
    ],
)
def test_how_a_stream_ended(body, complete, reading):
    answer = Answer(0, status=200, body=bytearray(body), complete=complete)
    assert wire.read(answer, streamed=True)[:3] == reading


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", [wire.CHAT, wire.COMPLETIONS, wire.RESPONSES, wire.MESSAGES])
def test_the_client_reads_the_usage_that_was_billed(sim_box, route, streamed):
    tenant = sim_box.tenant(always_usage=True)
    body = wire.body_for(route, "sim-chat", "Name a river.", 12) | {"stream": streamed}

    async def ask():
        client = Client(sim_box.port)
        answer = await client.ask(wire.http("POST", route, tenant.key, body))
        client.close()
        return wire.read(answer, streamed=streamed)

    reading = asyncio.run(ask())
    [record] = tenant.records()
    assert (reading.ending, reading.tokens) == ("whole", 12)
    assert reading.usage._asdict() == {name: record[name] for name in reading.usage._fields}


def test_the_injected_clock_steps_a_running_process_and_no_other(tmp_path):
    clock, year = InjectedClock(tmp_path / "offset"), 365 * 86_400
    script = "from appliance import clock\nwhile input(): print(clock.now() / 1e6, flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | clock.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as child:
        for years in (0, 2, -1):
            clock.set_ahead(years * year)
            child.stdin.write(b"now\n")
            assert round((float(child.stdout.readline()) - time.time()) / year) == years
        child.stdin.write(b"\n")


def test_without_traces_the_traffic_is_seeded_and_has_conversations(tmp_path):
    first, again, other = (list(islice(shapes(tmp_path, seed)[1], 2000)) for seed in (1, 1, 2))
    assert first == again != other
    assert 0.8 < sum(shape.gap for shape in first) / len(first) < 1.2
    assert 500 < len({shape.conversation for shape in first}) < 1800
    assert max(shape.output_tokens for shape in first) > 100
