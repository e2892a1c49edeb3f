"""Files and batches as OpenAI's clients read them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from appliance import clock
from appliance.batches.files import File
from appliance.batches.records import Batch
from appliance.batches.sealing import FileKey, Unreadable
from appliance.billing.money import format_amount

Body = dict[str, Any]
Row = TypeVar("Row")


def list_body(rows: Sequence[Row], limit: int, shape: Callable[[Row], Body]) -> Body:
    data = [shape(row) for row in rows[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    more = len(rows) > limit
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}


def file_body(key: FileKey | None, file: File) -> Body:
    name = _unsealed(key, f"{file.id}|name", file.sealed_name)
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created_at // clock.SECOND,
        "expires_at": file.expires_at // clock.SECOND,
        "filename": (name or b"").decode(),
        "purpose": file.purpose,
        "status": "error" if name is None else "processed",
    }


def batch_body(key: FileKey | None, batch: Batch) -> Body:
    """What does not apply is left out, since the specification allows no null for it."""
    times = {
        "created_at": batch.created_at,
        "in_progress_at": batch.in_progress_at,
        "expires_at": batch.expires_at,
        "finalizing_at": batch.finalizing_at,
        "cancelling_at": batch.cancelling_at,
    }
    if batch.ended_at is not None:
        times[f"{batch.status}_at"] = batch.ended_at
    errors = msgspec.json.decode(_unsealed(key, f"{batch.id}|errors", batch.sealed_errors) or b"[]")
    if batch.stop is not None:
        errors.insert(0, {**batch.stop._asdict(), "param": None, "line": None})
    metadata = _unsealed(key, f"{batch.id}|metadata", batch.sealed_metadata)
    optional = {
        "model": batch.model,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "errors": {"object": "list", "data": errors} if errors else None,
    }
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "status": batch.status,
        **{name: value for name, value in optional.items() if value is not None},
        **{name: at // clock.SECOND for name, at in times.items() if at is not None},
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.completion_tokens,
            "cost": msgspec.Raw(format_amount(batch.cost_nano)),
            "cost_nano": batch.cost_nano,
        },
        "metadata": msgspec.Raw(metadata) if metadata else None,
    }


def _unsealed(key: FileKey | None, name: str, sealed: bytes | None) -> bytes | None:
    with suppress(Unreadable):
        return key.unseal(name, sealed) if key and sealed else None
    return None
