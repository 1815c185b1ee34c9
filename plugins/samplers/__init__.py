"""Samplers: which moments go into a set."""
