"""Logs, traces and metrics. ``otel`` and ``prometheus`` each need the extra of that name."""
