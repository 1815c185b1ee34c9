"""`calib.load_policy` and `calib inspect CHECKPOINT`, as a user meets them."""

import json

import numpy as np
import pytest
from PIL import Image

import calib
from calib import CalibError
from calib.cli.main import main
from calib.contracts.conventions import CONVENTIONS
from calib.plugins.models.openvla.actions import CONVERSIONS
from tests.support import policies
from tests.support.observations import noise_for, observe
from tests.support.running import ROOT, edit_json, succeed

A, B = np.random.default_rng(0).integers(0, 256, (2, 40, 48, 3), np.uint8)
STATE = np.linspace(-1, 1, 8)
NOISE = np.random.default_rng(0).standard_normal((4, 32))
LEROBOT = ["smolvla", "pi05", "eo1_for_lerobot"]


def act(policy, **images):
    return policy.act(images, STATE, "open the drawer", NOISE)


def inspect(path, capsys):
    main(["inspect", str(path), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def eo1(tiny):
    return calib.load_policy(tiny("eo1"))


def test_every_family_is_told_from_its_files(family, tiny, capsys, caplog):
    about, policy = inspect(tiny(family), capsys), calib.load_policy(tiny(family))
    assert (about["family"], about["cameras"], about["problems"]) == (family, policy.cameras, [])
    assert min(about["bytes_by_part"][part] for part in ("vision", "connector", "language")) > 0
    seen = observe(policy)
    answer = policy.act(seen.images, seen.state, seen.task)
    chunk = {"openvla_oft": 8, "openvla_autoregressive": 1}.get(family, 4)
    shape = {"rynnvalue": (2, 1), "smolvlm": (1, 416)}.get(family, (chunk, 7))
    assert (answer.shape, answer.dtype) == (shape, np.float32)
    assert about["answer"] != "actions" or (about["chunk"], about["action_width"]) == shape
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_images_are_taken_however_they_lie_in_memory(family, tiny):
    policy = calib.load_policy(tiny(family))
    seen, noise = observe(policy), noise_for(policy)
    flipped = {name: image[..., ::-1].copy()[..., ::-1] for name, image in seen.images.items()}
    for image in flipped.values():
        image.flags.writeable = False
    answers = (policy.act(i, seen.state, seen.task, noise) for i in (seen.images, flipped))
    assert np.array_equal(*answers)


@pytest.mark.parametrize("run", ["", "checkpoints/last"])
def test_a_training_folder_stands_for_its_model(run, copy, tmp_path):
    copy("pi05", f"run/{run}/pretrained_model")
    assert calib.load_policy(tmp_path / "run").processor.chunk == 4


def test_what_is_no_policy_is_named(tiny, copy, tmp_path):
    edit_json(copy("pi05") / "config.json", type="diffusion")
    (tmp_path / "empty").mkdir()
    for path, options, message in [
        (tmp_path / "copy", {}, "'diffusion' checkpoint, which no model reads"),
        (tmp_path / "empty", {}, "has no config.json"),
        (tiny("pi05"), {"model": "smolvla"}, "is a 'pi05' checkpoint"),
        (tiny("pi05"), {"chunks": 3}, "Unknown key 'model.chunks'"),
        (tiny("pi05"), {"dtype": "int8"}, "Use float32"),
        (tiny("pi05"), {"statistics": "dataset"}, "needs a dataset"),
    ]:
        with pytest.raises(CalibError, match=message):
            calib.load_policy(path, **options)


def test_cameras_go_by_name_in_either_spelling(eo1):
    full = {"observation.images.wrist_image": B, "observation.images.image": A}
    expected = act(eo1, image=A, wrist_image=B)
    assert np.array_equal(act(eo1, **full), expected)
    assert np.array_equal(act(eo1, wrist_image=Image.fromarray(B), image=A[None]), expected)
    assert not np.allclose(act(eo1, image=B, wrist_image=A), expected, atol=1e-3)


@pytest.mark.parametrize("name", LEROBOT)
@pytest.mark.parametrize("names", [("top", "side"), ("wrist_image", "image")])
def test_a_checkpoints_renaming_comes_first(name, names, tiny, copy):
    checkpoint = copy(name)
    policies.rename_cameras(checkpoint, **dict(zip(names, policies.CAMERAS, strict=True)))
    policy, (first, second) = calib.load_policy(checkpoint), names
    assert policy.cameras == [f"observation.images.{name}" for name in names]
    expected = act(calib.load_policy(tiny(name)), image=A, wrist_image=B)
    assert np.array_equal(act(policy, **{second: B, first: A}), expected)
    with pytest.raises(CalibError, match=f"no image for the camera observation.images.{first}"):
        act(policy, **{second: B})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": {"image": A}}, "no image for the camera observation.images.wrist_image"),
        ({"images": {"image": A, "wrist": B}}, "has no camera 'wrist'"),
        ({"images": {"image": A, "observation.images.image": B}}, "Two of the images"),
        ({"images": [A, B]}, "by name"),
        ({"images": {"image": A / 255}}, "float64, so its range is unknown"),
        ({"images": {"image": A.transpose(2, 0, 1)}}, r"shape \[3, 40, 48\]"),
        ({"images": {"image": A[:0]}}, r"shape \[0, 48, 3\]"),
        ({"images": {"image": np.stack([A, B])}}, "sees one frame"),
        ({"state": None}, r"reads a state of shape \[8\]"),
        ({"state": STATE[:6]}, r"shape \[6\], and this policy takes \[8\]"),
        ({"state": [0, 0, np.nan, *STATE[3:]]}, r"NaN or infinite at \[2\]"),
        ({"state": ["0"] * 8}, "Give numbers"),
        ({"noise": NOISE[None]}, "no batch axis"),
        ({"noise": NOISE * np.inf}, "noise is NaN or infinite"),
        ({"task": ""}, "Give the instruction"),
        ({"task": "go " * 6000}, "the limit is 16,384"),
    ],
)
def test_a_bad_observation_is_refused(changes, message, eo1):
    sound = {"images": {"image": A, "wrist_image": B}, "state": STATE, "task": "open the drawer"}
    with pytest.raises(CalibError, match=message):
        eo1.act(**sound | changes)


def test_noise_is_drawn_when_needed_and_refused_when_not(eo1, tiny):
    images = {"image": A, "wrist_image": B}
    assert not np.array_equal(*(eo1.act(images, STATE, "go") for _ in range(2)))
    with pytest.raises(CalibError, match="takes no noise"):
        act(calib.load_policy(tiny("openvla_oft")), **images)


def test_a_history_counts_oldest_first(tiny):
    policy = calib.load_policy(tiny("rynnvalue"))
    both, first = (policy.act({"image": frames}, task="go") for frames in (np.stack([A, B]), A))
    assert both[0] == pytest.approx(first[0], rel=1e-4) != both[1]


@pytest.mark.parametrize("name", LEROBOT)
def test_no_policy_runs_without_statistics(name, copy, capsys):
    checkpoint = copy(name)
    for signal, state, action in (("state", {}, 7), ("action", policies.statistics(8), 0)):
        policies.write_statistics(checkpoint, state, policies.statistics(action) if action else {})
        with pytest.raises(CalibError, match=f"statistics for the {signal}, so"):
            calib.load_policy(checkpoint)
        assert f"statistics for the {signal}" in inspect(checkpoint, capsys)["problems"][0]


@pytest.mark.parametrize("name", LEROBOT)
def test_answers_are_scaled_by_the_postprocessor(name, tiny, copy, caplog):
    checkpoint, state = copy(name), policies.statistics(8)
    policies.write_statistics(checkpoint, state, policies.statistics(7, reach=6), ["post"])
    usual, wide = (
        act(calib.load_policy(path), image=A, wrist_image=B) for path in (tiny(name), checkpoint)
    )
    np.testing.assert_allclose(wide, 3 * usual, atol=1e-5)
    assert "differ between its preprocessor and its postprocessor" in caplog.text
    policies.write_statistics(checkpoint, state, policies.statistics(6), ["post"])
    with pytest.raises(CalibError, match="7 action values in its preprocessor, and for 6"):
        calib.load_policy(checkpoint)
    policies.write_statistics(checkpoint, policies.statistics(33), policies.statistics(7))
    with pytest.raises(CalibError, match="has 33 values, and its network has room for 32"):
        calib.load_policy(checkpoint)


def test_openvla_takes_its_own_statistics_and_asks_among_several(copy):
    checkpoint = copy("openvla_autoregressive")
    file = checkpoint / "dataset_statistics.json"
    (own,) = json.loads(file.read_text()).values()
    doubled = {"action": {name: [2 * v for v in values] for name, values in own["action"].items()}}
    doubled["action"]["mask"] = own["action"]["mask"]
    edit_json(checkpoint / "config.json", norm_stats={"bridge_orig": doubled, "taco_play": own})
    expected = calib.load_policy(checkpoint, center_crop=False).act({"image": A}, task="go")
    file.unlink()
    with pytest.raises(CalibError, match=r"bridge_orig, taco_play.*model\.unnorm_key=bridge_orig"):
        calib.load_policy(checkpoint)
    chosen = calib.load_policy(checkpoint, unnorm_key="bridge_orig").act({"image": A}, task="go")
    np.testing.assert_allclose(chosen, expected * ([2] * 6 + [1]), atol=1e-6)
    edit_json(checkpoint / "config.json", norm_stats=None)
    with pytest.raises(CalibError, match="has no statistics"):
        calib.load_policy(checkpoint)


def test_eo1_asks_among_several_robots(tmp_path, capsys):
    checkpoint = policies.eo1(tmp_path / "eo1", robots=("lab.arm", "lab.other"))
    with pytest.raises(CalibError, match=r"model\.robot: lab\.arm, lab\.other"):
        calib.load_policy(checkpoint)
    assert inspect(checkpoint, capsys)["robots"] == ["lab.arm", "lab.other"]
    assert act(calib.load_policy(checkpoint, robot="lab/other"), image=A, wrist_image=B).any()


def test_openvlas_gripper_goes_back_to_the_robots_own_values(tiny, eo1):
    processor = calib.load_policy(tiny("openvla_autoregressive")).processor
    signed, unit = [-1, -1, 1, 1, -1], [0, 0, 1, 1, 0]
    grippers = dict.fromkeys(["libero", "libero_raw", "robomimic", "fractal"], signed)
    grippers |= dict.fromkeys(["bridge", "irasim", "openx"], unit) | {"droid": [0, 0.25, 1, 1, 0]}
    for name, gripper in grippers.items():
        recorded = np.column_stack([np.full((5, 6), 0.5), gripper]).astype(np.float32)
        learnt = CONVERSIONS[name].convert(recorded, np.zeros((5, 7), np.float32))
        commands = processor.commands(learnt, CONVENTIONS[name])
        assert commands.tolist() == np.column_stack([learnt[:, :6], gripper]).tolist(), name
    unsure = np.array([[0.0] * 6 + [openness] for openness in (0.4, 0.6)])
    assert processor.commands(unsure, CONVENTIONS["libero"])[:, 6].tolist() == [1, -1]
    assert np.array_equal(eo1.processor.commands(unsure, CONVENTIONS["libero"]), unsure)


def test_a_state_in_other_units_is_announced_once(tiny, caplog):
    policy = calib.load_policy(tiny("smolvla"))
    for _ in range(2):
        policy.act({"image": A, "wrist_image": B}, np.degrees(STATE), "go")
    assert caplog.text.count("The state lies far outside") == 1


def test_a_policy_needs_no_library_but_numpy_and_nothing_of_datasets():
    script = """
import sys
before = set(sys.modules)
import calib.policy.policy
libraries = {name.partition(".")[0] for name in sys.modules.keys() - before}
assert {name for name in libraries - sys.stdlib_module_names if name[0] != "_"} <= {
    "calib", "lazy_loader", "numpy"
}, libraries
assert "calib.contracts.dataset" not in sys.modules
"""
    succeed("-c", script, cwd=ROOT, fresh=True)
