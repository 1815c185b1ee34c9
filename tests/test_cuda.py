"""Every command that computes, on a GPU against the CPU.

`TEST_DEVICE=cpu:0` runs them without one, which checks only the tests themselves.
"""

import os

import numpy as np
import pytest
import torch

import calib
from calib.cli.main import main
from tests.compact.conftest import course
from tests.conformance.reference import read, relative_error
from tests.policy.conftest import family, tiny
from tests.serve.test_command import libero_request, robot_of
from tests.support import policies
from tests.support.observations import noise_for, observe

__all__ = ["course", "family", "tiny"]

GPU = os.environ.get("TEST_DEVICE", "cuda")
DEVICES = (GPU, "cpu")
pytestmark = pytest.mark.skipif(
    GPU == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device"
)


@pytest.fixture
def job(tiny, libero):
    data = ["dataset=libero_spatial", f"dataset.path={libero}", "sampler.frames=6"]
    return lambda name: ["model=auto", f"model.checkpoint={tiny(name)}", *data, "dtype=float32"]


def answer(checkpoint, device, **options):
    policy = calib.load_policy(checkpoint, device=device, **options)
    seen = observe(policy)
    return policy.act(seen.images, seen.state, seen.task, noise_for(policy))


def test_a_set(family, job):
    found, expected = (calib.collect(*job(family), device=device) for device in DEVICES)
    rough = calib.collect(*job(family), "dtype=bfloat16", device=GPU)
    assert found.provenance["runtime"]["device"] == GPU.partition(":")[0]
    for samples, tolerance in ((found, 2e-4), (rough, 5e-2)):
        for ours, theirs in zip(samples, expected, strict=True):
            assert relative_error(ours["inputs_embeds"], theirs["inputs_embeds"]) < tolerance
    assert next(iter(found.dataloader(device=GPU)))["inputs_embeds"].is_cuda == ("cuda" in GPU)


def test_load_policy(family, tiny):
    assert relative_error(*(answer(tiny(family), device) for device in DEVICES)) < 1e-3


def test_quantize_a_policy(family, job):
    """A near tie may round the other way, so the errors are compared and not the codes."""
    found, expected = (
        calib.quantize_policy(*job(family), holdout_frames=4, device=device) for device in DEVICES
    )
    errors = [result.quality["relative_action_error"] for result in (found, expected)]
    assert errors[0] <= 1.5 * errors[1]
    for unpack in (False, True):
        on_gpu = answer(found.policy, GPU, unpack=unpack)
        assert relative_error(on_gpu, answer(found.policy, "cpu")) < 1e-3


def test_quantize_a_language_model(job, llama_cpp, tmp_path):
    samples, holdout = (
        calib.collect(*job("smolvlm"), f"sampler.part={part}").path
        for part in ("calibration", "holdout")
    )
    errors = []
    for number, device in enumerate(DEVICES):
        keys = [f"set={samples}", f"holdout={holdout}", f"llama_cpp={llama_cpp}", "name=q"]
        main(["quantize", *keys, f"device={device}", f"output_dir=on_{number}"])
        errors.append(read(tmp_path / f"on_{number}/q_quality.json")["hidden_error"])
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_evaluate_on_a_dataset(job):
    found, expected = (
        read(calib.evaluate_policy(*job("smolvla"), device=device).files["figures"])
        for device in DEVICES
    )
    assert found["by_dimension"] == pytest.approx(expected["by_dimension"], rel=1e-3)


def test_evaluate_in_a_simulator(course, tmp_path):
    checkpoint = policies.smolvla(tmp_path / "player", ("top",), 4, 4)
    keys = [f"model.checkpoint={checkpoint}", course, "simulator.episodes=3", "dtype=float32"]
    found, expected = (calib.evaluate_policy(*keys, device=d, reuse=False) for d in DEVICES)
    assert found.policy.score == expected.policy.score
    assert bool(found.policy.cost.device_peak_bytes) == ("cuda" in GPU)


def test_serve(tiny):
    answers = []
    for device in DEVICES:
        with robot_of(tiny("smolvla"), device=device) as robot:
            answers.append(robot.infer(libero_request(), "actions"))
    np.testing.assert_allclose(*answers, atol=1e-3)
