"""OpenVLA's normalisation of actions and states to [-1, 1], and the tokens for its actions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.processing.normalization import Normalizer, Scaler, sound_statistics

VOCABULARY = 32000
_EDGES = np.linspace(-1, 1, 256)
BIN_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_MOTIONS = 6


@dataclass(frozen=True, kw_only=True)
class OpenVLANormalizer(Normalizer):
    mask: list[bool]
    """Which columns are scaled."""

    @classmethod
    def read(cls, stated: Mapping[str, Any], signal: str, of_joints: bool) -> Self:
        """Joints are scaled by their extremes. Other actions are scaled by their quantiles, and
        their gripper stays as it is."""
        extremes = ("min", "max") if stated.keys() & {"min", "max"} else ()
        mode = "MIN_MAX" if of_joints and extremes else "QUANTILES"
        names = (*extremes, *Normalizer(mode, stated).needs)
        width = len(sound_statistics(stated, names, signal)[0])
        usual = [of_joints or signal != "action" or column < _MOTIONS for column in range(width)]
        mask = stated.get("mask", usual)
        if not isinstance(mask, list) or len(mask) != width or any(m not in (0, 1) for m in mask):
            raise CalibError(
                f"The checkpoint's {signal} mask is not {width} values of true or false. "
                "Mend it, or use the dataset's statistics with model.statistics=dataset."
            )
        return cls(mode, stated, signal=signal, mask=list(map(bool, mask)))

    @cached_property
    def scaler(self) -> Scaler:
        """As in training, which clips, and zeroes the columns that never change."""
        low, high = self.pair
        scaler = Scaler.over(low, high - low + self.eps, np.float32)
        least, most = (np.array(self.statistics.get(end, np.nan), float) for end in ("min", "max"))
        mask, is_constant = np.array(self.mask), np.ravel(least) == np.ravel(most)
        units = np.where(mask, scaler.units, [[1], [0]])
        return replace(scaler, units=units, clips=True, is_scaled=mask, is_constant=is_constant)

    def as_deployed(self, values: Array) -> Array:
        """Upstream's deployment does not zero the constant columns."""
        return replace(self.scaler, is_constant=False)(values)

    def recorded(self) -> dict[str, Any]:
        return {"low": self.pair[0].tolist(), "high": self.pair[1].tolist(), "mask": self.mask}


def encode(actions: Array) -> Array:
    return np.asarray(VOCABULARY - _EDGES.searchsorted(actions.clip(-1, 1), "right"), np.int64)
