"""Every LeRobot command imports this, so it only registers the configuration."""

from lerobot_policy_calib.configuration_calib import CalibConfig

__all__ = ["CalibConfig"]
