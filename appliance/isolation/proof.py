"""What an engine must show before it serves: that its cache keeps salts apart."""

import asyncio
import contextlib
import re
from typing import NamedTuple

from appliance.fleet.diagnosis import EngineFault
from appliance.fleet.engine_client import NoAnswer
from appliance.fleet.pool_rows import Pool
from appliance.isolation import hits
from appliance.isolation.health import Proof
from appliance.registry.gate.caching import hits_on
from appliance.registry.gate.probe import Probe, new_salt
from appliance.registry.gate.trial import cache_fact
from appliance.registry.model_folder import chat_templates

_CACHING = re.compile(r'^vllm:cache_config_info\{.*\benable_prefix_caching="(\w+)"', re.MULTILINE)
_NO_CACHE = "Its prefix cache is off."
_UNCOUNTED = "Its prefix cache is on, and embeddings give no count of hits."


class Proven(NamedTuple):
    """Columns of its row."""

    proof: Proof
    proof_detail: str
    block_tokens: int


async def prove_engine(address: str, pool: Pool, seconds: float) -> Proven:
    try:
        async with contextlib.aclosing(Probe(address, pool.model, seconds)) as probe:
            return await _examine(probe, pool)
    except NoAnswer as error:
        raise EngineFault(f"its warm-up failed while proving its isolation: {error}") from error


def refusal(proven: Proven, pool: Pool) -> EngineFault | None:
    """Why it may not serve this pool. A tenant's keys must not meet in a dedicated one either."""
    seen = f"{proven.proof_detail[0].lower()}{proven.proof_detail[1:-1]}"
    if proven.proof == "leak":
        fix = "use a version of vLLM that honours cache_salt"
        return EngineFault(f"it ignores the salt: {seen}; {fix}", lasting=True)
    if proven.proof == "inconclusive" and pool.tenant_id is None:
        fix = "it may serve only a dedicated pool"
        return EngineFault(f"its isolation is inconclusive: {seen}; {fix}", lasting=True)
    return None


async def _examine(probe: Probe, pool: Pool) -> Proven:
    metrics = await probe.metrics()
    block = cache_fact(metrics, "block_size") or hits.USUAL_BLOCK
    caching = found[1] if (found := _CACHING.search(metrics)) else None
    if pool.manifest.task == "embedding":
        # It is started with the cache off, and an encoder may not describe one at all.
        if caching == "True":
            return Proven("inconclusive", _UNCOUNTED, block)
        return Proven("no_cache", _NO_CACHE, block)
    can_chat = "default" in await asyncio.to_thread(chat_templates, pool.model_folder)
    text, mine = hits.text_for_a_hit(block, pool.profile.context_length), new_salt()
    # Also when it says that its cache is off: that is only its word.
    result, detail = hits.judge(await hits_on(probe, can_chat, text, (mine, mine, new_salt())))
    if result == "inconclusive" and caching == "False":
        return Proven("no_cache", _NO_CACHE, block)
    return Proven("proved" if result == "passed" else result, detail, block)
