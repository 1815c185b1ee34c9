"""Executors: where the slices of a plan are computed."""
