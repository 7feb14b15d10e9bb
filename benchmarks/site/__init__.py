"""The Django project, of one app, that our side of the benchmarks runs in."""
