"""The real generations that an engine must pass before it gets a tenant's request."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from appliance.fleet import golden
from appliance.fleet.diagnosis import EngineFault
from appliance.fleet.engine_client import EngineClient, NoAnswer
from appliance.fleet.pool_rows import Pool

_SHORT, _MEDIUM = 16, 512
_OUTPUT = 2
# The longest prompt is there to show that a GPU has the memory for it. Elsewhere it would only
# delay the start: by minutes, on a slow CPU.
_LONGEST_SIMULATED = 2048
_CPU_MEDIUM, _CPU_PROMPT_SECONDS = 64, 3.0
# The most that vLLM prefills in one step when the profile does not say.
_USUAL_BATCH = 8192
_METRICS_SECONDS = 30.0


@dataclass(frozen=True)
class WarmUp:
    kv_tokens: int
    step_seconds: float
    answer: list[golden.Step]


async def warm_up(client: EngineClient, pool: Pool, tell: Callable[[str], None]) -> WarmUp:
    profile, stage = pool.profile, "reading its metrics"
    try:
        kv_tokens = (await client.metrics(_METRICS_SECONDS)).kv_tokens
        if kv_tokens is None:
            raise NoAnswer("they do not give the size of its KV cache")
        # A block of the cache is kept back by the engine, and one holds the output.
        limit = max(1, min(profile.context_length - 2 * _OUTPUT, kv_tokens - 64))
        if pool.device == "simulated":
            limit = min(limit, _LONGEST_SIMULATED)
        length = 0
        for wanted in (_SHORT, _CPU_MEDIUM if pool.device == "cpu" else _MEDIUM, limit):
            if length == limit:
                break
            length = min(wanted, limit)
            tell(stage := f"trying a prompt of {length:,} tokens")
            began = time.monotonic()
            await client.generate(filler(length), _OUTPUT)
            seconds = time.monotonic() - began
            if pool.device == "cpu" and wanted > _SHORT:
                limit = min(limit, max(length, int(length * _CPU_PROMPT_SECONDS / seconds)))
        tell(stage := "trying the golden prompt")
        choice = await client.generate(golden.PROMPT, golden.TOKENS, logprobs=golden.ALTERNATIVES)
    except NoAnswer as error:
        raise EngineFault(f"its warm-up failed while {stage}: {error}") from error
    step_share = min(1.0, (profile.max_batched_tokens or _USUAL_BATCH) / length)
    return WarmUp(kv_tokens, seconds * step_share, golden.steps_of(choice))


def filler(length: int) -> list[int]:
    """Token ids give an exact length. These are in every vocabulary, and past its special ids."""
    return [120 + position * 7 % 101 for position in range(length)]
