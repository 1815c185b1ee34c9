"""Judging a policy: in a simulator, or against recorded actions."""
