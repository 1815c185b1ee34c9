"""What tells one set, episode or artifact from another."""

import shutil

import h5py
import numpy as np
import pytest

import calib
from calib import CalibError
from calib.files.fingerprints import fingerprint
from calib.sets.compare import shared_episodes
from tests.support import datasets, policies
from tests.support.running import edit_json


@pytest.fixture(params=["absent", "zero"])
def motionless(request, tmp_path):
    """Episodes of one length and task, which only their pictures tell apart."""
    data = datasets.episodes(5, task="wait")
    for steps in data:
        steps["action"][:], steps["observation/state"][:] = 0, 0
    root = datasets.lerobot(tmp_path / "still", data, image_mode="RGB")
    if request.param == "absent":
        camera = {"observation.images.image": {"dtype": "image", "shape": [32, 32, 3]}}
        edit_json(root / "meta/info.json", features=camera)
    return root


def test_episodes_without_motion_are_told_apart(motionless, collect_smolvlm, tmp_path):
    def part(root, name):
        return collect_smolvlm(
            root, "targets_only=true", "sampler.frames=8", f"sampler.part={name}"
        )

    calibration, holdout = part(motionless, "calibration"), part(motionless, "holdout")
    assert not shared_episodes(calibration, holdout)
    other = shutil.copytree(motionless, tmp_path / "other")
    edit_json(other / "meta/info.json", robot_type="another")
    assert len(shared_episodes(calibration, part(other, "all"))) == 4

    for samples in (calibration, holdout):  # As earlier releases recorded them.
        for episode in samples.record.provenance.datasets[0].episodes.values():
            episode.fingerprint = fingerprint(episode.length, "")
    assert not shared_episodes(calibration, holdout)
    assert len(shared_episodes(calibration, part(motionless, "all"))) == 4


def test_a_moving_episode_keeps_the_fingerprint_that_stored_sets_have(libero):
    steps = datasets.episode(0)
    values = [steps[key].astype(np.float32).tobytes() for key in ("observation/state", "action")]
    assert calib.open_dataset(libero).episode_fingerprint(0) == fingerprint(12, values)


def test_an_edit_in_a_large_dataset_gives_no_old_set(collect_smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr("calib.files.fingerprints.WHOLE_BYTES", 0)
    root = datasets.raw_libero(tmp_path / "raw", datasets.episodes(1, side=128))
    job = (root, "targets_only=true", "output_dir=out")
    before = collect_smolvlm(*job).provenance["datasets"][0]["fingerprint"]
    with h5py.File(next(root.iterdir()), "r+") as file:
        file["data/demo_0/obs/agentview_rgb"][5, 0, 0] ^= 255
    assert calib.open_dataset(root).index.fingerprint == before
    with pytest.raises(CalibError, match="overwrite=true"):
        collect_smolvlm(*job)


def test_default_names_come_from_the_files(tmp_path):
    data = datasets.lerobot(tmp_path / "my <arm> $(x)", datasets.episodes(1), image_mode="RGB")
    paths = [policies.smolvla(tmp_path / name, chunk_size=n) for name, n in (("a", 3), ("b", 4))]

    def collect(checkpoint, **keys):
        where = {"model": {"checkpoint": checkpoint}, "dataset": {"path": data}}
        return calib.collect(targets_only=True, **where, **keys)

    first, second = map(collect, paths)
    assert first.name == second.name == "smolvla_my-arm-x_stratified"
    assert first.path.name.startswith(first.name)
    assert first.record.artifact_name.startswith(first.name)
    assert first.record.artifact_name != second.record.artifact_name
    assert (
        collect(paths[0], sampler={"frames": 3}).record.artifact_name == first.record.artifact_name
    )
    assert collect(paths[0], name="mine").record.artifact_name == "mine"


def test_a_damaged_set_does_not_stand_in_for_its_targets(collect):
    samples = collect("sampler.episodes=1", "output_dir=out")
    targets = samples.place.file("_targets.npy")
    targets.write_bytes(targets.read_bytes()[:-1] + b"\x01")
    with pytest.raises(CalibError, match="overwrite=true"):
        collect("sampler.episodes=1", "output_dir=out", "targets_only=true")
