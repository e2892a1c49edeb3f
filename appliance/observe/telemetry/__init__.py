"""Prometheus metrics and OpenTelemetry spans, both made from the records."""
