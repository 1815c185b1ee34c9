"""Each family against the answer that upstream's code gave. It needs no reference data."""

import numpy as np
import pytest

import calib
from tests.upstream.cases import CASES, TASK, read_expected


@pytest.mark.parametrize("name", CASES)
def test_it_acts_as_upstream_does(name, tmp_path):
    case = CASES[name]
    policy = calib.load_policy(case.checkpoint(tmp_path / name), **case.options)
    images = dict(zip(policy.cameras, case.images.values(), strict=True))
    found, expected = policy.act(images, case.state, TASK, case.noise), read_expected(name)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
