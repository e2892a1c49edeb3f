"""The engine's routes: vLLM's that the appliance uses, and two of the simulator's own."""

import asyncio
import os
import time
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import msgspec

from appliance.errors import Invalid
from appliance.simulator.engine.embeddings import EmbeddingRequest
from appliance.simulator.engine.generation import Generator
from appliance.simulator.engine.http import Connection, Request
from appliance.simulator.engine.metrics import Metrics
from appliance.simulator.engine.refusals import Refusal, internal_error, malformed
from appliance.simulator.engine.requests import ChatRequest, CompletionRequest, Sampling, parse
from appliance.simulator.engine.runner import Runner
from appliance.simulator.faults import FAULTS_ROUTE, REQUESTS_ROUTE, Faults, Received, changed

_RECORDED_REQUESTS = 32
_GENERATING: dict[str, type[Sampling]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
_POOLING: dict[str, type[Sampling]] = {"/v1/embeddings": EmbeddingRequest}
_encode = msgspec.json.encode


class Routes:
    def __init__(
        self,
        model: str,
        context_length: int,
        folder: Path,
        generator: Generator,
        runner: Runner,
        metrics: Metrics,
        *,
        pooling: bool,
    ) -> None:
        self._context_length = context_length
        self._generator = generator
        self._runner = runner
        self._metrics = metrics
        self._start_faults = runner.faults
        self._received: deque[Received] = deque(maxlen=_RECORDED_REQUESTS)
        adapters = generator.adapters

        def models() -> bytes:
            return _model_list({model: str(folder), **adapters.paths}, context_length)

        self._table: dict[tuple[str, str], Callable[[Connection, Request], None]] = {
            ("POST", "/tokenize"): self._tokenize,
            ("GET", "/v1/models"): lambda c, _: c.respond(200, models()),
            ("GET", "/version"): lambda c, _: c.respond(200, b'{"version":"0.35.0"}'),
            ("GET", "/health"): lambda c, _: c.respond(200),
            ("GET", "/health_generate"): self._health_generate,
            ("GET", "/metrics"): self._scrape,
            ("POST", FAULTS_ROUTE): self._change_faults,
            ("DELETE", FAULTS_ROUTE): lambda c, _: self._set_faults(c, self._start_faults),
            ("GET", REQUESTS_ROUTE): lambda c, _: c.respond(200, _encode(list(self._received))),
        }
        for path, shape in (_POOLING if pooling else _GENERATING).items():
            self._table["POST", path] = partial(self._generate, shape=shape)
        if adapters.enabled:
            self._table |= {
                ("POST", "/v1/load_lora_adapter"): lambda c, r: c.respond(
                    200, adapters.load(r.body)
                ),
                ("POST", "/v1/unload_lora_adapter"): lambda c, r: c.respond(
                    200, adapters.unload(r.body)
                ),
            }

    def handle(self, connection: Connection, request: Request) -> None:
        route = self._table.get((request.method, request.target.partition("?")[0]))
        if route is None:
            connection.respond(404, b'{"detail":"Not Found"}')
            return
        try:
            route(connection, request)
        except Refusal as refusal:
            connection.respond(refusal.status, refusal.body)
        except Exception as error:
            # The place and the type only: an exception's text can quote the request.
            print(*traceback.format_tb(error.__traceback__), type(error).__name__, flush=True)
            connection.respond(500, internal_error().body)

    def _generate(self, connection: Connection, request: Request, shape: type[Sampling]) -> None:
        if self._runner.stopped:
            raise Refusal("cannot schedule new futures after shutdown", status=500)
        faults = self._runner.faults
        if faults.record_requests:
            self._received.append(Received(request.target, request.headers, _parsed(request.body)))
        if faults.crash_marker and faults.crash_marker in str(_parsed(request.body)):
            self._crash(connection, request, shape)
        self._generator.generate(connection, request, shape)

    def _crash(self, connection: Connection, request: Request, shape: type[Sampling]) -> None:
        """As when vLLM's core dies: the request was accepted, and fails with all the others."""
        self._generator.generate(connection, request, shape)
        self._runner.fail_all()
        print("ERROR EngineCore encountered a fatal error (simulated).", flush=True)
        os._exit(1)

    def _tokenize(self, connection: Connection, request: Request) -> None:
        document = _parsed(request.body)
        is_chat = isinstance(document, dict) and "messages" in document
        shape: type[Sampling] = ChatRequest if is_chat else CompletionRequest
        tokens = self._generator.prompts(parse(request.body, shape))[0]
        answer = {"count": len(tokens), "max_model_len": self._context_length, "tokens": tokens}
        connection.respond(200, _encode(answer | {"token_strs": None}))

    def _health_generate(self, connection: Connection, request: Request) -> None:
        given = parse_qs(request.target.partition("?")[2]).get("timeout_s", ["20"])[0]
        try:
            timeout = float(given)
        except ValueError:
            raise malformed("query.timeout_s", "Input should be a number", given) from None
        self._probe(connection, timeout, time.monotonic() + timeout)

    def _probe(self, connection: Connection, timeout: float, deadline: float) -> None:
        if not (self._runner.faults.pause or self._runner.stopped):
            connection.respond(200)
        elif time.monotonic() < deadline:
            loop = asyncio.get_running_loop()
            again = loop.call_later(0.02, self._probe, connection, timeout, deadline)
            connection.on_abort = again.cancel
        else:
            answer = {
                "status": "not_ready",
                "reason": "probe_timeout",
                "message": f"Health check timed out after {timeout:g}s (engine ranks: [0])",
                "engine_ranks": [0],
                "timeout_s": timeout,
            }
            connection.respond(503, _encode(answer))

    def _scrape(self, connection: Connection, _: Request) -> None:
        text = self._metrics.render(self._runner.faults)
        connection.respond(200, text, b"text/plain; version=0.0.4; charset=utf-8")

    def _change_faults(self, connection: Connection, request: Request) -> None:
        try:
            changes = msgspec.json.decode(request.body, type=dict[str, Any])
            faults = changed(self._runner.faults, changes)
        except (Invalid, msgspec.DecodeError) as error:
            raise Refusal(str(error)) from None
        self._set_faults(connection, faults)

    def _set_faults(self, connection: Connection, faults: Faults) -> None:
        if not faults.record_requests:
            self._received.clear()
        self._runner.set_faults(faults)
        connection.respond(200, _encode(faults))


def _parsed(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return body.decode(errors="replace")


def _model_list(roots: dict[str, str], context_length: int) -> bytes:
    """The model, and then its adapters."""
    base = next(iter(roots))
    entries: list[dict[str, object]] = [
        {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": root,
            "parent": None if name == base else base,
            "max_model_len": context_length,
            "permission": [],
        }
        for name, root in roots.items()
    ]
    return _encode({"object": "list", "data": entries})
