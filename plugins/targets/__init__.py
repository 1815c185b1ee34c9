"""Targets: a compact policy, as another program runs it."""
