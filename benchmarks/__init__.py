"""Speed, beside other engines and as the work grows. See ``python -m benchmarks --help``."""
