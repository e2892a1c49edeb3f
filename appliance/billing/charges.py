"""What a request is charged for, by how it ended."""

from typing import Literal

from msgspec import Struct

from appliance.billing.price import Rates
from appliance.clock import Micros
from appliance.protocol.meter import Counts

Outcome = Literal[
    "completed", "client_left", "refused", "engine_failed", "deadline", "cut", "gateway_died"
]
# The tenant of the box's own requests, which are recorded and never billed.
THE_BOX = 0


class OpenRequest(Struct, kw_only=True, gc=False):
    """A row of `open_requests`."""

    id: str
    desk: str
    tenant_id: int
    key_id: str
    tier: str
    model: str
    model_id: int
    arm: str
    rollout_id: int | None
    adapter_id: int | None
    pool_id: int
    endpoint: str
    streamed: bool
    admitted_at: Micros
    day: str
    price_id: int
    input_nano: int
    cached_nano: int
    output_nano: int
    hold_nano: int
    counted_prompt_tokens: int
    batch_id: str | None = None
    traceparent: str | None = None
    engine_id: int | None = None
    queue_us: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int = 0

    @property
    def month(self) -> str:
        return self.day[:7]


class Ending(Struct, frozen=True, array_like=True, gc=False):
    outcome: Outcome
    status: int
    error_code: str | None = None
    finish_reason: str | None = None
    first_token_us: int | None = None
    duration_us: int | None = None
    tool_calls_valid: bool | None = None


class Charge(Struct, frozen=True, array_like=True, gc=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost_nano: int = 0
    estimated: bool = False


GATEWAY_DIED = Ending("gateway_died", 502, "gateway_died")
# Endings that are our doing cost nothing unless output was delivered.
_FREE_WITHOUT_OUTPUT = frozenset({"engine_failed", "deadline", "cut"})


def take_counts(request: OpenRequest, counts: Counts, most_tokens: int) -> bool:
    """Checkpoints the counts. False when one is impossible: that one is set aside."""
    prompt, cached, output = counts.prompt, counts.cached, counts.completion
    prompt_fits = prompt is None or (0 <= prompt <= most_tokens and (cached or 0) >= 0)
    output_fits = 0 <= output <= most_tokens
    if prompt is not None and prompt_fits:
        request.prompt_tokens = prompt
        request.cached_tokens = None if cached is None else min(cached, prompt)
    if output_fits:
        request.completion_tokens = output
    return prompt_fits and output_fits


def charge_for(request: OpenRequest, outcome: Outcome, *, doubted: bool = False) -> Charge:
    """From the request's last checkpoint. `doubted` says that a count was set aside."""
    output = request.completion_tokens
    if (
        request.engine_id is None
        or outcome == "refused"
        # A line of a batch is run again until it is answered.
        or (request.batch_id is not None and outcome != "completed")
        or (outcome in _FREE_WITHOUT_OUTPUT and not output)
    ):
        return Charge()
    prompt, cached = request.prompt_tokens, request.cached_tokens
    estimated = doubted or prompt is None or cached is None
    prompt = request.counted_prompt_tokens if prompt is None else prompt
    rates = Rates(request.input_nano, request.cached_nano, request.output_nano)
    return Charge(prompt, cached or 0, output, rates.cost(prompt, cached or 0, output), estimated)
