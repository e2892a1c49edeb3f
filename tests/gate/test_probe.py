"""How the gate reads an engine's stream."""

import asyncio
import contextlib
import json

import httpx
import pytest

from appliance.registry.gate.probe import CHAT, Probe, joined


@pytest.mark.parametrize("piece_bytes", [1, 1000])
def test_a_token_that_unicode_calls_a_line_break_does_not_end_a_frame(monkeypatch, piece_bytes):
    text = "a\u2028b\u2029c\x85d"
    # vLLM does not escape them.
    frame = json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False)
    body = f"data: {frame}\n\ndata: [DONE]\n\n".encode()

    async def pieces():
        for start in range(0, len(body), piece_bytes):
            yield body[start : start + piece_bytes]

    async def read():
        async with contextlib.aclosing(Probe("unused", "sim-chat", 50)) as probe:
            return await probe.frames(CHAT)

    engine = httpx.MockTransport(lambda _: httpx.Response(200, content=pieces()))
    monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda **_: engine)
    assert joined(asyncio.run(read())).content == text
