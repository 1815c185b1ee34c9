"""Mix-ups that would otherwise give a set that looks right, or would cost finished work."""

import json
import shutil

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.job.producer import Producer
from calib.sets.compare import differences
from tests.support import datasets
from tests.support.running import edit_json


def test_a_presets_alias_does_not_stand_for_another_name(collect):
    with pytest.raises(CalibError, match="no dataset libero_90_no_noops"):
        collect("dataset.name=libero_90_no_noops")


def test_a_path_without_a_dataset_does_not_inherit_the_demos_convention(libero, tiny_openvla):
    job = ["model=openvla", f"model.checkpoint={tiny_openvla}", f"dataset.path={libero}"]
    with pytest.raises(CalibError, match="add dataset=auto"):
        calib.collect(*job, "dataset=demo")
    with pytest.raises(CalibError, match=r"Set dataset\.convention"):
        calib.collect(*job)


def test_sets_that_map_one_datasets_cameras_differently_do_not_go_together(collect):
    orders = ("[image,wrist_image]", "[wrist_image,image]")
    sets = [collect("targets_only=true", f"dataset.cameras={order}") for order in orders]
    assert differences(*sets)[0].startswith("cameras of libero_spatial_no_noops")


def test_a_recorded_attention_pattern_cannot_be_contradicted(collect):
    path = collect("sampler.episodes=1").path
    assert len(calib.load(path, attention="bidirectional")) == 5
    with pytest.raises(CalibError, match="records another pattern"):
        calib.load(path, attention="causal")


def test_a_gripper_that_does_not_fit_the_convention_is_doubted(collect):
    warnings = collect("dataset.convention=openx", "targets_only=true").provenance["warnings"]
    assert any("gripper values from -1" in warning for warning in warnings)


def test_raw_libero_is_turned_upright_under_any_convention(tmp_path):
    root = datasets.raw_libero(tmp_path / "raw", datasets.episodes(1))
    assert calib.open_dataset(root, convention="libero").orientation == "rotate_180"
    assert calib.open_dataset(root, orientation="stored").orientation == "stored"


def test_crossed_cameras_are_obeyed_and_warned_of(collect):
    made = collect("dataset.cameras=[wrist_image,image]", "targets_only=true").provenance
    assert made["datasets"][0]["cameras"]["image"] == "observation/wrist_image"
    assert any("model's order" in warning for warning in made["warnings"])


def test_irasim_gives_openvla_motion_in_the_robots_frame(collect, tmp_path):
    data = datasets.episodes(1)
    job = ["dataset=irasim", f"dataset.path={datasets.irasim(tmp_path / 'bridge', data)}"]
    sample = collect(*job, "model=openvla_autoregressive", "targets_only=true")[3]
    scale, offset = sample["action_units"]
    moved = np.diff(data[0]["observation/state"], axis=0)[3, :6]
    np.testing.assert_allclose((sample["actions"][0] * scale + offset)[:6], moved, atol=5e-3)


def test_a_video_of_another_length_is_damage(tmp_path):
    root = datasets.irasim(tmp_path / "bridge", datasets.episodes(1))
    datasets.video(root / "videos/train/0/rgb.mp4", datasets.episode(0, 36)["observation/image"])
    with pytest.raises(CalibError, match="36 frames for 12 steps"):
        calib.open_dataset(root).images(0, [0], "0")


def test_a_state_of_the_wrong_width_for_the_projector(collect):
    with pytest.raises(CalibError, match=r"state has 7 values.*takes 8.*dataset\.state"):
        collect("dataset.state=action", "model.statistics=dataset")


def test_a_missing_key_in_a_checkpoint_is_named(collect, tiny_openvla, tmp_path):
    folder = shutil.copytree(tiny_openvla, tmp_path / "model")
    (folder / "preprocessor_config.json").write_text("{}")
    with pytest.raises(CalibError, match="lacks 'tvf_normalize_params'"):
        collect("model.checkpoint=model")
    edit_json(folder / "config.json", image_sizes=[384, 384])
    with pytest.raises(CalibError, match="image_sizes"):
        collect("model.checkpoint=model")


def test_replacing_an_actquant_folder_removes_the_whole_earlier_set(collect, tmp_path):
    job = ["format=actquant", "output_dir=out", "sampler.episodes=1"]
    collect(*job, "name=a")
    collect(*job, "name=b", "model.proprio=false", "overwrite=true")
    assert calib.load("out").name == "b" and not list(tmp_path.glob("out/a[._]*"))
    assert json.loads((tmp_path / "out/metadata.json").read_text())["has_proprio"] is False


def test_another_command_does_not_cost_an_interrupted_run_its_work(collect, monkeypatch, capsys):
    embed = Producer.embed

    def interrupted(self, piece, *rest):
        if len(piece.inputs) < 16:
            raise KeyboardInterrupt
        return embed(self, piece, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Producer, "embed", interrupted)
        for seed in (42, 43):
            with pytest.raises(KeyboardInterrupt):
                collect("output_dir=out", f"seed={seed}")
    samples = collect("output_dir=out")
    assert "Resuming after 16" in capsys.readouterr().err and not list(samples.path.glob(".*"))
