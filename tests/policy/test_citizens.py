"""The models that serving's and evaluating's own tests do not use, through both."""

import numpy as np
import pytest

import calib
from tests.serve.robots import serving
from tests.support import checkpoints
from tests.support.observations import noise_for, observe


@pytest.mark.parametrize("name", ["pi0", "groot", "openvla_oft_film"])
def test_it_is_served_evaluated_and_written_for_actquant(name, copy, libero, set_of):
    path, options = copy(name), {}
    if name == "openvla_oft_film":
        path, options = checkpoints.add_diffusion(path), {"diffusion_steps": 2}
    policy = calib.load_policy(path, **options)
    seen, noise = observe(policy), noise_for(policy)
    keys = ("observation/image", "observation/wrist_image", "observation/state", "prompt", "noise")
    request = dict(zip(keys, (*seen.images.values(), seen.state, seen.task, noise), strict=True))
    with serving("openpi", policy) as robot:
        np.testing.assert_allclose(robot().infer(request), policy.act_on([seen], [noise])[0], 1e-5)

    where = {"model": {"checkpoint": path, **options}, "dataset": {"path": libero}}
    figures = calib.evaluate_policy("dataset=libero_spatial", "sampler.frames=2", **where).files
    assert '"frames": 2' in figures["figures"].read_text()
    pixels = set_of(path, "format=actquant")[0]["pixel_values"]
    assert len(pixels) == (12 if options else 3)  # OFT has six planes for each camera.
