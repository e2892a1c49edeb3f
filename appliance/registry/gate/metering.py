"""The counts that bills and the controller rest on: usage, prompt tokens and metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from appliance.registry.counting import TemplateRefused
from appliance.registry.gate.parsing import TOOLS
from appliance.registry.gate.probe import CHAT, COMPLETIONS, Frame, from_user
from appliance.registry.gate.report import OTHER_ENGINE, Verdict
from appliance.registry.gate.trial import Trial, total

METRICS = (
    "cache_config_info",
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "num_preemptions_total",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "time_to_first_token_seconds_count",
    "inter_token_latency_seconds_count",
    "request_queue_time_seconds_count",
)
_TOKENS = 6
AWKWARD = "  Zoë paid 1,234.50 € for 寿司 🙂\n\tif x<2: pass "
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Good day."},
    {"role": "user", "content": [{"type": "text", "text": "And now?"}]},
]


async def check_running_usage(trial: Trial) -> Verdict:
    asked = {"max_tokens": _TOKENS, "ignore_eos": True}
    streams = {COMPLETIONS: await trial.probe.frames(COMPLETIONS, prompt="1, 2, 3,", **asked)}
    if trial.can_chat:
        streams[CHAT] = await trial.probe.frames(CHAT, messages=from_user("Count."), **asked)
    return judge_running_usage(streams, _TOKENS)


def judge_running_usage(streams: Mapping[str, Sequence[Frame]], tokens: int) -> Verdict:
    for route, frames in streams.items():
        counts = [frame.usage.completion_tokens for frame in frames if frame.usage]
        if len(counts) < len(frames):
            fault = f"{len(frames) - len(counts)} of {len(frames)} chunks have no usage"
        elif counts != sorted(counts) or counts[0] < 0:
            fault = "the count of output tokens goes down"
        elif frames[-1].choices:
            fault = "no closing chunk has the totals"
        elif counts[-2:] != [tokens, tokens]:
            fault = f"{tokens} output tokens are counted as {counts[-1]:,}"
        else:
            continue
        summary = f"On {route} {fault}, so a stream could not be billed."
        return Verdict("failed", summary, OTHER_ENGINE)
    return Verdict("passed", "Every chunk has the count so far, and the last has the totals.")


async def check_prompt_count(trial: Trial) -> Verdict:
    text = await trial.probe.whole(COMPLETIONS, prompt=AWKWARD, max_tokens=1)
    counts = {"plain text": (len(trial.counter.text(AWKWARD)), _prompt_tokens(text))}
    for case, fields in _chats(trial).items():
        try:
            ours = trial.counter.chat(
                fields["messages"], fields.get("tools"), fields.get("chat_template_kwargs")
            )
        except TemplateRefused:
            # The gateway would refuse it too, before any engine saw it.
            continue
        answer = await trial.probe.whole(CHAT, max_tokens=1, **fields)
        counts[case] = len(ours), _prompt_tokens(answer)
    return judge_prompt_count(counts)


def judge_prompt_count(counts: Mapping[str, tuple[int, int | None]]) -> Verdict:
    """For each kind of prompt, our count and the engine's."""
    for case, (ours, theirs) in counts.items():
        if ours != theirs:
            return Verdict(
                "failed",
                f"For {case} we count {ours} tokens and the engine "
                f"{'reports none' if theirs is None else theirs}, so holds would be wrong.",
                "Use a revision whose tokenizer.json and chat template are what the engine loads.",
            )
    return Verdict("passed", f"Ours equals the engine's for {', '.join(counts)}.")


async def check_metric_names(trial: Trial) -> Verdict:
    return judge_metric_names(await trial.probe.metrics())


def judge_metric_names(metrics: str) -> Verdict:
    if missing := [f"vllm:{name}" for name in METRICS if total(metrics, name) is None]:
        return Verdict("failed", f"The engine has no {', '.join(missing)}.", OTHER_ENGINE)
    return Verdict("passed", f"All {len(METRICS)} are there.")


def _chats(trial: Trial) -> dict[str, dict[str, Any]]:
    hello = {"messages": from_user("Hello.")}
    chats: dict[str, dict[str, Any]] = {
        "one message": {"messages": from_user(AWKWARD)},
        "several turns": {"messages": _TURNS},
    }
    if "tools" in trial.manifest.capabilities and trial.profile.tool_parser:
        chats["tools"] = hello | {"tools": TOOLS}
    if trial.thinking(True):
        chats["thinking on"] = hello | trial.thinking(True)
        chats["thinking off"] = hello | trial.thinking(False)
    return chats


def _prompt_tokens(answer: Frame) -> int | None:
    return answer.usage.prompt_tokens if answer.usage else None
