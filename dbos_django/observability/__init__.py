"""Provides logs, traces and metrics. ``otel`` and ``prometheus`` need the extras of those names."""
