"""LeRobot's modes, against values that follow from their formulas."""

from dataclasses import replace

import numpy as np
import pytest

from calib.processing.normalization import Normalizer, Scaler


@pytest.mark.parametrize(
    ("mode", "statistics", "normalized"),
    [
        ("IDENTITY", {}, [3, 2e-4]),
        ("MEAN_STD", {"mean": [1, 1e-4], "std": [4, 1e-4]}, [0.5, 1 / 1.0001]),
        ("MIN_MAX", {"min": [2, -2e-4], "max": [6, 2e-4]}, [-0.5, 1]),
        ("QUANTILES", {"q01": [-1, 0], "q99": [1, 1e-3]}, [3, -0.6]),
        ("QUANTILE10", {"q10": [3, 1e-4], "q90": [5, 3e-4]}, [-1, 0]),
    ],
)
def test_each_mode_scales_as_stated_and_its_units_lead_back(mode, statistics, normalized):
    real, normalizer = np.array([3, 2e-4]), Normalizer(mode, statistics)
    np.testing.assert_allclose(normalizer(real), normalized, atol=1e-6)
    scale, offset = normalizer.units(2)
    np.testing.assert_allclose(normalized * scale + offset, real, atol=1e-7)


@pytest.mark.parametrize(("always", "narrow"), [(False, 1), (True, 0)])
def test_epsilon_stands_in_for_a_range_of_zero_or_is_added_to_every_range(always, narrow):
    statistics = {"min": [0, 0, 0], "max": [0, 1e-8, 1]}
    scaled = Normalizer("MIN_MAX", statistics, always_add_eps=always)(np.array([2e-8, 1e-8, 1]))
    np.testing.assert_allclose(scaled, [3, narrow, 1], atol=1e-6)


def test_a_scaler_clips_leaves_some_columns_alone_and_zeroes_the_constant_ones():
    scaler = Scaler.over(np.zeros(4), np.array([4, 4, 4, 0]), np.float32)
    masks = {"is_scaled": np.arange(4) != 2, "is_constant": np.arange(4) == 3}
    scaled = replace(scaler, clips=True, **masks)(np.array([1, 9, 9, 9]))
    assert scaled.dtype == np.float32 and scaled.tolist() == [-0.5, 1, 9, 0]
