"""Real policies behind the server, and the command from its start to its end."""

import json
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import calib
from calib import CalibError
from calib.cli.main import main
from tests.policy.conftest import BUILDERS
from tests.serve.robots import RefusedError, get, image, robot_of
from tests.support import groot, policies
from tests.support.running import python

KEY = "s3cr,et=${x}'"
SESSION = Path(__file__).with_name("session.py")


def libero_request(level=1):
    images = {"observation/image": image(level, 32), "observation/wrist_image": image(200, 32)}
    return images | {"observation/state": np.full(8, 0.1), "prompt": "open the drawer"}


@pytest.mark.parametrize("family", BUILDERS)
def test_every_family_answers_as_it_does_in_python(family, tiny):
    policy, asked = calib.load_policy(tiny(family)), libero_request()
    shape, answer = policy.processor.noise_shape, policy.processor.answer
    noise = np.random.default_rng(3).standard_normal(shape, np.float32) if shape else None
    if answer == "values":
        asked["observation/image"] = np.stack([image(1, 32), image(2, 32)])
    if width := policy.processor.state_width:
        asked["observation/state"] = np.full(width, 0.1)
    images = dict(zip(policy.cameras, list(asked.values())[:2], strict=False))
    expected = policy.act(images, asked["observation/state"], asked["prompt"], noise)
    as_trained = {"convention": "as_trained"} if family.startswith("openvla") else {}
    with robot_of(tiny(family), seed=3, record="seen", **as_trained) as robot:
        assert np.array_equal(robot.infer(asked, answer), expected)
    assert calib.open_dataset("seen").cameras == list(images)


def test_openvlas_gripper_statistics_and_recording(tiny):
    checkpoint = tiny("openvla_autoregressive")
    with robot_of(checkpoint, convention="as_trained") as robot:
        plain = robot.infer(libero_request())
        with pytest.raises(RefusedError, match="unnorm_key=other, and this server uses"):
            robot.infer(libero_request() | {"unnorm_key": "other"})
    with robot_of(checkpoint, convention="libero", record="seen") as robot:
        converted = robot.infer(libero_request())
    assert np.array_equal(converted, np.c_[plain[:, :6], -np.sign(2 * plain[:, 6] - 1)])
    calib.quantize_policy(
        *(f"model.checkpoint={checkpoint}", "dataset.path=seen", "method=plain"),
        *("holdout_frames=0", "output_dir=small"),
    )
    assert np.array_equal(calib.open_dataset("seen").signals(0).action, plain)
    assert calib.load_policy("small/policy").cameras == ["image"]


def with_gripper(least, most, width=7):
    statistics = policies.statistics(width)
    for name, value in {"min": least, "q01": least, "q99": most, "max": most}.items():
        statistics[name][-1] = value
    return statistics


def assert_starts(checkpoint, refusal, **keys):
    expectation = pytest.raises(CalibError, match=refusal) if refusal else nullcontext()
    with expectation, robot_of(checkpoint, **keys) as robot:
        assert get(robot.port, "/healthz")[0] == 200


@pytest.mark.parametrize("family", ["openvla_oft", "openvla_autoregressive"])
def test_openvla_needs_a_convention_only_for_openpis_clients(family, tiny):
    assert_starts(tiny(family), "convention=libero.*convention=as_trained")
    assert_starts(tiny(family), None, protocol="openvla")


@pytest.mark.parametrize(
    ("state", "gripper", "keys", "refusal"),
    [
        (8, (-1, 1), {}, None),
        (8, (-1, 1), {"convention": "libero"}, None),
        (8, (-1, 1), {"convention": "openx"}, "from -1, and those of openx start at 0"),
        (8, (0, 1), {}, "runs from 0 to 1.*to close. If the robot"),
        (8, (0, 1), {"convention": "libero"}, "from 0, and those of libero start at -1"),
        (8, (0, 1), {"convention": "as_trained"}, None),
        (8, (0, 100), {}, None),
        (7, (0, 1), {}, None),
    ],
)
def test_a_gripper_is_judged_by_its_statistics(state, gripper, keys, refusal, tiny, tmp_path):
    checkpoint = shutil.copytree(tiny("smolvla"), tmp_path / "copy")
    policies.write_statistics(checkpoint, policies.statistics(state), with_gripper(*gripper))
    assert_starts(checkpoint, refusal, **keys)


def test_groots_gripper_is_in_doubt_unless_it_converts_it_itself(tiny, tmp_path):
    native = shutil.copytree(tiny("groot"), tmp_path / "native")
    modalities, statistics = groot.robot()
    statistics["action"]["gripper"] = {k: v.tolist() for k, v in with_gripper(0, 1, 1).items()}
    groot.describe(native, {"libero_sim": (modalities, statistics)})
    assert_starts(native, "convention=libero")
    with robot_of(native, convention="libero") as robot:
        assert set(robot.infer(libero_request())[:, 6]) <= {-1, 1}
    signing = groot.for_lerobot(tmp_path / "lerobot")
    policies.write_statistics(signing, policies.statistics(8), with_gripper(0, 1))
    steps = json.loads((signing / "policy_postprocessor.json").read_text())["steps"]
    steps[0]["config"]["libero_gripper_action"] = True
    policies.write(signing, {"policy_postprocessor.json": {"steps": steps}})
    assert_starts(signing, None)


def test_a_missing_camera_is_refused_in_every_request_unless_it_is_absent(tiny):
    sound, key = libero_request(), "observation/wrist_image"
    lone = {name: value for name, value in sound.items() if name != key}
    with robot_of(tiny("smolvla"), record="seen") as robot:
        for wrist in ({"observation/wrist_img": sound[key]}, {key: None}, {key: np.empty(0)}):
            robot.infer(sound)
            with pytest.raises(RefusedError, match=r"no image for .*absent_cameras=\[wrist_image"):
                robot.infer(lone | wrist)
    assert [episode.length for episode in calib.open_dataset("seen").episodes] == [3]
    policy = calib.load_policy(tiny("smolvla"), absent_cameras=["wrist_image"])
    expected = policy.act({"image": image(1, 32)}, np.full(8, 0.1), sound["prompt"])
    with robot_of(tiny("smolvla"), {"absent_cameras": ["wrist_image"]}) as robot:
        assert robot.metadata["cameras"] == policy.cameras
        assert np.array_equal(robot.infer(sound), expected)


def test_a_recording_survives_a_kill_and_a_policy_is_quantized_from_it(tiny):
    checkpoint = f"model.checkpoint={tiny('smolvla')}"
    ended = python(SESSION, int(signal.SIGKILL), KEY, checkpoint, env={"CALIB_API_KEY": KEY})
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert "observation/wrist_image" in ended.stdout and "with a key" in ended.stdout
    listed = [(episode.task, episode.length) for episode in calib.open_dataset("seen").episodes]
    assert listed == [("task 0", 4), ("task 1", 4), ("task 2", 3)]
    calib.quantize_policy(
        checkpoint,
        "dataset.path=seen",
        "sampler.frames=2",
        "holdout_frames=2",
        "method=imatrix",
        "output_dir=small",
    )
    with robot_of("small/policy") as robot:
        assert robot.infer(libero_request()).shape == (4, 7)


@pytest.mark.parametrize(("number", "sweep"), [(signal.SIGINT, []), (signal.SIGTERM, ["-m"])])
def test_a_signal_lets_the_request_finish_and_the_key_is_written_nowhere(number, sweep, tiny):
    arguments = [f"model.checkpoint={tiny('smolvla')}", f"api_key={KEY}", "prompt=a b", *sweep]
    env = {"WANDB_MODE": "offline" if sweep else "disabled", "WANDB_X_DISABLE_META": None}
    ended = python(SESSION, int(number), KEY, *arguments, env=env)
    assert ended.returncode == 0 and "The last answer: (4, 7)" in ended.stdout, ended.stderr
    assert "Traceback" not in ended.stderr and "s3cr" not in ended.stdout + ended.stderr
    assert [episode.length for episode in calib.open_dataset("seen").episodes] == [4, 4, 4]
    files = {path.suffix: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert not sweep or all(b"a b" in files[suffix] for suffix in (".wandb", ".yaml"))
    assert not [p for p in Path().rglob("*") if p.is_file() and b"s3cr" in p.read_bytes()]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("api_key=", "is empty"),
        ("--api-key=pässword", "cannot carry"),
        ("port=70000", "port=70000 is not valid"),
        ("convention=libro", "Did you mean 'libero'"),
        ("cameras={top:a}", "has no such camera"),
        ("actions_per_chunk=5", "predicts only 4"),
    ],
)
def test_mistakes_at_the_start(override, message, tiny, monkeypatch):
    monkeypatch.setenv("CALIB_API_KEY", "restored afterwards")
    with pytest.raises(SystemExit, match=message) as caught:
        main(["serve", f"model.checkpoint={tiny('smolvla')}", "port=0", override])
    assert "pässword" not in str(caught.value)


def test_a_sweep_does_not_save_a_key_from_a_file(tmp_path):
    (tmp_path / "conf/site").mkdir(parents=True)
    (tmp_path / "conf/site/lab.yaml").write_text("# @package _global_\napi_key: s3cret")
    with pytest.raises(SystemExit, match="Take the key out"):
        main(["serve", "-m", "--config-dir=conf", "+site=lab"])
    assert not (tmp_path / "outputs").exists()


def test_a_server_without_statistics_does_not_start(tiny, tmp_path):
    checkpoint = shutil.copytree(tiny("smolvla"), tmp_path / "bare")
    for name in ("pre", "post"):
        save_file({}, checkpoint / f"{name}.safetensors")
    with pytest.raises(CalibError, match=r"has no .* statistics"), robot_of(checkpoint):
        pass
