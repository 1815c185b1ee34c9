"""Formats: how samples lie on disk."""
