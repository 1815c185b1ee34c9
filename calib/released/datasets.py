"""`calib.datasets`, whose names now lie in two modules."""

from calib.contracts.detection import UnknownFormatError, detect_format
from calib.job.datasets import build_dataset

__all__ = ["UnknownFormatError", "build_dataset", "detect_format"]
