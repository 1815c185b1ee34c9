"""`target=onnx`: the graphs give the compact policy's actions, wherever a checkpoint goes."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from calib.base.runtime import Runtime
from calib.cli.main import main
from calib.contracts.observation import Observation
from calib.evaluate.evaluated_policy import EvaluatedPolicy
from calib.files.compact import MANIFEST, read_manifest, write_manifest
from calib.nn.flow import FlowNetwork
from tests.serve.robots import image, request, robot_of
from tests.support import policies
from tests.support.observations import noise_for, observe
from tests.support.running import ROOT, run, succeed
from tests.support.targets import model_at, write
from tests.tracking.test_wandb import server

__all__ = ["server"]


@pytest.fixture(scope="module")
def made(libero, tmp_path_factory):
    """A SmolVLA at Q4_0, through the command."""
    root = tmp_path_factory.mktemp("onnx")
    return calib.quantize_policy(
        *(f"model.checkpoint={policies.smolvla(root / 'original')}", "dataset=libero_spatial"),
        *(f"dataset.path={libero}", "sampler.frames=4", "holdout_frames=4", "method=plain"),
        *("target=onnx", "type=Q4_0", f"output_dir={root / 'out'}"),
    )


def assert_same_actions(compact, exported, **options):
    ours, theirs = (calib.load_policy(path, **options) for path in (exported, compact))
    seen = [observe(ours, seed, "push the cup " * (1 + seed)) for seed in range(2)]
    small = {camera: image[..., :30, :20, :] for camera, image in seen[0].images.items()}
    seen += [seen[0], Observation(small, seen[0].state, "go")]
    noises = [noise_for(ours, seed) for seed in range(len(seen))]
    for found, expected in zip(ours.act_on(seen, noises), theirs.act_on(seen, noises), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def operators(folder):
    graphs = (onnx.load(path, load_external_data=False).graph for path in folder.glob("*.onnx"))
    return {(node.domain, node.op_type) for graph in graphs for node in graph.node}


@pytest.mark.parametrize(
    "options", [{}, {"num_steps": 1}, {"num_steps": 5}, {"absent_cameras": ["wrist_image"]}]
)
def test_one_export_serves_any_observation_steps_and_cameras(options, made):
    assert_same_actions(made.policy, made.files["onnx"], **options)


@pytest.mark.parametrize("filmed", ["camera1", "camera2"])
def test_a_policy_that_was_trained_on_one_of_its_slots_is_exported_for_all(filmed, tmp_path):
    original = policies.smolvla(tmp_path / "original", ("camera1", "camera2", "camera3"))
    statistics = {f"observation.images.{filmed}.mean": torch.zeros(3, 1, 1)}
    save_file(load_file(original / "pre.safetensors") | statistics, original / "pre.safetensors")
    folder = write("onnx", original, tmp_path).folder
    assert list(calib.load_policy(folder).cameras) == [f"observation.images.{filmed}"]
    assert_same_actions(tmp_path / "policy", folder)
    assert_same_actions(tmp_path / "policy", folder, absent_cameras=[])


def test_rounded_matrices_stay_packed_and_no_path_is_stored(made):
    folder = made.files["onnx"]
    assert ("com.microsoft", "MatMulNBits") in operators(folder)
    assert not any(b".py" in path.read_bytes() for path in folder.glob("*.onnx"))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("pi05", "F32"), ("groot", "F32"), ("eo1", "Q8_0"), ("openvla_autoregressive", "Q8_0")],
)
def test_each_kind_of_loop_and_tower(name, kind, tiny, tmp_path):
    written = write("onnx", tiny(name), tmp_path, kind, table=kind)
    assert_same_actions(tmp_path / "policy", written.folder)
    assert ({domain for domain, _ in operators(written.folder)} == {""}) == (kind == "F32")
    model = model_at(written.folder)  # It lacks the tensors that a torch network is built from.
    assert EvaluatedPolicy(model, model.deployed_processor(), Runtime()).identity["fingerprint"]


def test_a_diffusion_that_magnifies_rounding_errors_is_still_exported(tiny, tmp_path):
    written = write("onnx", tiny("openvla_oft_diffusion"), tmp_path)
    assert_same_actions(tmp_path / "policy", written.folder, num_steps=5)


def test_acting_imports_no_torch_and_sends_no_telemetry(made):
    script = f"""
import os, sys, numpy as np, calib
del os.environ["ORT_DISABLE_TELEMETRY"]
class Watch:
    def find_spec(self, name, *_):
        assert name != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.meta_path.insert(0, Watch())
policy = calib.load_policy({str(made.files["onnx"])!r}, threads=1)
images = dict.fromkeys(policy.cameras, np.ones((40, 48, 3), np.uint8))
assert policy.act(images, np.zeros(8), "go").shape == (4, 7)
assert "onnxruntime" in sys.modules and not {{"torch", "transformers"}} & set(sys.modules)
"""
    succeed("-c", script, fresh=True)


@pytest.mark.parametrize(("usual", "given", "used"), [("3", None, 3), ("3", 2, 2), ("", None, 0)])
def test_it_takes_as_many_threads_as_torch_would(usual, given, used, made, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", usual)
    sessions = calib.load_policy(made.files["onnx"], threads=given).engine._sessions.values()
    assert {one.get_session_options().intra_op_num_threads for one in sessions} == {used}


def test_the_commands_take_the_folder(made, libero, capsys):
    folder = str(made.files["onnx"])
    main(["verify", folder])
    main(["inspect", folder])
    shown = capsys.readouterr().out
    assert "OK" in shown and "ONNX" in shown and "Q4_0" in shown
    keys = ["dataset=libero_spatial", f"dataset.path={libero}", "sampler.frames=4", "dtype=float32"]
    evaluation = calib.evaluate_policy(
        f"model.checkpoint={folder}", f"baseline={made.policy}", *keys
    )
    expected = evaluation.baseline.score.action_error
    assert evaluation.policy.score.action_error == pytest.approx(expected, abs=1e-4)
    page = evaluation.files["report"].read_text()
    assert "ONNX Runtime on cpu" in page and "float32 on cpu" in page


def test_lerobot_finds_its_plugin_and_the_report_gives_the_commands(made):
    folder = made.files["onnx"]
    assert json.loads((folder / "config.json").read_text())["type"] == "calib"
    notes = "\n".join(made.quality["deployment"])
    assert f"lerobot-rollout --policy.path={folder} " in notes
    assert f"pip install ./packages/robot\ncalib serve model.checkpoint={folder}" in notes


def test_it_is_served_as_the_compact_policy_is(made):
    asked, found = request("openpi", state=[0.1] * 8) | {"observation/wrist_image": image(100)}, []
    for folder in (made.files["onnx"], made.policy):
        with robot_of(folder, seed=3) as robot:
            found.append(robot.infer(asked))
    np.testing.assert_allclose(*found, rtol=0, atol=1e-4)


def test_it_goes_to_wandb_and_comes_back_whole(made, server):
    address = run("push", made.files["onnx"], env=server.env).stdout.split()[-1]
    run("pull", address, "pulled", env=server.env)
    assert Path("pulled/step.onnx").is_file()
    assert_same_actions(made.policy, "pulled")


@pytest.mark.parametrize("name", ["step.onnx", "weights.onnx_data"])
def test_a_damaged_file_is_refused(name, made, tmp_path):
    folder = shutil.copytree(made.files["onnx"], tmp_path / "copy")
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(calib.CalibError, match=f"{name} does not match its checksum"):
        calib.load_policy(folder)


@pytest.mark.parametrize("name", ["embed.onnx", "weights.onnx_data"])
def test_a_file_of_another_export_or_a_missing_one_is_refused(name, made, tmp_path):
    folder = shutil.copytree(made.files["onnx"], tmp_path / "copy")
    shutil.copyfile(ROOT / "tests/released/1.2.0/onnx" / name, folder / name)
    for _ in range(2):
        with pytest.raises(calib.CalibError, match=name):
            calib.load_policy(folder)
        (folder / name).unlink(missing_ok=True)


def test_a_later_version_is_refused(made, tmp_path):
    path = shutil.copytree(made.files["onnx"], tmp_path / "copy") / MANIFEST
    write_manifest(path, read_manifest(path).model_copy(update={"version": 2}))
    with pytest.raises(calib.CalibError, match="version 2"):
        calib.load_policy(path.parent)


def test_what_needs_torch_is_refused(made, libero):
    folder = made.files["onnx"]
    for options, message in [
        ({"device": "cuda"}, "only on the CPU"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"threads": -1}, "threads=-1 is not valid"),
    ]:
        with pytest.raises(calib.CalibError, match=message):
            calib.load_policy(folder, **options)
    with pytest.raises(calib.CalibError, match="no torch network"):
        _ = calib.load_policy(folder).network
    with pytest.raises(calib.CalibError, match="Use its original"):
        calib.collect(
            f"model.checkpoint={folder}", "dataset=libero_spatial", f"dataset.path={libero}"
        )


def test_graphs_that_differ_from_the_network_are_refused(tiny, tmp_path, monkeypatch):
    step = FlowNetwork.step

    def otherwise_when_traced(network, context):
        velocity = step(network, context)["velocity"]
        return {"velocity": velocity * (1.1 if torch.compiler.is_exporting() else 1)}

    monkeypatch.setattr(FlowNetwork, "step", otherwise_when_traced)
    with pytest.raises(calib.CalibError, match="from the network's"):
        write("onnx", tiny("pi0"), tmp_path)
