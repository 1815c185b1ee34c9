"""Products in bfloat16 while calibrating: where they are taken, and what they may change."""

import pytest
import torch

import calib
from calib.base.runtime import Runtime
from calib.files.compact import MANIFEST, read_manifest
from calib.nn import kernels
from calib.plugin import round_matrix
from calib.policy.recognition import open_model
from calib.policy.weights import read_tensor
from calib.quantize.ggml import rounding
from calib.quantize.policy.compact import CompactWriter


@pytest.fixture
def quantize(tiny, libero, monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_PACKING", 1)
    monkeypatch.setattr(rounding, "has_bfloat16", lambda device: True)  # Or it is emulated.

    def run(family, *keys, **options):
        data = "dataset=libero_spatial", f"dataset.path={libero}"
        keys = "sampler.frames=4", "holdout_frames=0", *keys
        return calib.quantize_policy(f"model.checkpoint={tiny(family)}", *data, *keys, **options)

    return run


def shown(quantize, family, *keys):
    """Each matrix's weight and Hessian, as a method gets them. It rounds alike in every run."""
    seen = {}

    def method(weight, type, statistics):
        seen[statistics.name] = weight.clone(), statistics.hessian
        return round_matrix(weight, type)

    quantize(family, *keys, method=method)
    return seen


def test_a_method_gets_the_exact_weights_and_nearly_the_same_inputs(family, quantize, tiny):
    exact, rough = (shown(quantize, family, f"dtype={dtype}") for dtype in ("float32", "bfloat16"))
    tensors = open_model({"plugin": "auto", "checkpoint": str(tiny(family))}).tensors
    for name, (weight, _) in rough.items():
        assert torch.equal(weight, read_tensor(tensors.stored(name)).float())
    errors = [(rough[name][1] - own).norm() / own.norm() for name, (_, own) in exact.items()]
    assert 0 < max(errors) < 0.02


@pytest.mark.parametrize("key", ["type=Q5_0", "type=Q8_0", "damping=0.001"])
def test_fine_rounding_is_calibrated_in_float32(key, quantize):
    exact, other = (
        shown(quantize, "smolvla", key, f"dtype={dtype}") for dtype in ("float32", "bfloat16")
    )
    torch.testing.assert_close(other, exact, rtol=0, atol=0)


def test_hardware_without_bfloat16_is_not_slowed_by_it(monkeypatch):
    for has_it in (False, True):
        monkeypatch.setattr(rounding, "has_bfloat16", lambda device, has_it=has_it: has_it)
        assert rounding.may_be_rough("Q4_0", Runtime(dtype="bfloat16"), 0.02) == has_it


def test_a_stopped_run_continues_with_the_same_bytes(quantize, monkeypatch):
    def files(folder):
        result = quantize("smolvla", "dtype=bfloat16", f"output_dir={folder}")
        return read_manifest(result.policy / MANIFEST).files

    def stopping(self, tensors, add=CompactWriter.add):
        add(self, tensors)
        if any("encoder.layers.1." in name for name in tensors):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CompactWriter, "add", stopping)
        files("out")
    assert files("out") == files("whole")
