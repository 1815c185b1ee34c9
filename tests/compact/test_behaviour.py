"""What a policy's report says of its behaviour and its speed."""

import gguf
import numpy as np
import pytest
import torch

import calib
from calib.contracts.observation import Observation
from calib.evaluate.opening import open_policies
from calib.evaluate.settings import EvaluateSettings
from calib.nn.blocks import TYPES
from calib.plugins.targets.vla_cpp.inputs import ggml_rounding
from calib.quantize.policy.behaviour import jerk_ratio, moved_and_relit, worst_action
from calib.quantize.policy.speed_report import add_speed
from calib.report.report import Report
from tests.targets import runnable


def test_a_shifted_frame_is_moved_by_a_thirty_second_and_relit():
    history = np.zeros((2, 64, 128, 3), np.uint8)
    history[:, 30, 60] = 100
    changed = moved_and_relit(Observation({"top": history}, np.ones(2), "go"), 3)
    times, rows, columns = changed.images["top"][..., 0].nonzero()
    assert times.tolist() == [0, 1] and {*abs(rows - 30)} == {2} and {*abs(columns - 60)} == {4}
    assert changed.images["top"].max() in (80, 120) and changed.task == "go"


def test_the_worst_action_and_the_jerk():
    exact = np.stack([np.arange(6.0) ** 3, np.zeros(6)], 1)[None].repeat(3, 0)
    rough = exact.copy()
    rough[1, 4, 1] = np.sqrt(np.mean(np.arange(6.0) ** 6)) / 2
    assert worst_action(rough, exact) == (1, 4, pytest.approx(0.5))
    assert jerk_ratio(2 * exact + np.arange(6)[:, None] ** 2, exact) == pytest.approx(2)
    assert jerk_ratio(rough[:, :3], exact[:, :3]) is None


@pytest.mark.parametrize(
    ("seconds", "fps", "words", "is_good"),
    [
        (0.19, 20, "ready before the last one is used up", True),
        (
            0.21,
            20,
            "would wait for each chunk: it takes 210 ms, and 4 actions at 20 Hz last 200",
            False,
        ),
        (0.5, None, "up to 8 actions a second", True),
    ],
)
def test_whether_a_chunk_is_ready_in_time(seconds, fps, words, is_good, made):
    changes = {
        "latency_seconds": {"original": 1, "compact": seconds},
        "chunk": {"actions": 4, "fps": fps},
    }
    add_speed(report := Report("speed"), made.quality | changes)
    ((text, found, _),) = report.verdicts
    assert words in text and found == is_good


def test_a_rerun_with_a_rate_or_other_threads_is_timed_again(job):
    keys = [*job, "holdout_frames=0", "output_dir=out"]
    assert calib.quantize_policy(*keys, "threads=1").quality["chunk"]["fps"] is None
    keys.append("dataset.fps=20")
    assert calib.quantize_policy(*keys, "threads=1").quality["chunk"]["fps"] == 20
    assert calib.quantize_policy(*keys, "threads=2").quality["threads"] == 2


def test_the_originals_bars_have_their_own_colour(made):
    page = made.files["report"].read_text()
    assert page.count('class="bar baseline"') == 5 and ".bar.baseline" in page


def test_the_error_of_taking_fewer_steps_counts(job):
    quality = calib.quantize_policy(*job, "type=F32", "table=F32", "model.num_steps=1").quality
    assert quality["relative_action_error"] == pytest.approx(quality["yardsticks"]["steps"], 1e-3)
    assert quality["relative_action_error"] > 0.01 > 100 * max(quality["error_by_part"].values())


def test_the_original_of_a_diffusion_head_keeps_its_steps(tiny, data):
    keys = [f"model.checkpoint={tiny('openvla_oft_diffusion')}", *data, "method=plain"]
    keys += ["model.diffusion_training_steps=2", "sampler.frames=1", "holdout_frames=1"]
    result = calib.quantize_policy(*keys, "type=F32", "table=F32", "model.num_steps=1")
    assert result.quality["relative_action_error"] > 0.01
    settings = EvaluateSettings(model={"plugin": "auto", "checkpoint": str(result.policy)})
    assert [model.num_steps for model in open_policies(settings, {})] == [1, 2]


def test_ggmls_inputs_are_rounded_as_its_own_package_does():
    x, kind = (
        torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0)),
        gguf.GGMLQuantizationType.Q8_0,
    )
    x[0, 0] = 0
    expected = gguf.dequantize(gguf.quantize(x.numpy(), kind), kind)
    np.testing.assert_array_equal(ggml_rounding(TYPES["Q4_0"])(x), expected)
    assert ggml_rounding(TYPES["BF16"]) is None


def test_the_error_for_vla_cpp_counts_its_rounding_of_inputs(job, tmp_path):
    keys = [f"model.checkpoint={runnable.BUILDERS['smolvla'](tmp_path / 'original')}", *job[1:]]
    rounded = calib.quantize_policy(*keys, "type=Q8_0", "target=vla_cpp")
    alone = calib.quantize_policy(*keys, recipe=rounded.files["recipe"]).quality
    assert rounded.quality["imitated"] == "vla_cpp" and alone["imitated"] is None
    assert rounded.quality["relative_action_error"] > 1.05 * alone["relative_action_error"]
    assert "was not timed" in rounded.files["report"].read_text()
