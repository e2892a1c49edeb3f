"""Every error that a tenant can get. A message never quotes a prompt or an engine."""

import math
from typing import NamedTuple

import msgspec


class Kind(NamedTuple):
    status: int
    type: str
    retryable: bool = False


_INVALID = "invalid_request_error"

KINDS = {
    "invalid_json": Kind(400, _INVALID),
    "invalid_value": Kind(400, _INVALID),
    "unknown_field": Kind(400, _INVALID),
    "reserved_field": Kind(400, _INVALID),
    "unsupported_feature": Kind(400, _INVALID),
    "context_length_exceeded": Kind(400, _INVALID),
    "prompt_over_token_limit": Kind(400, _INVALID),
    "engine_refused": Kind(400, _INVALID),
    "request_quarantined": Kind(400, _INVALID),
    "stored_item_not_found": Kind(400, _INVALID),
    "invalid_api_key": Kind(401, "authentication_error"),
    "key_expired": Kind(401, "authentication_error"),
    "key_revoked": Kind(401, "authentication_error"),
    "insufficient_balance": Kind(402, "billing_error"),
    "in_arrears": Kind(402, "billing_error"),
    "budget_exceeded": Kind(402, "billing_error"),
    "key_spend_limit_exceeded": Kind(402, "billing_error"),
    "missing_scope": Kind(403, "permission_error"),
    "key_not_allowed": Kind(403, "permission_error"),
    "too_many_keys": Kind(403, "permission_error"),
    "tenant_suspended": Kind(403, "permission_error"),
    "batches_disabled": Kind(403, "permission_error"),
    "storage_quota_exceeded": Kind(403, "permission_error"),
    "model_not_found": Kind(404, _INVALID),
    "not_found": Kind(404, _INVALID),
    "method_not_allowed": Kind(405, _INVALID),
    "body_timeout": Kind(408, _INVALID, retryable=True),
    "client_too_slow": Kind(408, _INVALID),
    "wrong_state": Kind(409, _INVALID),
    "request_cancelled": Kind(409, _INVALID),
    "body_too_large": Kind(413, _INVALID),
    "rpm_limit": Kind(429, "rate_limit_error", retryable=True),
    "tpm_limit": Kind(429, "rate_limit_error", retryable=True),
    "streams_limit": Kind(429, "rate_limit_error", retryable=True),
    "large_bodies_limit": Kind(429, "rate_limit_error", retryable=True),
    "funds_held": Kind(429, "rate_limit_error", retryable=True),
    "account_calls_limit": Kind(429, "rate_limit_error", retryable=True),
    "pool_busy": Kind(429, "rate_limit_error", retryable=True),
    "client_left": Kind(499, _INVALID),
    "internal_error": Kind(500, "server_error", retryable=True),
    "engine_failed": Kind(502, "server_error", retryable=True),
    "pool_saturated": Kind(503, "server_error", retryable=True),
    "pool_cold": Kind(503, "server_error", retryable=True),
    "model_unavailable": Kind(503, "server_error", retryable=True),
    "store_unavailable": Kind(503, "server_error", retryable=True),
    "gateway_restarting": Kind(503, "server_error", retryable=True),
    "gave_way": Kind(503, "server_error", retryable=True),
    "maintenance": Kind(503, "server_error", retryable=True),
    "first_token_timeout": Kind(504, "server_error", retryable=True),
    "engine_stalled": Kind(504, "server_error", retryable=True),
    "deadline_exceeded": Kind(504, "server_error"),
}


class Fault(msgspec.Struct, frozen=True, array_like=True):
    code: str
    message: str
    param: str | None = None
    retry_after: float | None = None

    @property
    def status(self) -> int:
        return KINDS[self.code].status

    def body(self, request_id: str, *, partial: bool | None = None) -> bytes:
        """`partial` is given inside a stream, and says whether any output came before."""
        kind = KINDS[self.code]
        error: dict[str, object] = {
            "message": self.message,
            "type": kind.type,
            "param": self.param,
            "code": self.code,
            "request_id": request_id,
            "retryable": kind.retryable,
        }
        if partial is not None:
            error["partial"] = partial
        return msgspec.json.encode({"error": error})

    def headers(self) -> list[tuple[bytes, bytes]]:
        kind = KINDS[self.code]
        # OpenAI's and Anthropic's libraries obey this over their own guess from the status.
        headers = [(b"x-should-retry", b"true" if kind.retryable else b"false")]
        if kind.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        if kind.status in (429, 503):
            wait = 1.0 if self.retry_after is None else self.retry_after
            headers.append((b"retry-after", b"%d" % max(1, math.ceil(wait))))
            headers.append((b"retry-after-ms", b"%d" % max(1, math.ceil(wait * 1000))))
        return headers


class ApiError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.code)
        self.fault = fault


def api_error(code: str, message: str, param: str | None = None) -> ApiError:
    return ApiError(Fault(code, message, param))


def quoted(name: str) -> str:
    """A name that the client sent, cut short enough to be no more than a name."""
    return repr(name if len(name) <= 80 else name[:80] + "...")


def prompt_too_long(tokens: int, context: int, param: str) -> ApiError:
    # Agents match on these very words to start compacting their history.
    message = (
        f"This model's maximum context length is {context} tokens; "
        f"prompt is too long: {tokens} tokens > {min(context, tokens - 1)} maximum"
    )
    return api_error("context_length_exceeded", message, param)


def as_early_refusal(fault: Fault) -> Fault:
    """Marketplaces count a 503 as downtime, and a 429 as none."""
    if fault.code not in ("pool_saturated", "pool_cold"):
        return fault
    return Fault("pool_busy", fault.message, retry_after=fault.retry_after)


CLIENT_LEFT = Fault("client_left", "The client closed the connection.")
ENGINE_FAILED = Fault("engine_failed", "The engine failed while serving this request. Try again.")
GATEWAY_RESTARTING = Fault("gateway_restarting", "The gateway is stopping. Try again shortly.")
MODEL_DISABLED = Fault(
    "model_unavailable", "The provider has paused this model. Try again later.", retry_after=30.0
)
INTERNAL_ERROR = Fault("internal_error", "The gateway had an error. Try again.")
IN_MAINTENANCE = Fault(
    "maintenance", "The provider is working on this server. Try again later.", retry_after=60.0
)
CANCELLED = Fault("request_cancelled", "The provider has cancelled this request.")
GAVE_WAY = Fault("gave_way", "This line of a batch gave way to live work, and runs again.")
