"""RLDS (TFDS) datasets, read without TensorFlow."""

from calib.plugins.datasets.rlds.dataset import RLDS, RLDSOptions

__all__ = ["RLDS", "RLDSOptions"]
