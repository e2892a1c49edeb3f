"""The lines of a batch's output and error files, in OpenAI's form."""

from typing import Any

import msgspec
from msgspec import Raw

from appliance.batches.answers import Charged, Result
from appliance.billing.money import format_amount
from appliance.protocol.errors import Fault

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def result_line(batch_id: str, result: Result, charged: Charged | None) -> bytes:
    response: dict[str, object] | None = None
    if (request_id := result.request_id) is not None:
        fault, body = result.fault, result.body
        if fault is not None:
            body = fault.body(request_id)
        elif charged is not None:
            body = _with_charge(body, charged)
        status = fault.status if fault else 200
        response = {"status_code": status, "request_id": request_id, "body": Raw(body)}
        if result.headers:
            response["headers"] = result.headers
    line = {
        "id": f"batch_req_{batch_id.removeprefix('batch_')}_{result.number}",
        "custom_id": result.custom_id,
        "response": response,
        "error": line_error(result.number, result.fault) if result.fault else None,
    }
    return msgspec.json.encode(line) + b"\n"


def line_error(number: int, fault: Fault) -> dict[str, object]:
    message = f"Line {number}: {fault.message}"
    return {"code": fault.code, "message": message, "param": fault.param, "line": number}


def _with_charge(body: bytes, charged: Charged) -> bytes:
    """An answer is kept before it is charged, so its usage is filled in afterwards."""
    fields = _decode_fields(body)
    usage: dict[str, Any] = msgspec.json.decode(fields["usage"])
    read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    figures = {
        f"{read}_tokens": charged.prompt_tokens,
        f"{written}_tokens": charged.completion_tokens,
        "total_tokens": charged.prompt_tokens + charged.completion_tokens,
        "cost": Raw(format_amount(charged.cost_nano)),
        "cost_nano": charged.cost_nano,
    }
    usage |= {name: figure for name, figure in figures.items() if name in usage}
    if details := usage.get(f"{read}_tokens_details"):
        details["cached_tokens"] = charged.cached_tokens
    if (reasoning := charged.reasoning_tokens) is not None:
        usage.setdefault(f"{written}_tokens_details", {})["reasoning_tokens"] = reasoning
    return msgspec.json.encode({**fields, "usage": usage})
