"""Alerts: what is wrong now, when it began and ended, and who is told."""
