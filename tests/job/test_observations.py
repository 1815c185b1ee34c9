"""`content=observations`: what the robot saw, made without weights."""

import shutil

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.job.merge import merge


def test_a_set_of_observations_holds_the_raw_data(collect, libero, tiny_openvla, tmp_path):
    no_weights = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(tiny_openvla, tmp_path / "light", ignore=no_weights)
    samples = collect("content=observations", "model.checkpoint=light", "sampler.episodes=2")
    dataset, row = calib.open_dataset(libero), samples.frames.to_pylist()[7]
    seen, signals = samples.observation(7), dataset.signals(row["episode"])
    frame = dataset.upright_images(row["episode"], [row["step"]], "observation/wrist_image")[0]
    assert (samples.content, seen.task) == ("observations", row["task"]) and row["seq_len"] > 512
    np.testing.assert_array_equal(seen.images["wrist_image"], frame, strict=True)
    np.testing.assert_array_equal(seen.state, signals.state[row["step"]])
    np.testing.assert_array_equal(samples[7]["actions"][0, :6], signals.action[row["step"], :6])
    assert samples[7]["action_is_pad"].tolist() == [False] * 8
    merged = merge([samples, samples], tmp_path / "merged")
    assert merged.observation(-3).task == seen.task
    assert "data:image/jpeg" in merged.place.file("_report.html").read_text("utf-8")
    with pytest.raises(CalibError, match="holds no embeddings"):
        samples.dataloader()


@pytest.mark.parametrize(
    ("override", "message"),
    [("format=bin", "Use format=safetensors"), ("targets_only=true", "Leave out one")],
)
def test_what_does_not_go_with_observations_is_refused(override, message, collect):
    with pytest.raises(CalibError, match=message):
        collect("content=observations", override)


def test_a_model_that_is_no_policy_has_no_observations(libero):
    with pytest.raises(CalibError, match="is not a policy"):
        dataset = {"plugin": "auto", "path": libero}
        calib.collect(model="video_clip", dataset=dataset, content="observations")
