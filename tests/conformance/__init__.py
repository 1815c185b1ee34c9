"""Comparisons with upstream's outputs, which lie outside the repository."""
