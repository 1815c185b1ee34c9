"""calib's version and its name for pip, where the lowest layer can read them."""

__version__ = "2.0.0"
DISTRIBUTION = "vla-calib"
