"""A request's record as OpenTelemetry spans, under the GenAI conventions. It needs the `otel`
extra. A record holds no content, so neither can a span."""

import hashlib
import socket
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    get_current_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from appliance import __version__
from appliance.clock import SECOND, Micros

Row = dict[str, Any]

_OPERATIONS = {"/v1/completions": "text_completion", "/v1/embeddings": "embeddings"}
_SCOPE = InstrumentationScope("tokenbooth", __version__)
_RESOURCE = Resource.create({"service.version": __version__, "host.name": socket.gethostname()})
if str(_RESOURCE.attributes["service.name"]).startswith("unknown_service"):
    _RESOURCE = _RESOURCE.merge(Resource({"service.name": "tokenbooth"}))


def spans_of(row: Row, traced_share: float) -> list[ReadableSpan]:
    """Empty where the client's `traceparent`, or else the share, says not to sample it."""
    parent = _parent(row["traceparent"])
    trace_id = parent.trace_id if parent else _id(row["id"], "trace", 16)
    if parent is None:
        sampler = TraceIdRatioBased(traced_share)
        if sampler.should_sample(None, trace_id, "").decision is Decision.DROP:
            return []
    elif not parent.trace_flags.sampled:
        return []

    def span(name: str, start: Micros, end: Micros, **more: Any) -> ReadableSpan:
        flags = TraceFlags(TraceFlags.SAMPLED)
        return ReadableSpan(
            name,
            SpanContext(trace_id, _id(row["id"], name, 8), is_remote=False, trace_flags=flags),
            resource=_RESOURCE,
            instrumentation_scope=_SCOPE,
            start_time=start * 1000,
            end_time=end * 1000,
            **more,
        )

    phases = _phases(row)
    operation = _OPERATIONS.get(row["endpoint"], "chat")
    whole = span(
        f"{operation} {row['model']}",
        phases[0][1],
        phases[-1][2],
        parent=parent,
        kind=SpanKind.SERVER,
        attributes=_attributes(row, operation),
        status=Status(StatusCode.ERROR if row["status"] >= 500 else StatusCode.UNSET),
    )
    return [whole, *(span(name, start, end, parent=whole.context) for name, start, end in phases)]


def _phases(row: Row) -> list[tuple[str, Micros, Micros]]:
    """Those that it reached. The worker's times count from its arrival, which is not stored."""
    admitted, settled = row["admitted_at"], row["settled_at"]
    arrived = min(admitted, settled - (row["duration_us"] or 0))
    ended = settled if row["duration_us"] is None else arrived + row["duration_us"]
    ends = {
        "admission": admitted,
        "queue": None if row["queue_us"] is None else admitted + row["queue_us"],
        "prefill": None if row["first_token_us"] is None else arrived + row["first_token_us"],
        "decode": None,
    }
    phases, start = [], arrived
    for name, end in ends.items():
        phases.append((name, start, start := max(start, ended if end is None else end)))
        if end is None:
            break
    return phases


def _attributes(row: Row, operation: str) -> dict[str, Any]:
    first = row["first_token_us"]
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "tokenbooth",
        "gen_ai.request.model": row["model"],
        "gen_ai.request.stream": bool(row["streamed"]),
        "gen_ai.response.id": row["id"],
        "gen_ai.response.model": row["model"],
        "gen_ai.response.finish_reasons": row["finish_reason"] and (row["finish_reason"],),
        "gen_ai.response.time_to_first_chunk": None if first is None else first / SECOND,
        "gen_ai.usage.input_tokens": row["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": row["cached_tokens"],
        "gen_ai.usage.output_tokens": row["completion_tokens"],
        "http.route": row["endpoint"],
        "http.response.status_code": row["status"],
        "error.type": row["error_code"],
        "tokenbooth.outcome": row["outcome"],
        "tokenbooth.tier": row["tier"],
        "tokenbooth.pool": row["pool"],
        "tokenbooth.engine": row["engine_id"],
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _parent(traceparent: str | None) -> SpanContext | None:
    carried = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
    context = get_current_span(carried).get_span_context()
    return context if context.is_valid else None


def _id(request_id: str, name: str, size: int) -> int:
    """From the request's id, so that a span that is sent twice is the same span."""
    return int.from_bytes(hashlib.sha256(f"{request_id} {name}".encode()).digest()[:size]) or 1
