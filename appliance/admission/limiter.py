"""Requests a minute, tokens a minute and open streams, for a tenant and for each of its keys."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from appliance.admission.buckets import Bucket
from appliance.admission.limits import Limits

Scope = Literal["tenant", "key"]

_UNCAPPED = Limits()
_SWEEP_STEP = 256
_STREAM_RETRY_SECONDS = (1.0, 30.0)


class Caller(Struct, frozen=True):
    tenant_id: int
    tenant_limits: Limits
    key_id: str
    key_limits: Limits


class Refusal(Struct, frozen=True):
    """`retry_after` is None only for `burst`: the prompt is larger than the bucket."""

    cap: Literal["rpm", "tpm", "streams", "burst"]
    scope: Scope
    limit: int
    retry_after: float | None


class Allowance(Struct, frozen=True, array_like=True):
    """What the `x-ratelimit-*` headers say. A reset is the time until the bucket is full."""

    request_limit: int | None = None
    requests_left: int | None = None
    requests_reset_seconds: float | None = None
    token_limit: int | None = None
    tokens_left: int | None = None
    tokens_reset_seconds: float | None = None


class _Meter:
    """What one tenant, or one key, has in use."""

    __slots__ = (
        "elsewhere",
        "limits",
        "requests",
        "scope",
        "stream_seconds",
        "streams",
        "tokens",
        "updated_at",
    )

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.limits = _UNCAPPED
        self.requests = Bucket()
        self.tokens = Bucket()
        self.streams = self.elsewhere = 0
        self.stream_seconds = 0.0
        self.updated_at: float | None = None

    def update(self, now: float, limits: Limits) -> None:
        self.updated_at = now
        self.refill(now)
        if limits is not self.limits:
            self.limits = limits
            self.requests.shape(now, limits.rpm, None)
            self.tokens.shape(now, limits.tpm, limits.burst)

    def refusals(self, prompt_tokens: int | None, tokens: int) -> list[Refusal]:
        limits, found = self.limits, []
        if limits.rpm and (wait := self.requests.seconds_until(1)):
            found.append(Refusal("rpm", self.scope, limits.rpm, wait))
        if limits.streams and (streams := self.streams + self.elsewhere) >= limits.streams:
            least, most = _STREAM_RETRY_SECONDS
            wait = self.stream_seconds * (streams - limits.streams + 1) / streams
            found.append(
                Refusal("streams", self.scope, limits.streams, min(max(wait, least), most))
            )
        if prompt_tokens is not None and (burst := limits.burst or limits.tpm):
            if prompt_tokens > burst:
                found.append(Refusal("burst", self.scope, burst, None))
            elif limits.tpm and (wait := self.tokens.seconds_until(min(tokens, burst))):
                found.append(Refusal("tpm", self.scope, limits.tpm, wait))
        return found

    def take(self, tokens: int) -> int:
        # A huge `max_tokens` must not lock its caller out, so no more than the burst is reserved.
        reserved = min(tokens, self.tokens.size)
        self.tokens.add(-reserved)
        self.requests.add(-1)
        self.streams += 1
        return reserved

    def refill(self, now: float) -> None:
        if self.limits.rpm:
            self.requests.refill(now)
        if self.limits.tpm:
            self.tokens.refill(now)

    def is_idle(self) -> bool:
        return (
            not self.streams
            and self.requests.level >= self.requests.size
            and self.tokens.level >= self.tokens.size
        )


class Grant:
    """What one request took. Settling or cancelling it a second time does nothing."""

    __slots__ = ("reserved", "taken_at")

    def __init__(self, taken_at: float, reserved: tuple[tuple[_Meter, int], ...]) -> None:
        self.taken_at = taken_at
        self.reserved = reserved


class Limiter:
    def __init__(self) -> None:
        # Tenants by their integer id, keys by their text id.
        self._meters: OrderedDict[int | str, _Meter] = OrderedDict()
        # The streams that another desk has open, by the same ids.
        self.elsewhere: Mapping[int | str, int] = {}

    def __len__(self) -> int:
        return len(self._meters)

    def precheck(self, now: float, caller: Caller) -> Refusal | None:
        """The caps that can be checked before the body is read. Takes nothing."""
        tenant, key = self._meters_of(now, caller)
        return _longest(tenant.refusals(None, 0) + key.refusals(None, 0))

    def take(
        self, now: float, caller: Caller, prompt_tokens: int, output_tokens: int
    ) -> Grant | Refusal:
        """Take a request, a stream and tokens from both the tenant and the key, or nothing."""
        tenant, key = self._meters_of(now, caller)
        tokens = prompt_tokens + output_tokens
        found = tenant.refusals(prompt_tokens, tokens) + key.refusals(prompt_tokens, tokens)
        return _longest(found) or Grant(
            now, ((tenant, tenant.take(tokens)), (key, key.take(tokens)))
        )

    def settle(self, now: float, grant: Grant, used_tokens: int) -> None:
        """Refund what was not used. Use beyond the reservation can leave a debt."""
        seconds = now - grant.taken_at
        for meter, reserved in grant.reserved:
            meter.refill(now)
            meter.tokens.add(reserved - used_tokens)
            meter.streams -= 1
            meter.stream_seconds += (seconds - meter.stream_seconds) / 4
        grant.reserved = ()

    def cancel(self, now: float, grant: Grant) -> None:
        """The request was refused at a later step, so it uses up no allowance."""
        for meter, reserved in grant.reserved:
            meter.refill(now)
            meter.tokens.add(reserved)
            meter.requests.add(1)
            meter.streams -= 1
        grant.reserved = ()

    def allowance(self, now: float, caller: Caller) -> Allowance:
        tenant, key = self._meters_of(now, caller)
        return Allowance(
            *_tighter(tenant.limits.rpm, tenant.requests, key.limits.rpm, key.requests),
            *_tighter(tenant.limits.tpm, tenant.tokens, key.limits.tpm, key.tokens),
        )

    def forget_idle(self, now: float) -> None:
        """Look at the next few meters, and drop those that a new one would equal."""
        for _ in range(min(_SWEEP_STEP, len(self._meters))):
            name, meter = self._meters.popitem(last=False)
            meter.refill(now)
            if not meter.is_idle():
                self._meters[name] = meter

    def _meters_of(self, now: float, caller: Caller) -> tuple[_Meter, _Meter]:
        return (
            self._meter(now, "tenant", caller.tenant_id, caller.tenant_limits),
            self._meter(now, "key", caller.key_id, caller.key_limits),
        )

    def _meter(self, now: float, scope: Scope, name: int | str, limits: Limits) -> _Meter:
        meter = self._meters.get(name)
        if meter is None:
            meter = self._meters[name] = _Meter(scope)
        if now != meter.updated_at or limits is not meter.limits:
            meter.update(now, limits)
        meter.elsewhere = self.elsewhere.get(name, 0)
        return meter


def _longest(refusals: list[Refusal]) -> Refusal | None:
    """The cap that lifts last, so that its `retry_after` holds for all of them."""
    if not refusals:
        return None
    return max(refusals, key=lambda refusal: refusal.retry_after or float("inf"))


def _tighter(
    limit: int | None, bucket: Bucket, other_limit: int | None, other: Bucket
) -> tuple[int | None, int | None, float | None]:
    if other_limit is not None and (limit is None or other.level < bucket.level):
        limit, bucket = other_limit, other
    if limit is None:
        return None, None, None
    return limit, bucket.whole_units(), bucket.seconds_until(bucket.size)
