"""Integrations with other packages. Each module needs its package to be installed."""
