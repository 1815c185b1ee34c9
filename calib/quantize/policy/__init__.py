"""From a checkpoint and observations to a compact policy, with a measured error."""
