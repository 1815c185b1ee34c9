"""`calib quantize target=`."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import calib
from calib.base.errors import CalibError
from calib.policy.weights import read_tensor
from tests.support.targets import model_at, read_gguf, values_of
from tests.targets import runnable


@pytest.fixture
def quantize(libero):
    data = ["dataset=libero_spatial", f"dataset.path={libero}", "sampler.frames=4"]
    return lambda path, *more: calib.quantize_policy(
        f"model.checkpoint={path}", *data, "holdout_frames=0", "output_dir='my results'", *more
    )


def test_every_target_holds_the_values_that_were_measured(quantize, tmp_path):
    path = runnable.smolvla(tmp_path / "original")
    result = quantize(path, "target=[checkpoint,vla_cpp,llama_cpp]", "type=Q4_K")
    tensors, files = model_at(result.policy).tensors, result.files
    name = f"{tensors.language}.layers.0.mlp.down_proj.weight"
    assert tensors.stored(name).kind == "Q4_0"  # Neither GGUF file takes a padded Q4_K.
    found = [
        load_file(files["checkpoint"] / "model.safetensors")[name],
        values_of(read_gguf(files["vla_cpp"] / "smolvla.gguf")[1]["vlm.blk.0.ffn_down.weight"]),
        values_of(read_gguf(files["llama_cpp"] / "language.gguf")[1]["blk.0.ffn_down.weight"]),
    ]
    assert all(np.array_equal(values, read_tensor(tensors.stored(name))) for values in found)
    (command,) = (line for line in result.quality["deployment"] if line.startswith("vla-cli"))
    assert Path(shlex.split(command)[2]).samefile(files["vla_cpp"] / "smolvla.gguf")


def test_a_refusal_comes_before_any_rounding(quantize, tmp_path):
    path = runnable.smolvla(tmp_path / "original", add_image_special_tokens=True)
    with pytest.raises(CalibError, match="ignores add_image_special_tokens"):
        quantize(path, "target=vla_cpp")
    assert not Path("my results").exists()
