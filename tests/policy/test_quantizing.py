"""`calib quantize` on whole policies."""

import numpy as np
import pytest

import calib
from calib.quantize.measures import relative_error
from tests.support import datasets


@pytest.fixture
def quantize(tiny, libero):
    def run(family, *overrides):
        where = [
            f"model.checkpoint={tiny(family)}",
            "dataset=libero_spatial",
            f"dataset.path={libero}",
        ]
        return calib.quantize_policy(*where, "sampler.frames=12", "holdout_frames=4", *overrides)

    return run


def answers(checkpoint, samples):
    policy = calib.load_policy(checkpoint)
    noises = [sample.get("noise") for sample in samples]
    return policy.act_on([samples.observation(n) for n in range(len(samples))], noises)


def test_every_family_beats_plain_rounding_and_reports_its_true_error(family, quantize, tiny):
    result = quantize(family)
    quality, holdout = result.quality, calib.load(result.quality["holdout"]["location"])
    error = relative_error(answers(result.policy, holdout), answers(tiny(family), holdout))
    assert quality["relative_action_error"] == pytest.approx(error, rel=1e-3)
    assert 0 < error < 0.8 * quality["yardsticks"]["plain"]
    assert np.isfinite(list(quality["error_by_part"].values())).all()


def test_a_loaded_policy_takes_observations_from_cameras_of_other_names(
    family, tiny, set_of, tmp_path
):
    data = datasets.raw_libero(tmp_path / "raw")
    samples = set_of(tiny(family), "content=observations", "format=safetensors", data=data)
    first, last = answers(tiny(family), samples)
    assert not np.array_equal(first, last)
