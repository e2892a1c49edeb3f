"""The checks that differ for a model that makes embeddings."""

from collections.abc import Awaitable, Callable

from appliance.fleet.golden import cosine
from appliance.fleet.warmup import filler
from appliance.registry.gate.metering import AWKWARD, judge_prompt_count
from appliance.registry.gate.quantization import PROMPTS, quantized_parts
from appliance.registry.gate.report import Verdict
from appliance.registry.gate.trial import Trial, total

_CACHEABLE_TOKENS = 200
_LEAST_COSINE = 0.98
_BEHIND_TENANTS = 1_000_000


async def _check_salt(trial: Trial) -> Verdict:
    prompt = filler(min(_CACHEABLE_TOKENS, trial.profile.context_length))
    before = total(await trial.probe.metrics(), "prefix_cache_hits_total")
    for _ in range(2):
        await trial.probe.embed(prompt)
    if total(await trial.probe.metrics(), "prefix_cache_hits_total") != before:
        summary = "An input hit the prefix cache under another salt."
        return Verdict("failed", summary, "Add the model again with another --engine-version.")
    return Verdict("passed", "An input that is repeated under another salt hits no cache.")


async def _check_prompt_count(trial: Trial) -> Verdict:
    counts = {}
    for case, texts in {"plain text": [AWKWARD], "a list": ["Hello.", "1, 2, 3"]}.items():
        ours = sum(len(trial.counter.text(text)) for text in texts)
        counts[case] = ours, (await trial.probe.embed(texts)).usage.prompt_tokens
    return judge_prompt_count(counts)


async def _check_quality(trial: Trial) -> Verdict:
    if not quantized_parts(trial.profile, trial.folder):
        return Verdict("not_applicable", "It is not quantized.")
    if trial.reference is None or trial.reference.probe is None:
        return Verdict(
            "flagged",
            "Its quality was NOT measured, since no reference has a ready engine.",
            "To measure it, serve an unquantized version and name that with --reference.",
        )
    theirs = await trial.reference.probe.embed([*PROMPTS], priority=_BEHIND_TENANTS)
    pairs = zip((await trial.probe.embed([*PROMPTS])).data, theirs.data, strict=False)
    worst = min((cosine(ours.embedding, other.embedding) for ours, other in pairs), default=0.0)
    summary = (
        f"Over {len(PROMPTS)} texts its least cosine with {trial.reference.label} is "
        f"{worst:.3f}; it must be {_LEAST_COSINE}."
    )
    if worst < _LEAST_COSINE:
        return Verdict("failed", summary, "Use a milder quantization.")
    return Verdict("passed", summary)


async def _for_text_only(_: Trial) -> Verdict:
    return Verdict("not_applicable", "It makes embeddings.")


CHECKS: dict[str, Callable[[Trial], Awaitable[Verdict]]] = {
    "salt": _check_salt,
    "prompt count": _check_prompt_count,
    "quantized quality": _check_quality,
    **dict.fromkeys(
        ("running usage", "cached counts", "priority", "tool calls", "reasoning"), _for_text_only
    ),
}
