"""Starts and stops as vLLM does, bad habits included. `simulator.command` gives the arguments."""

import argparse
import asyncio
import os
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec
import uvloop

from appliance.errors import TokenboothError
from appliance.registry.counting import PromptCounter
from appliance.registry.manifest import Profile
from appliance.simulator.engine.adapters import Adapters
from appliance.simulator.engine.batcher import Batcher
from appliance.simulator.engine.generation import Generator
from appliance.simulator.engine.http import Connection
from appliance.simulator.engine.kv_cache import BLOCK_TOKENS, blocks_for
from appliance.simulator.engine.metrics import Metrics
from appliance.simulator.engine.routes import Routes
from appliance.simulator.engine.runner import Runner
from appliance.simulator.faults import Faults, StartFailure, start_faults

# About an 8B model on an 80 GB GPU.
KV_BYTES_A_TOKEN = 128 * 2**10
DEFAULT_KV_BYTES = 64 * 2**30
DEFAULT_STEP_TOKENS = 2048

_START_FAILURES: dict[StartFailure, tuple[str, int]] = {
    "out_of_memory": (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB (simulated).",
        1,
    ),
    "bad_flag": ("vllm: error: unrecognized arguments: --simulated-bad-flag", 2),
    "missing_weights": ("RuntimeError: Cannot find any model weights with `{folder}`", 1),
}


def _fail(failure: StartFailure, folder: Path) -> None:
    text, status = _START_FAILURES[failure]
    print(text.format(folder=folder), file=sys.stderr)
    sys.exit(status)


def _load(folder: Path, faults: Faults) -> PromptCounter:
    print(f"INFO Starting to load model {folder} (simulated)...", flush=True)
    time.sleep(faults.start_delay)
    if faults.exit_with:
        _fail(faults.exit_with, folder)
    if not (folder / "tokenizer.json").exists():
        _fail("missing_weights", folder)
    return PromptCounter(folder)


def _batcher(profile: Profile) -> Batcher:
    blocks = (profile.kv_cache_bytes or DEFAULT_KV_BYTES) // KV_BYTES_A_TOKEN // BLOCK_TOKENS
    tokens, context = blocks * BLOCK_TOKENS, profile.context_length
    if blocks < blocks_for(context):
        sys.exit(
            f"ValueError: To serve at least one request with the model's max seq len ({context}), "
            f"more is needed than the available KV cache memory ({tokens} tokens)."
        )
    print(
        f"INFO GPU KV cache size: {tokens:,} tokens, "
        f"Maximum concurrency for {context:,} tokens per request: {tokens / context:.2f}x",
        flush=True,
    )
    step_tokens = profile.max_batched_tokens or DEFAULT_STEP_TOKENS
    return Batcher(profile.max_sequences, tokens, step_tokens)


async def _serve(listener: socket.socket, routes: Routes, runner: Runner) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    server = await loop.create_server(
        lambda: Connection(routes.handle), sock=listener, backlog=4096
    )
    print("INFO Application startup complete.", flush=True)
    await stop.wait()
    # Like vLLM, it leaves running requests hanging, and stays until their clients have gone.
    runner.stopped = True
    server.close()
    while runner.exchanges:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description="A simulated vLLM engine.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--uds", required=True)
    parser.add_argument("--served-model-name", dest="model", required=True)
    parser.add_argument("--profile", required=True, help="the serving profile, as JSON")
    parser.add_argument("--runner", choices=("generate", "pooling"), default="generate")
    given = parser.parse_args()
    listener = socket.socket(socket.AF_UNIX)
    try:
        profile = msgspec.json.decode(given.profile, type=Profile)
        # Bound here, since the loop would remove a stale socket file, and vLLM does not.
        listener.bind(given.uds)
        faults = start_faults(given.folder)
        counter = _load(given.folder, faults)
    except (OSError, TokenboothError, msgspec.DecodeError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    batcher = _batcher(profile)
    pooling = given.runner == "pooling"
    metrics = Metrics(given.model, profile, batcher, pooling=pooling)
    runner = Runner(batcher, metrics, faults)
    adapters = Adapters(enabled=profile.lora is not None)
    generator = Generator(given.model, profile, counter, runner, adapters)
    routes = Routes(
        given.model,
        profile.context_length,
        given.folder,
        generator,
        runner,
        metrics,
        pooling=pooling,
    )
    uvloop.run(_serve(listener, routes, runner))


if __name__ == "__main__":
    main()
