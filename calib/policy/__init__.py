"""Whole policies: recognising a checkpoint, loading its weights, and running it."""
