"""The ways to choose a matrix's codes."""
