"""Sends the spans of new records to an OTLP receiver. It needs the `otel` extra."""

import logging

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from appliance.observe import bookmarks
from appliance.observe.telemetry.series import pool_labels
from appliance.observe.telemetry.spans import Row, spans_of
from appliance.observe.telemetry_tuning import TelemetrySettings
from appliance.store.database import Store

log = logging.getLogger(__name__)

_READER = "spans"
_BATCH = 200
# What a receiver has missed beyond this many requests is given up.
_MOST_BEHIND = 100_000
_DEADLINE_SECONDS = 5


class Tracer:
    def __init__(self, settings: TelemetrySettings) -> None:
        self._share = settings.traced_share
        self._exporter = OTLPSpanExporter(settings.traces_url, timeout=_DEADLINE_SECONDS)
        self._failing = False
        # Its lines come with every retry, and quote the URL, which can hold a token.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)

    def send(self, store: Store) -> bool:
        """One batch. True when more is waiting. What was not taken is sent again."""
        with store.read():
            last = store.value("SELECT coalesce(max(seq), 0) FROM requests")
            saved = bookmarks.load(store, _READER, int)
            start = last if saved is None else max(saved, last - _MOST_BEHIND)
            query = "SELECT * FROM requests WHERE seq > ? ORDER BY seq LIMIT ?"
            rows, pools = store.rows(Row, query, [start, _BATCH]), pool_labels(store)
        spans = [
            span
            for row in rows
            if row["tenant_id"]
            for span in spans_of(row | {"pool": pools.get(row["pool_id"])}, self._share)
        ]
        if spans:
            failing = self._exporter.export(spans) is not SpanExportResult.SUCCESS
            if failing and not self._failing:
                log.warning("The receiver at `traces_url` takes no spans. They will be retried.")
            self._failing = failing
            if failing:
                return False
        if rows or saved is None:
            with store.write():
                bookmarks.save(store, _READER, rows[-1]["seq"] if rows else start)
        return len(rows) == _BATCH
