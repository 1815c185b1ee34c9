"""Hydra's configuration: one folder per group, one file per option."""
