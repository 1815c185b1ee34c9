"""Builders of tiny datasets and checkpoints, and stand-in servers on loopback."""
