"""calib's version, where the lowest layer can read it."""

__version__ = "1.1.1"
