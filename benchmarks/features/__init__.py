"""The rows of `python -m benchmarks`."""
