"""Datasets: one reader per on-disk format."""
