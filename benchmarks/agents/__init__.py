"""Token streams and long conversations. Run `python -m benchmarks.agents`."""
