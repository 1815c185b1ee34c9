"""Exported with type=F32, each reference case gives upstream's actions in ONNX Runtime.

An export takes several seconds, so `make test` runs three cases, and `make test-slow` the rest.
"""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import calib
from tests.conformance import test_groot as groot
from tests.conformance import test_oft_variants as oft
from tests.conformance.reference import MODELS, POLICY, assert_close, read, writable_copy
from tests.conformance.test_models import acted, eo1, load_case
from tests.conformance.test_oft_variants import built
from tests.conformance.test_openvla import GOLDEN, dataset
from tests.support.policies import set_step
from tests.support.running import edit_json
from tests.support.targets import write

__all__ = ["built", "dataset"]

TOLERANCE = 1e-3


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def exported(tmp_path):
    def export(checkpoint, **options):
        written = write("onnx", checkpoint, tmp_path / "out", "F32", table="F32", **options)
        return calib.load_policy(written.folder)

    return export


@pytest.mark.parametrize(
    ("plugin", "name"),
    [
        *[slow("smolvla", "basic"), ("smolvla", "options"), slow("pi0", "basic")],
        *[("pi0", "relative"), slow("pi05", "basic"), slow("pi05", "out_of_range")],
    ],
)
def test_prefix_policies(plugin, name, exported, tmp_path):
    case, folder = load_case(plugin, name)
    checkpoint = writable_copy(MODELS / plugin / "checkpoint", tmp_path / "checkpoint")
    edit_json(checkpoint / "config.json", **case["config_overrides"])
    if case["config_overrides"].get("use_relative_actions"):
        set_step(checkpoint, "relative_actions_processor", enabled=True)
    policy = exported(checkpoint, base=str(MODELS / plugin / "backbone"))
    policy.processor.leave_out([c for c in policy.processor.cameras if c not in case["images"]])
    assert_close(acted(policy, case), np.load(folder / "golden.npz")["actions"], TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exact", "resized", "lerobot"])
def test_eo1(name, exported):
    case, folder = load_case("eo1", name)
    golden = np.load(folder / ("golden.npz" if name == "lerobot" else "golden_infer.npz"))
    options = {"base": str(MODELS / "eo1/backbone"), "robot": case.get("repo_id")}
    policy = exported(eo1(case).checkpoint.label, **options)
    assert_close(acted(policy, case), golden["actions"], TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episode", "episode_no_meta"])
def test_rynnvalue(name, exported, tmp_path):
    case, folder = load_case("rynnvalue", name)
    checkpoint = writable_copy(MODELS / "rynnvalue/checkpoint", tmp_path / "checkpoint")
    edit_json(checkpoint / "processor_config.json", **case["processor_overrides"])
    policy = exported(
        checkpoint, **{k: case[k] for k in ("robot_description", "camera_description")}
    )
    seconds = policy.act({policy.cameras[0]: np.stack(case["pictures"])}, task=case["instruction"])
    assert_close(seconds[:, 0], np.load(folder / "golden.npz")["pred_value"].mean(0), TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["basic", "libero", "droid", "lerobot", "lerobot_absolute"])
def test_groot(name, exported, tmp_path):
    folder = groot.CASES / name
    case = read(folder / "input.json")
    options = {"base": str(groot.CASES / "backbone"), "base_model": str(groot.CASES / "checkpoint")}
    policy = exported(
        groot.checkpoint_of(case, tmp_path), embodiment=case["embodiment_tag"], **options
    )
    images = {
        camera: np.stack([Image.open(folder / f).convert("RGB") for f in np.atleast_1d(files)])
        for camera, files in case["images"].items()
    }
    state, noise = np.float32(case["state"]["observation.state"]), np.load(folder / case["noise"])
    actions = policy.act(images, state, case["task"], noise)
    assert_close(actions, np.load(folder / "golden.npz")["actions"], TOLERANCE)


def test_oft_with_film(built, exported):
    case, golden = read(oft.CASES / "film/input.json"), np.load(oft.CASES / "film/golden.npz")
    images = {camera: oft.picture("film", file) for camera, file in case["images"].items()}
    actions = exported(built / "film").act(images, np.array(case["state"]["state"]), case["task"])
    assert_close(actions, golden["actions"], TOLERANCE)


@pytest.mark.slow
def test_oft_with_diffusion(built, exported):
    folder, policy = oft.CASES / "diffusion", exported(built / "diffusion", center_crop=False)
    case, golden = read(folder / "input.json"), np.load(folder / "golden.npz")
    images = {
        c: oft.picture("diffusion", f"prepared_{n}.png") for n, c in enumerate(policy.cameras)
    }
    actions = policy.act(images, golden["state"], case["task"], np.load(folder / "noise.npy"))
    assert_close(actions, golden["actions"], TOLERANCE)


@pytest.mark.slow
def test_oft_with_its_real_towers(full_checkpoint, dataset, exported):
    policy = exported(full_checkpoint, center_crop=False)
    for golden in (np.load(GOLDEN / f"frame_{number}.npz") for number in range(3)):
        shard, record, step = golden["row"].tolist()
        episode = 3 * shard + record
        frames = (dataset.images(episode, [step], camera)[0] for camera in dataset.cameras)
        images, signals = dict(zip(policy.cameras, frames, strict=True)), dataset.signals(episode)
        actions = policy.act(images, signals.state[step], signals.task[step])
        assert_close(actions, golden["actions_unnormalised"], TOLERANCE)


@pytest.mark.slow
def test_the_trained_policy(trained_policy, exported):
    policy, golden = exported(trained_policy), load_file(POLICY / "goldens/tensors.safetensors")
    for row, case in enumerate(read(POLICY / "goldens/observations.json")):
        image = np.asarray(Image.open(POLICY / "goldens" / case["image"]))
        actions = policy.act(
            {"top": image}, golden["state"][row], case["task"], golden["noise"][row]
        )
        assert_close(actions, golden["actions"][row], TOLERANCE)
