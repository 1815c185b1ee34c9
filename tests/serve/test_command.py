"""Real policies behind the server, and the command from its start to its end."""

import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import calib
from calib import CalibError
from calib.cli.main import main
from calib.serve.server import prepared
from calib.serve.settings import ServeSettings
from tests.policy.conftest import BUILDERS
from tests.serve.robots import RefusedError, image, listening_for_robots
from tests.support.running import python

KEY = "s3cr,et=${x}'"
SESSION = Path(__file__).with_name("session.py")


@contextmanager
def robot_of(checkpoint, **keys):
    model = {"plugin": "auto", "checkpoint": str(checkpoint)}
    settings = ServeSettings.parse({"model": model, "port": 0, "dtype": "float32", **keys})
    with prepared(settings) as service, listening_for_robots(service) as connect:
        yield connect()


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
    with robot_of(tiny(family), seed=3, record="seen") as robot:
        assert np.array_equal(robot.infer(asked, answer), expected)
    assert calib.open_dataset("seen").cameras == list(images)


def test_openvlas_gripper_statistics_and_recording(tiny):
    checkpoint = tiny("openvla_autoregressive")
    with robot_of(checkpoint) as robot:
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


def test_a_recording_survives_a_kill_and_a_policy_is_quantized_from_it(tiny):
    checkpoint = f"model.checkpoint={tiny('smolvla')}"
    ended = python(SESSION, int(signal.SIGKILL), KEY, checkpoint, env={"CALIB_API_KEY": KEY})
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert "observation/wrist_image" in ended.stdout and "with a key" in ended.stdout
    listed = [(episode.task, episode.length) for episode in calib.open_dataset("seen").episodes]
    assert listed == [("task 0", 4), ("task 1", 4)]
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
