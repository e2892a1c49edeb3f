"""The `[telemetry]` section of the settings."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct


class TelemetrySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    metrics: bool = True
    metrics_host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    # When it is taken, or 0, any free port is used.
    metrics_port: Annotated[int, Meta(ge=0, le=65535)] = 9464
    # An OTLP/HTTP receiver of traces, like http://127.0.0.1:4318/v1/traces. Empty: no spans.
    traces_url: str = ""
    # Of the requests that come with no `traceparent`.
    traced_share: Annotated[float, Meta(ge=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        url = urlsplit(self.traces_url)
        if self.traces_url and not (url.scheme in ("http", "https") and url.hostname):
            raise ValueError('traces_url must be an http or https URL, or "" for no spans')
