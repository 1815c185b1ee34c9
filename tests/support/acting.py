"""What a checkpoint does with one made-up observation."""

import numpy as np

import calib
from calib.base.notices import recording
from tests.support.observations import noise_for, observe


def actions_of(folder, **keys):
    """It must load without a warning."""
    with recording() as warnings:
        policy = calib.load_policy(folder, **keys)
    assert not warnings
    return policy.act_on([observe(policy)], [noise_for(policy)])[0]


def assert_acts_as(folder, twin, **keys):
    np.testing.assert_allclose(actions_of(folder, **keys), actions_of(twin), atol=2e-5)
