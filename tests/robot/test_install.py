"""packages/robot: the same source, which acts, serves and records with its own few libraries."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import calib
from tests.robot.installing import SOURCES, copy_of_the_source, environment_with
from tests.serve.robots import Robot, image, request
from tests.support import policies
from tests.support.running import environment


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    root = copy_of_the_source(tmp_path_factory.mktemp("clone"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", root]
    subprocess.run([*build, root / "packages/robot"], check=True, capture_output=True)
    return next(root.glob("vla_calib_robot-*.whl"))


def required_by(package, found):
    for needed in map(Requirement, package.requires or ()):
        applies = not needed.marker or needed.marker.evaluate({"extra": ""})
        if applies and (one := distribution(needed.name)).name not in found:
            found[one.name] = one
            required_by(one, found)
    return found


def libraries_of(wheel):
    (about,) = (path for path in zipfile.Path(wheel).iterdir() if path.suffix == ".dist-info")
    return required_by(PathDistribution(about), {})


@pytest.fixture(scope="module")
def robots_python(wheel, tmp_path_factory):
    """`make test-robot` names a real install. Otherwise this one's libraries are linked, and of
    them only those that the wheel asks for."""
    if "ROBOT_PYTHON" in os.environ:
        return os.environ["ROBOT_PYTHON"]
    python, site = environment_with(libraries_of(wheel).values(), tmp_path_factory.mktemp("robot"))
    zipfile.ZipFile(wheel).extractall(site)
    return python


@pytest.fixture
def on_robot(robots_python):
    def start(*arguments):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        env = environment({"PYTHONPATH": None, "WANDB_MODE": None})
        return subprocess.Popen([robots_python, *map(str, arguments)], env=env, **output)

    return start


def output_of(process, status=0):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == status and "Warning" not in output, output
    return output


@pytest.fixture(scope="module")
def made(libero, tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    return calib.quantize_policy(
        *(f"model.checkpoint={policies.smolvla(root / 'original')}", "dataset=libero_spatial"),
        *(f"dataset.path={libero}", "sampler.frames=4", "holdout_frames=0", "method=plain"),
        *("target=onnx", f"output_dir={root / 'out'}"),
    )


def test_the_wheel_holds_the_whole_source_and_names_nothing_heavy(wheel):
    clone, archive = wheel.parent, zipfile.ZipFile(wheel)
    files = (path for top in SOURCES for path in (clone / top).rglob("*") if path.is_file())
    expected = {
        f"calib/{path.relative_to(clone)}".replace("calib/calib", "calib") for path in files
    }
    assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    needed = {name.lower() for name in libraries_of(wheel)}
    assert "onnxruntime" in needed and not needed & {"torch", "transformers", "wandb", "pyarrow"}


def test_it_acts_as_the_full_install_does(made, on_robot):
    script = f"""
import calib, numpy as np
policy = calib.load_policy({str(made.files["onnx"])!r}, threads=1)
images = dict.fromkeys(policy.cameras, np.ones((40, 48, 3), np.uint8))
actions = policy.act(images, np.zeros(8), "go", overlap=calib.Overlap(np.ones((2, 7)), 1))
"""
    output_of(on_robot("-c", f"{script}np.save('actions', actions)"))
    exec(script, here := {})
    np.testing.assert_allclose(np.load("actions.npy"), here["actions"], atol=1e-5)


def test_it_has_the_libraries_of_every_family_that_acts(on_robot):
    script = """
from calib.base import registry
for family in ("bc_lang", "eo1", "groot", "openvla", "pi0", "pi05", "smolvla"):
    registry.find("model", family)
"""
    output_of(on_robot("-c", script))


def test_it_inspects_and_verifies(made, on_robot):
    assert "intact" in output_of(on_robot("-m", "calib", "verify", made.files["onnx"]))
    assert "ONNX" in output_of(on_robot("-m", "calib", "inspect", made.files["onnx"]))


def test_it_serves_and_records_what_the_full_install_reads(made, on_robot):
    keys = [f"model.checkpoint={made.files['onnx']}", "port=0", "threads=1", "record=seen"]
    with on_robot("-m", "calib", "serve", *keys) as server:
        try:
            lines = []
            while not (found := re.search(r"ws://127.0.0.1:(\d+)", "".join(lines))):
                lines.append(server.stdout.readline())
                assert lines[-1] and "Warning" not in lines[-1], "".join(lines)
            asked = request("openpi", state=[0.1] * 8) | {"observation/wrist_image": image(100)}
            chunk = (robot := Robot("openpi", int(found[1]))).infer(asked)
            robot.close()
        finally:
            server.send_signal(signal.SIGTERM)
        assert "W&B: disabled" in output_of(server)
    assert [path.suffix for path in Path("seen").iterdir()] == [".parquet"]
    np.testing.assert_array_equal(calib.open_dataset("seen").signals(0).action, chunk[:1])


@pytest.mark.parametrize(
    "command",
    [
        "quantize",
        "model=openvla",
        "inspect {dataset}",
        "serve model.checkpoint={compact} port=0",
        "serve model.checkpoint={onnx} port=0 wandb.mode=offline",
    ],
)
def test_anything_else_names_the_full_install(command, made, libero, on_robot):
    words = command.format(dataset=libero, compact=made.policy, onnx=made.files["onnx"]).split()
    output = output_of(on_robot("-m", "calib", *words), status=1)
    assert "needs calib's full install" in output and "Traceback" not in output


def test_so_does_python(on_robot):
    output = output_of(on_robot("-c", "import calib; calib.quantize_policy()"), status=1)
    assert re.search("CalibError: .* needs calib's full install", output)
