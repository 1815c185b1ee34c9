"""`calib.job.production`, as an executor plugin imports it."""

from calib.job.producer import Producer
from calib.job.producer import Slice as Piece

__all__ = ["Piece", "Producer"]
