"""A policy server for the clients that robots and benchmarks already have."""
