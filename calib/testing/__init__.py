"""Checks that a plugin keeps the promises of its contract. They need no test framework.

Each takes a class or a registered name, and the plugin's options as keywords.
"""

from calib.testing.dataset import check_dataset
from calib.testing.format import check_format
from calib.testing.method import check_method
from calib.testing.model import check_model
from calib.testing.promises import ContractError
from calib.testing.sampler import check_sampler

__all__ = [
    "ContractError",
    "check_dataset",
    "check_format",
    "check_method",
    "check_model",
    "check_sampler",
]
