"""The prefix cache: salts keep tenants apart, and hits are reported as they are billed."""

from collections.abc import Sequence
from typing import Any

from appliance.isolation.hits import (
    USUAL_BLOCK,
    Hit,
    Hits,
    judge,
    prompt_on,
    routes,
    text_for_a_hit,
)
from appliance.registry.gate.probe import Probe, new_salt
from appliance.registry.gate.report import OTHER_ENGINE, Verdict
from appliance.registry.gate.trial import Trial, cache_fact


async def check_salt(trial: Trial) -> Verdict:
    mine = new_salt()
    return judge_salt(await _hits(trial, (mine, mine, new_salt())))


async def check_cached_counts(trial: Trial) -> Verdict:
    return judge_cached_counts(await _hits(trial, (new_salt(),) * 2))


def judge_salt(hits: Hits) -> Verdict:
    """For each route: a prompt, the same again, and the same under another salt."""
    result, summary = judge(hits)
    if result == "passed":
        return Verdict("passed", summary)
    fix = OTHER_ENGINE if result == "leak" else "See the check of cached counts."
    return Verdict("failed", summary, fix)


def judge_cached_counts(hits: Hits) -> Verdict:
    """For each route: a prompt, and the same again."""
    for route, (first, again) in hits.items():
        if first.cached_tokens is None or again.cached_tokens is None:
            fault = "the usage has no cached_tokens"
        elif first.cached_tokens:
            fault = f"a new prompt is reported with {first.cached_tokens:,} cached tokens"
        elif not 0 < again.cached_tokens <= again.prompt_tokens:
            fault = (
                f"a repeated prompt of {again.prompt_tokens:,} tokens is reported with "
                f"{again.cached_tokens:,} cached"
            )
        else:
            continue
        return Verdict("failed", f"On {route} {fault}, so bills would be wrong.", OTHER_ENGINE)
    shown = (f"{again.cached_tokens:,} of {again.prompt_tokens:,}" for _, again in hits.values())
    return Verdict("passed", f"A new prompt has none, and a repeated one {' and '.join(shown)}.")


async def hits_on(probe: Probe, can_chat: bool, text: str, salts: Sequence[str]) -> Hits:
    """On each route, the text under each salt in turn."""
    return {
        route: [
            # A salt for each route, or the second could hit what the first has left.
            await _hit(probe, route, prompt_on(route, text) | {"cache_salt": f"{salt}-{number}"})
            for salt in salts
        ]
        for number, route in enumerate(routes(can_chat))
    }


async def _hits(trial: Trial, salts: Sequence[str]) -> Hits:
    block = cache_fact(await trial.probe.metrics(), "block_size") or USUAL_BLOCK
    # New text, so that an engine that ignores salts fails only the check of salts.
    text = text_for_a_hit(block, trial.profile.context_length)
    return await hits_on(trial.probe, trial.can_chat, text, salts)


async def _hit(probe: Probe, route: str, fields: dict[str, Any]) -> Hit:
    usage = (await probe.frames(route, max_tokens=1, **fields))[-1].usage
    if usage is None:
        return Hit(0, None)
    details = usage.prompt_tokens_details
    return Hit(usage.prompt_tokens, details.cached_tokens if details else None)
