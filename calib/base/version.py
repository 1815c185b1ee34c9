"""calib's version and its name for pip, where the lowest layer can read them."""

__version__ = "1.1.1"
DISTRIBUTION = "vla-calib"
