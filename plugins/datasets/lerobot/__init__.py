"""LeRobot datasets, v2.0 to v3.0, read with pyarrow and PyAV."""

from calib.plugins.datasets.lerobot.dataset import LeRobot

__all__ = ["LeRobot"]
