"""A policy that a plugin changes, against the policy that its files describe."""

import shutil
from pathlib import Path

import pytest

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.opening import open_policies
from calib.evaluate.settings import EvaluateSettings
from calib.policy.recognition import open_model
from tests.evaluate.course import ROBOT, Course, CourseOptions
from tests.support import adapters, authoring, datasets

PLUGIN = """
import os

from calib.plugins.models.smolvla import SmolVLA, SmolVLAOptions

SHIFT = 20


class ShiftedOptions(SmolVLAOptions):
    column: int = 6


class Shifted(SmolVLA):
    options: ShiftedOptions

    def build(self, use):
        def shift(layer, inputs, velocity):
            velocity[..., self.options.column] += SHIFT + int(os.environ.get("MORE_SHIFT", 0))

        network = super().build(use)
        (last,) = (m for name, m in network.named_modules() if name.endswith("action_out_proj"))
        last.register_forward_hook(shift)
        return network

    def policy(self, runtime, processor=None, *, fast=True, unpack=False):
        return super().policy(runtime, processor, fast=False, unpack=unpack)
"""
PROJECT = """
[project.entry-points."calib.models"]
shifted = "calib_example.shifted:Shifted"
[project.entry-points."calib.configs"]
example = "calib_example.conf"
"""


@pytest.fixture
def plugin(tmp_path):
    files = {
        "pyproject.toml": PROJECT,
        "calib_example/__init__.py": "",
        "calib_example/shifted.py": PLUGIN,
        "calib_example/conf/__init__.py": "",
        "calib_example/conf/model/shifted.yaml": "plugin: shifted\ncheckpoint: null\ncolumn: 6",
    }
    for name, text in files.items():
        datasets.write(tmp_path / "source" / name, text.encode())
    with authoring.installed(tmp_path / "source", tmp_path / "installed") as package:
        yield package / "shifted.py"


def evaluate(checkpoint, data, *overrides, **keys):
    job = [f"model.checkpoint={checkpoint}", f"dataset.path={data}", "sampler.frames_per_episode=1"]
    return calib.evaluate_policy(*job, "sampler.episodes=6", "dtype=float32", *overrides, **keys)


def test_the_baseline_is_opened_as_its_files_say_and_an_edit_gives_new_figures(plugin, tiny, data):
    checkpoint = tiny(**ROBOT)
    job = (checkpoint, data, "model=shifted", f"baseline={checkpoint}", "grippers=[6]")
    first = evaluate(*job)
    assert (first.comparison.verdict, first.comparison.causes[0]) == ("worse", "action 6")
    assert first.policy.score.gripper_error > 10 * first.baseline.score.gripper_error
    assert first.warnings == []
    page = first.files["report"].read_text()
    assert "policy was opened as shifted (calib_example.shifted:Shifted), with column=6." in page
    assert "baseline was opened as smolvla (calib.plugins.models.smolvla:SmolVLA)." in page

    authoring.edit(plugin, "SHIFT = 20", "SHIFT = 0")
    edited = evaluate(*job)
    assert edited.policy.score.gripper_error == pytest.approx(
        first.baseline.score.gripper_error, rel=1e-4
    )
    assert edited.files["figures"] != first.files["figures"]


def test_keys_open_the_baseline_another_way_and_a_policy_against_itself_is_told(plugin, tiny, data):
    checkpoint = tiny(**ROBOT)
    job = (checkpoint, data, "model=shifted", f"baseline={checkpoint}", "baseline_model=shifted")
    other = evaluate(*job, baseline_options={"column": 0})
    assert other.baseline.policy["options"]["column"] == 0 and other.warnings == []
    assert other.baseline.score.by_dimension[0] > 10 * other.policy.score.by_dimension[0]
    (warning,) = evaluate(*job).warnings
    assert "compared with itself" in warning
    with pytest.raises(CalibError, match=r"(?s)baseline=.* cannot be opened.*'model.colum'"):
        evaluate(*job, "baseline_options={colum:0}")
    with pytest.raises(CalibError, match="Add baseline=PATH"):
        evaluate(checkpoint, data, "baseline_model=shifted")


def test_no_episode_is_reused_after_a_change_that_no_file_shows(plugin, tiny, monkeypatch):
    def first_action():
        course = Course(CourseOptions(tasks=["far"], episodes=1))
        model = open_model({"plugin": "shifted", "checkpoint": str(tiny()), "column": 0})
        ClosedLoop(course, model, None, Runtime()).run()
        return [action[0] for action in course.actions["far", 0][:1]]

    (before,) = first_action()
    assert first_action() == []
    monkeypatch.setenv("MORE_SHIFT", "20")
    (after,) = first_action()
    assert abs(after - before) > 10


def options(policy, baseline, **keys):
    model = {"plugin": "auto", "checkpoint": str(policy), **keys}
    opened = open_policies(EvaluateSettings(model=model, baseline=str(baseline)), {})
    return [(one.options.num_images, one.options.unnorm_key) for one in opened]


def test_another_checkpoint_shares_the_keys_and_the_same_one_only_its_robot(tiny_openvla):
    keys = {"num_images": 1, "unnorm_key": "libero_spatial_no_noops"}
    robot, copy = keys["unnorm_key"], shutil.copytree(tiny_openvla, Path("copy"))
    assert options(tiny_openvla, copy, **keys) == [(1, robot), (1, robot)]
    assert options(tiny_openvla, tiny_openvla, **keys) == [(1, robot), (2, robot)]


def test_a_baseline_of_another_family_takes_none_of_the_keys(tiny_openvla, tiny):
    model = {"plugin": "auto", "checkpoint": str(tiny_openvla), "statistics": "dataset"}
    _, baseline = open_policies(EvaluateSettings(model=model, baseline=str(tiny())), {})
    assert (baseline.family, baseline.options.statistics) == ("smolvla", "auto")


def test_an_adapters_base_is_given_to_its_own_folder_and_to_no_other(tiny, data, tmp_path):
    base = tiny(**ROBOT)
    run, _ = adapters.fine_tune(base, tmp_path, base_model_name_or_path=None)
    model = {"checkpoint": str(run), "adapter_base": str(base)}
    _, other = open_policies(
        EvaluateSettings(model={"plugin": "auto", **model}, baseline=str(base)), {}
    )
    assert other.options.adapter_base is None
    job = (f"dataset.path={data}", "method=plain", "sampler.frames=2", "holdout_frames=0")
    made = calib.quantize_policy(*job, model=model)
    compact = {"plugin": "auto", "checkpoint": str(made.policy)}
    _, original = open_policies(EvaluateSettings(model=compact), {})
    assert (original.checkpoint.label, original.options.adapter_base) == (str(run), str(base))
