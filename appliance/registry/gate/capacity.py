"""The sweep: how many requests one engine runs at once within the SLO."""

import asyncio
import math
import time
from collections.abc import Sequence

from msgspec import structs

from appliance.errors import Invalid
from appliance.fleet.embedding_client import tokens_at_once
from appliance.fleet.engine_client import NoAnswer
from appliance.fleet.pool_rows import Device
from appliance.fleet.warmup import filler
from appliance.registry.capacity.sources import formula_estimate
from appliance.registry.gate.probe import COMPLETIONS
from appliance.registry.gate.report import Capacity, Formula, Level, Verdict, Workload
from appliance.registry.gate.trial import Trial, cache_fact
from appliance.registry.gate.tuning import GateSettings
from appliance.registry.model_folder import ModelConfig

_DEFAULTS: dict[Device, Workload] = {
    "gpu": Workload(first_token_ms=1000, token_ms=50, prompt_tokens=512, output_tokens=128),
    "simulated": Workload(first_token_ms=1000, token_ms=50, prompt_tokens=64, output_tokens=32),
    # A CPU is for trying the box out, and is only asked to stay inside the gateway's deadlines.
    "cpu": Workload(first_token_ms=60_000, token_ms=10_000, prompt_tokens=16, output_tokens=4),
}
_FEWEST_SAMPLES = 3
_TOLERANCE = 0.2

# Seconds to the first token, and for each later one.
Sample = tuple[float, float]


async def check_capacity(trial: Trial) -> Verdict:
    workload = workload_for(trial.device, trial.settings, trial.profile.context_length)
    kv_tokens = cache_fact(await trial.probe.metrics(), "kv_cache_size_tokens")
    if embeds := trial.manifest.task == "embedding":
        workload = structs.replace(workload, output_tokens=0)
        kv_tokens = kv_tokens or tokens_at_once(trial.profile)
    if kv_tokens is None:
        raise NoAnswer("its metrics do not give the size of its KV cache")
    length = workload.prompt_tokens + workload.output_tokens
    ceiling = max(1, min(trial.profile.max_sequences, kv_tokens // length))
    levels: list[Level] = []
    while concurrency := next_level(levels, ceiling):
        trial.tell(f"running {concurrency} at once")
        levels.append(level_of(concurrency, await _hold(trial, workload, concurrency), workload))
    trial.results.capacity = Capacity(
        workload=workload,
        levels=tuple(sorted(levels, key=lambda level: level.concurrency)),
        measured=max((level.concurrency for level in levels if level.within_slo), default=0),
        kv_tokens=kv_tokens,
        formula=None if embeds else await asyncio.to_thread(_formula, trial, length, kv_tokens),
    )
    return judge_capacity(trial.results.capacity)


def workload_for(device: Device, settings: GateSettings, context_length: int) -> Workload:
    given = {name: v for name in Workload.__struct_fields__ if (v := getattr(settings, name))}
    wanted = structs.replace(_DEFAULTS[device], **given)
    output = max(2, min(wanted.output_tokens, context_length // 2))
    prompt = min(wanted.prompt_tokens, context_length - output)
    return structs.replace(wanted, prompt_tokens=prompt, output_tokens=output)


def next_level(levels: Sequence[Level], ceiling: int) -> int | None:
    """One, then the most, and then halving the gap between what held and what did not."""
    held = max((level.concurrency for level in levels if level.within_slo), default=0)
    missed = min((level.concurrency for level in levels if not level.within_slo), default=None)
    if missed is None:
        return None if held == ceiling else ceiling if held else 1
    return (held + missed) // 2 if missed - held > 1 else None


def level_of(concurrency: int, samples: Sequence[Sample], workload: Workload) -> Level:
    rank = math.ceil(0.95 * len(samples)) - 1
    first, later = (1000 * sorted(seconds)[rank] for seconds in zip(*samples, strict=True))
    return Level(
        concurrency=concurrency,
        first_token_ms=round(first, 1),
        token_ms=round(later, 1),
        within_slo=first <= workload.first_token_ms and later <= workload.token_ms,
    )


def judge_capacity(found: Capacity) -> Verdict:
    wanted, formula = found.workload, found.formula
    slo = f"{wanted.first_token_ms:,g} ms to the first token and {wanted.token_ms:,g} ms a token"
    if not wanted.output_tokens:
        slo = f"{wanted.first_token_ms:,g} ms to the answer"
    if not found.measured:
        lone = found.levels[0]
        return Verdict(
            "failed",
            f"Even a lone request takes {lone.first_token_ms:,.0f} ms to its first token and "
            f"{lone.token_ms:,.0f} ms a token. The SLO is {slo}.",
            "Use more GPUs an engine or a smaller model, or set the SLO that you sell with "
            "--first-token-ms and --token-ms.",
        )
    summary = f"{found.measured:,} at once within {slo}, which becomes each engine's limit."
    if formula is None:
        return Verdict("passed", f"{summary} The formula does not apply to this model.")
    summary += (
        f" The formula gives {formula.concurrency:,} for such requests "
        f"({formula.full_contexts:,} at the full context)."
    )
    if _differ(found.kv_tokens, formula.kv_tokens):
        return Verdict(
            "flagged",
            f"{summary} Its cache of {formula.kv_tokens:,} tokens is over 20% from the engine's "
            f"{found.kv_tokens:,}.",
            "Admission uses the engine's figure. Do not plan this model by the formula.",
        )
    if _differ(found.measured, formula.concurrency):
        return Verdict(
            "flagged",
            f"{summary} They differ by over 20%.",
            "The formula counts memory, and not speed. Size and price the pool by the measurement.",
        )
    return Verdict("passed", summary)


def _differ(measured: int, expected: int) -> bool:
    return abs(measured - expected) > _TOLERANCE * expected


async def _hold(trial: Trial, workload: Workload, concurrency: int) -> list[Sample]:
    """Keeps so many requests open, and times those that run wholly at that load."""
    lone = await _request(trial, workload)
    # Spread out, as traffic is. Begun together, they would all queue for one prefill.
    gap = (lone[0] + lone[1] * workload.output_tokens) / concurrency
    rounds = math.ceil(_FEWEST_SAMPLES / concurrency)
    samples: list[Sample] = []
    begun, enough = 0, asyncio.Event()

    async def client(number: int) -> None:
        nonlocal begun
        await asyncio.sleep(number * gap)
        begun += 1
        owed = rounds
        while True:
            counts = owed > 0 and begun == concurrency
            sample = await _request(trial, workload)
            if counts:
                owed -= 1
                samples.append(sample)
                if len(samples) == rounds * concurrency:
                    enough.set()

    try:
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(client(number)) for number in range(concurrency)]
            await enough.wait()
            for task in clients:
                task.cancel()
    except* NoAnswer as errors:
        raise NoAnswer(f"with {concurrency} requests at once, {errors.exceptions[0]}") from None
    return samples


async def _request(trial: Trial, workload: Workload) -> Sample:
    """Only the first and the last token come as chunks, which spares the controller's loop."""
    tokens = workload.output_tokens
    if not tokens:
        began = time.monotonic()
        await trial.probe.embed(filler(workload.prompt_tokens))
        return time.monotonic() - began, 0.0
    timed = await trial.probe.timed(
        COMPLETIONS,
        prompt=filler(workload.prompt_tokens),
        max_tokens=tokens,
        ignore_eos=True,
        stream_interval=tokens,
        # Greedy output repeats itself, which would flatter speculation.
        temperature=1,
    )
    times = [seconds for seconds, frame in timed if frame.choices]
    return times[0], (times[-1] - times[0]) / (tokens - 1)


def _formula(trial: Trial, length: int, engine_kv_tokens: int) -> Formula | None:
    profile = trial.profile
    if trial.device == "gpu" and trial.gpu:
        try:
            whole, short = (
                formula_estimate(trial.folder, each, trial.gpu.memory_bytes)
                for each in (profile, structs.replace(profile, context_length=length))
            )
        except Invalid:
            return None
        if whole.sequences is None or short.sequences is None or whole.kv_tokens is None:
            return None
        kv_tokens, full_contexts, sequences = whole.kv_tokens, whole.sequences, short.sequences
    else:
        # With no GPU to fill, the cache's size is given, and the formula only divides it.
        per_token = ModelConfig(trial.folder).kv_bytes_per_token
        # That is at 16 bits, and a CPU engine runs at 32.
        size = profile.kv_cache_bytes
        kv_tokens = size // (per_token * 2) if size and per_token else engine_kv_tokens
        full_contexts, sequences = kv_tokens // profile.context_length, kv_tokens // length
    concurrency = min(sequences, profile.max_sequences)
    return Formula(concurrency=concurrency, full_contexts=full_contexts, kv_tokens=kv_tokens)
