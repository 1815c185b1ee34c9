"""Each preset crops, compresses and executes chunks as its upstream's script does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from calib import CalibError
from calib.base import registry
from calib.cli.composition import compose_request
from calib.cli.request import plugin_config
from calib.contracts.conventions import CONVENTIONS
from calib.evaluate.opening import open_policies
from calib.evaluate.rollout import Rollout
from calib.evaluate.settings import EvaluateSettings
from calib.plugins.models.openvla import pictures
from tests.evaluate.course import SHADES, Course, Lane
from tests.evaluate.test_closed_loop import evaluate
from tests.support import groot, policies
from tests.support.running import edit_json
from tests.support.targets import model_at

FRAME = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)


@pytest.fixture
def plain_openvla(tiny_openvla):
    return shutil.copytree(tiny_openvla, Path("plain"), ignore=shutil.ignore_patterns("*.pt"))


def pictures_in(preset, checkpoint, *overrides):
    keys = [f"simulator={preset}", f"model.checkpoint={checkpoint}", *overrides]
    request = compose_request("evaluate", keys)
    settings = EvaluateSettings(model=plugin_config(request, "model"), baseline=str(checkpoint))
    _, options = registry.parse("simulator", request.config["simulator"])
    opened = open_policies(settings, options.model_options or {})
    return [model.processor().picture(FRAME) for model in opened]


@pytest.mark.parametrize("model", ["auto", "openvla_autoregressive", "openvla"])
def test_in_libero_openvla_sees_a_compressed_and_cropped_picture(plain_openvla, model):
    upstreams = pictures.center_crop(pictures.resize(pictures.through_jpeg(FRAME)))
    for picture in pictures_in("libero", plain_openvla, f"model={model}"):
        np.testing.assert_array_equal(picture, upstreams)


def test_the_users_keys_outrank_the_presets(plain_openvla):
    own, _ = pictures_in("libero", plain_openvla, "model.center_crop=false", "model.jpeg=false")
    np.testing.assert_array_equal(own, pictures.resize(FRAME))


def test_elsewhere_plain_openvla_is_cropped_only_if_its_statistics_are_liberos(plain_openvla):
    cropped = pictures.center_crop(pictures.resize(FRAME))
    np.testing.assert_array_equal(model_at(plain_openvla).processor().picture(FRAME), cropped)
    file = plain_openvla / "dataset_statistics.json"
    file.write_text(json.dumps({"bridge_orig": json.loads(file.read_text()).popitem()[1]}))
    named = plain_openvla.rename("openvla-7b-finetuned-libero-spatial")
    np.testing.assert_array_equal(
        model_at(named).processor().picture(FRAME), pictures.resize(FRAME)
    )


@pytest.mark.parametrize(
    ("preset", "overrides", "executed"),
    [
        ("libero_lerobot", [], 2),
        ("metaworld_lerobot", [], 2),
        ("metaworld_lerobot", ["simulator.actions_per_chunk=3"], 3),
        ("metaworld", [], 4),
    ],
)
def test_lerobots_presets_execute_n_action_steps(tiny, preset, overrides, executed, monkeypatch):
    folder = shutil.copytree(tiny(), Path("copy"))
    edit_json(folder / "config.json", n_action_steps=2)
    keys = compose_request("evaluate", [f"simulator={preset}", *overrides]).config["simulator"]
    looked_at, state = set(), Lane.state
    monkeypatch.setattr(Lane, "state", lambda lane: looked_at.add(len(lane.actions)) or state(lane))
    evaluate(
        folder, tasks="far", first_seed=50, episodes=1, actions_per_chunk=keys["actions_per_chunk"]
    )
    assert sorted(looked_at) == list(range(0, 10, executed))


def test_a_gripper_from_0_to_1_is_refused_by_a_simulator_that_opens_at_minus_1(tiny, monkeypatch):
    for name, value in (("action_width", 7), ("convention", CONVENTIONS["libero"])):
        monkeypatch.setattr(Course, name, value)
    folder, action = shutil.copytree(tiny(action=7), Path("copy")), policies.statistics(7)
    for name, value in {"min": 0, "q01": 0, "mean": 0.5, "std": 0.5, "q99": 1, "max": 1}.items():
        action[name][6] = value
    policies.write_statistics(folder, policies.statistics(4), action)
    with pytest.raises(CalibError, match="has gripper values from 0, and those of libero start"):
        evaluate(folder)


def test_a_trained_camera_that_the_simulator_lacks_must_be_named_as_absent(tiny):
    checkpoint = tiny(cameras=("top", "side"))
    with pytest.raises(CalibError, match=r"'model.absent_cameras=\[side\]'"):
        evaluate(checkpoint)
    evaluation, _ = evaluate(checkpoint, episodes=1, model={"absent_cameras": ["side"]})
    assert evaluation.protocol["cameras"] == {"observation.images.top": "top"}


def test_a_policy_that_was_trained_on_a_history_gets_the_real_one(monkeypatch):
    robot = groot.robot({"arm": 4}, {"arm": 4}, frames=(-5, 0))
    checkpoint = groot.describe(groot.native(Path("groot").resolve()), {"libero_sim": robot})
    steps_seen, observe = [], Rollout.observe

    def noting(rollout):
        frames = next(iter((observation := observe(rollout)).images.values()))
        steps_seen.append(((frames[:, 0, 0, 0] - SHADES["top"]) // 4).tolist())
        return observation

    monkeypatch.setattr(Rollout, "observe", noting)
    cameras = {"image": "top", "wrist_image": "wrist"}
    evaluate(checkpoint, tasks="far", first_seed=50, episodes=1, max_steps=13, cameras=cameras)
    assert steps_seen[-4:] == [[0, 0], [0, 4], [3, 8], [7, 12]]


def test_lerobot_executes_8_actions_of_a_groot_that_decodes_as_nvidias_libero_checkpoint():
    folder = groot.for_lerobot(Path("groot").resolve(), chunk_size=16, n_action_steps=16)
    assert model_at(folder).actions_per_chunk == 16
    modalities, statistics = groot.robot()
    config = {"modality_config": modalities, "raw_stats": statistics}
    decoding = {"registry_name": "groot_n1_7_action_decode_v1", "config": config}
    policies.write(folder, {"policy_postprocessor.json": {"steps": [decoding]}})
    assert model_at(folder).actions_per_chunk == 8
