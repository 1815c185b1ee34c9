"""A policy's finished work, kept in the cache under everything that decided it."""

from typing import TypeVar

import numpy as np

from calib.base.exhaustion import FullDiskError
from calib.contracts.observation import Observation
from calib.files.cache import cached, recall, store
from calib.files.fingerprints import fingerprint
from calib.policy.policy import Policy

T = TypeVar("T")


class Kept:
    """`conditions` is all that is known to decide the policy's answers, and `example` is any
    observation under those conditions."""

    def __init__(self, policy: Policy, conditions: object, example: Observation) -> None:
        self._conditions = fingerprint(conditions, _signature(policy, conditions, example))

    def get(self, kind: str, key: object, shape: type[T]) -> T | None:
        return recall(kind, (self._conditions, key), shape)

    def put(self, kind: str, key: object, value: object) -> None:
        """A full disk stops the run, which would otherwise go on for hours and then have nowhere
        to write its result. A cache that cannot be written for another reason only costs time."""
        try:
            store(kind, (self._conditions, key), value)
        except FullDiskError:
            raise
        except OSError:
            return


def _signature(policy: Policy, conditions: object, example: Observation) -> bytes:
    """The policy's answer to a fixed question.

    It shows changes that no file does, such as a variable that was set in a notebook or in the
    environment, or another version of a library.
    """
    random, shape = np.random.default_rng(0), policy.processor.noise_shape
    images = {
        name: random.integers(0, 256, image.shape, np.uint8)
        for name, image in example.images.items()
    }
    state = example.state
    if state is not None:
        # A made-up state could lie outside the policy's range, so the first real one is kept.
        state = np.array(cached("probes", conditions, list[float], state.tolist), np.float32)
    noise = random.standard_normal(shape, np.float32) if shape else None
    return policy.act(images, state, "pick it up", noise).tobytes()
