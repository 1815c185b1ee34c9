"""calib beside other quantizers, on the same frames. docs/methods.md has the commands."""
