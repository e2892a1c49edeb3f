"""The headers in which an answer tells of its request."""

from collections.abc import Mapping
from email.utils import format_datetime
from urllib.parse import quote

from appliance import clock
from appliance.admission.limiter import Allowance
from appliance.gateway.resolving import Target

Headers = list[tuple[bytes, bytes]]

_LONGEST_HEADER = 2048


def id_headers(request_id: str, sent: Mapping[bytes, bytes]) -> Headers:
    """An id that the client sent is only echoed. Hugging Face bills by `Inference-Id`."""
    headers = [(b"x-request-id", request_id.encode()), (b"inference-id", request_id.encode())]
    theirs = sent.get(b"x-client-request-id") or sent.get(b"x-request-id")
    if theirs and len(theirs) <= 512 and theirs.isascii():
        headers.append((b"x-client-request-id", theirs))
    return headers


def limit_headers(allowance: Allowance | None) -> Headers:
    if allowance is None:
        return []
    a, headers = allowance, []
    for unit, limit, left, reset in (
        (b"requests", a.request_limit, a.requests_left, a.requests_reset_seconds),
        (b"tokens", a.token_limit, a.tokens_left, a.tokens_reset_seconds),
    ):
        if limit is not None and left is not None and reset is not None:
            headers += [
                (b"x-ratelimit-limit-" + unit, b"%d" % limit),
                (b"x-ratelimit-remaining-" + unit, b"%d" % left),
                (b"x-ratelimit-reset-" + unit, b"%.3fs" % reset),
            ]
    return headers


def version_headers(target: Target) -> Headers:
    version = target.version
    headers = [
        (b"x-model-version", version.version.encode()),
        (b"x-rollout-arm", target.arm.encode()),
    ]
    if version.manifest.engine == "simulator":
        headers.append((b"x-simulated", b"true"))
    if version.sunset_at is not None:
        sunset = format_datetime(clock.to_datetime(version.sunset_at), usegmt=True)
        headers.append((b"sunset", sunset.encode()))
    return headers


def ignored_header(names: list[str]) -> Headers:
    """The names are the client's, so they are cut short and percent-encoded."""
    if not names:
        return []
    shown = [quote(name[:80], safe="[]:") for name in dict.fromkeys(names)]
    return [(b"x-ignored-fields", ", ".join(shown).encode()[:_LONGEST_HEADER].rstrip())]
