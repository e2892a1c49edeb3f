"""/metrics, under vLLM's names."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from appliance.registry.manifest import Profile
from appliance.simulator.engine.batcher import Batcher, Sequence
from appliance.simulator.engine.kv_cache import BLOCK_TOKENS
from appliance.simulator.faults import Faults

_BOUNDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 40.0, 640.0)
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS, seconds)] += times
        self._sum += seconds * times

    def lines(self, name: str, labels: str) -> Iterator[str]:
        yield f"# TYPE vllm:{name} histogram"
        for bound, count in zip((*_BOUNDS, "+Inf"), accumulate(self._counts), strict=True):
            yield f'vllm:{name}_bucket{{{labels},le="{bound}"}} {float(count)}'
        yield f"vllm:{name}_count{{{labels}}} {float(sum(self._counts))}"
        yield f"vllm:{name}_sum{{{labels}}} {self._sum}"


class Metrics:
    def __init__(self, model: str, profile: Profile, batcher: Batcher, *, pooling: bool) -> None:
        self._pooling = pooling
        self._model = json.dumps(model, ensure_ascii=False)
        self._context_length = profile.context_length
        self._draft_length = profile.speculative.tokens if profile.speculative else 0
        self._drafted = self._accepted = 0.0
        self._batcher = batcher
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._finished: Counter[str] = Counter()
        self._first_token_at: dict[Sequence, float] = {}
        self._first_token, self._between_tokens = Histogram(), Histogram()
        self._per_token, self._queue, self._whole = Histogram(), Histogram(), Histogram()

    def first_token(self, sequence: Sequence, now: float) -> None:
        self._prompt_tokens += len(sequence.prompt)
        self._cached_tokens += sequence.cached_tokens
        self._generated_tokens += not self._pooling
        self._first_token_at[sequence] = now
        self._first_token.observe(now - sequence.arrived_at)

    def later_tokens(self, count: int, step_seconds: float) -> None:
        self._generated_tokens += count
        self._between_tokens.observe(step_seconds, count)

    def drafts(self, count: int, acceptance: float) -> None:
        """Only counted: a simulated engine is no faster for them."""
        self._drafted += count * self._draft_length
        self._accepted += count * self._draft_length * acceptance

    def finished(self, sequence: Sequence, reason: str, now: float) -> None:
        self._finished["length" if reason == "length" else "stop"] += 1
        decoding = now - self._first_token_at.pop(sequence)
        self._per_token.observe(decoding / max(1, sequence.generated - 1))
        self._queue.observe((sequence.admitted_at or now) - sequence.arrived_at)
        self._whole.observe(now - sequence.arrived_at)

    def aborted(self, sequence: Sequence) -> None:
        """vLLM counts these nowhere, although it has a label for them."""
        self._first_token_at.pop(sequence, None)

    def render(self, faults: Faults) -> bytes:
        batcher, cache = self._batcher, self._batcher.cache
        labels = f'engine="0",model_name={self._model}'
        kv_use = cache.used / cache.blocks if faults.kv_use is None else faults.kv_use
        plain = {
            "num_requests_running": len(batcher.running),
            "num_requests_waiting": len(batcher.waiting),
            "kv_cache_usage_perc": kv_use,
            "prefix_cache_queries_total": batcher.cache_queries,
            "prefix_cache_hits_total": batcher.cache_hits,
            "num_preemptions_total": batcher.preemptions,
            "prompt_tokens_total": self._prompt_tokens,
            "prompt_tokens_cached_total": self._cached_tokens,
            "generation_tokens_total": self._generated_tokens,
        }
        if self._draft_length:
            plain["spec_decode_num_draft_tokens_total"] = self._drafted
            plain["spec_decode_num_accepted_tokens_total"] = round(self._accepted)
        families: dict[str, dict[str, float]] = {
            name: {labels: value} for name, value in plain.items()
        }
        families["num_requests_waiting_by_reason"] = {
            f'{labels},reason="capacity"': len(batcher.waiting),
            f'{labels},reason="deferred"': 0,
        }
        families["request_success_total"] = {
            f'engine="0",finished_reason="{why}",model_name={self._model}': self._finished[why]
            for why in _FINISH_REASONS
        }
        families["cache_config_info"] = {self._cache_labels(): 1}
        lines = []
        for name, series in families.items():
            lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
            lines += (f"vllm:{name}{{{key}}} {float(value)}" for key, value in series.items())
        lines += self._first_token.lines("time_to_first_token_seconds", labels)
        lines += self._between_tokens.lines("inter_token_latency_seconds", labels)
        lines += self._per_token.lines("request_time_per_output_token_seconds", labels)
        lines += self._queue.lines("request_queue_time_seconds", labels)
        lines += self._whole.lines("e2e_request_latency_seconds", labels)
        if faults.missing_metric:
            lines = [line for line in lines if f"vllm:{faults.missing_metric}" not in line]
        return "\n".join([*lines, ""]).encode()

    def _cache_labels(self) -> str:
        blocks = self._batcher.cache.blocks
        facts = {
            "block_size": BLOCK_TOKENS,
            "cache_dtype": "auto",
            "enable_prefix_caching": True,
            "engine": 0,
            "kv_cache_max_concurrency": blocks * BLOCK_TOKENS / self._context_length,
            "kv_cache_size_tokens": blocks * BLOCK_TOKENS,
            "num_gpu_blocks": blocks,
            "prefix_caching_hash_algo": "sha256",
        }
        if self._pooling:
            facts |= {"enable_prefix_caching": False, "kv_cache_size_tokens": None}
        return ",".join(f'{name}="{value}"' for name, value in facts.items())
