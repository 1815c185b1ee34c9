"""Models: each turns a pick into the arrays that its network receives."""
