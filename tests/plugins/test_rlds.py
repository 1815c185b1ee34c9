import shutil

import numpy as np
import pytest
import simplejpeg

import calib
from calib import CalibError
from calib.plugins.datasets.rlds import RLDS, records
from tests.support import datasets
from tests.support.running import edit_json, run

NAME = "libero_spatial_no_noops"


@pytest.fixture
def root(tmp_path):
    return datasets.rlds(tmp_path / "data")


def shard(root, number=1):
    return sorted(root.rglob("*tfrecord*"))[number]


def test_the_checksum_is_masked_crc32c():
    assert records.masked_crc(b"123456789") == 0xC78AB0E5


@pytest.mark.parametrize("below", ["", NAME, f"{NAME}/1.0.0"])
def test_any_level_of_the_path_will_do(below, root, collect):
    assert collect(f"dataset.path={root / below}", "targets_only=true").metadata["dataset"] == NAME


def test_renamed_folders_versions_and_several_datasets(root, collect):
    shutil.copytree(root / NAME / "1.0.0", root / NAME / "9.0.0")
    datasets.write_rlds(root / NAME / "10.0.0", "libero_spatial", datasets.episodes(2))
    (root / NAME).rename(root / "mine")
    assert len(calib.open_dataset(root).episodes) == 2
    assert len(collect(f"dataset.path={root}", "targets_only=true")) == 10
    datasets.rlds(root, name="libero_goal_no_noops")
    with pytest.raises(CalibError, match="several datasets: libero_goal_no_noops, mine"):
        calib.open_dataset(root)
    with pytest.raises(CalibError, match=f"no dataset {NAME}"):
        collect(f"dataset.path={root}/libero_goal_no_noops")


@pytest.mark.parametrize(
    ("damage", "message", "kept"),
    [
        (lambda data: data[:-9], r"record 2 \(episode 5\).*cut off", 5),
        (lambda data: b"", r"episode 3.*cut off", 3),
        (lambda data: data[:99] + b"?!" + data[101:], r"record 0 \(episode 3\).*checksum", 5),
        (lambda data: b"?" + data[1:], r"episode 3.*checksum", 3),
    ],
)
def test_damage_names_the_file_and_the_episode_or_is_skipped(
    damage, message, kept, root, collect, tmp_path
):
    calib.open_dataset(root)  # A cached index must not hide it.
    shard(root).write_bytes(damage(shard(root).read_bytes()))
    with pytest.raises(CalibError, match=f"{shard(root).name}.*{message}.*on_error=skip"):
        collect(f"dataset.path={root}")
    assert not (tmp_path / "outputs").exists()
    samples = collect(f"dataset.path={root}", "dataset.on_error=skip", "targets_only=true")
    assert samples.metadata["num_episodes"] == kept
    assert shard(root).name in samples.provenance["datasets"][0]["left_out"]["damaged"][0]


def test_a_git_lfs_pointer_is_recognised(root, openvla_job):
    shard(root).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    (line,) = run(*openvla_job, f"dataset.path={root}", status=1).stderr.splitlines()
    assert "Git LFS pointer" in line and "git lfs pull" in line


def test_an_absent_shard_is_a_partial_copy(root):
    name = shard(root).name
    shard(root).unlink()
    dataset = calib.open_dataset(root)
    assert len(dataset.episodes) == 3 and name in dataset.index.missing[0]


def test_a_shard_template_cannot_leave_the_folder(root):
    split = {"name": "train", "shardLengths": ["1"], "filepathTemplate": "../../../{SPLIT}"}
    edit_json(root / NAME / "1.0.0/dataset_info.json", splits=[split])
    with pytest.raises(CalibError, match="outside its folder"):
        calib.open_dataset(root)


def test_the_index_is_cached_until_the_files_change(root, monkeypatch):
    scans, scan = [], RLDS.scan
    monkeypatch.setattr(RLDS, "scan", lambda self: scans.append(1) or scan(self))
    assert calib.open_dataset(root).index == calib.open_dataset(root).index and len(scans) == 1
    datasets.rlds(root, datasets.episodes(4))
    assert len(calib.open_dataset(root).episodes) == 4


def test_only_the_picked_frames_are_decoded(tmp_path, collect, monkeypatch):
    path = datasets.rlds(tmp_path / "data", datasets.episodes(24, length=20), shards=12)
    decodes, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: decodes.append(1) or decode(*a, **k)
    )
    job = [f"dataset.path={path}", "sampler=uniform", "sampler.frames=10", "model.num_images=1"]
    collect(*job, "targets_only=true", "model.statistics=dataset")
    assert not decodes
    collect(*job)
    assert len(decodes) == 10


def test_keys_are_found_and_can_be_overridden(tmp_path):
    base = datasets.episode(0)
    steps = {
        "observation/rgb_gripper": base["observation/image"],
        "observation/rgb_static": base["observation/image"],
        "observation/robot_obs": base["observation/state"],
        "observation/natural_language_instruction": base["language_instruction"],
        "observation/note": ["other"] * 12,
        "action/world_vector": base["action"][:, :3],
        "action/rotation_delta": base["action"][:, 3:6],
        "action/terminate_episode": base["action"][:, 6],
    }
    dataset = calib.open_dataset(datasets.rlds(tmp_path / "data", [steps]))
    assert dataset.rig.in_order() == ["observation/rgb_static", "observation/rgb_gripper"]
    assert np.allclose(dataset.signals(0).action, base["action"][:, :6])
    other = calib.open_dataset(
        tmp_path / "data", state=["robot_obs", "action/world_vector"], instruction_key="note"
    )
    assert other.signals(0).state.shape == (12, 11) and other.episodes[0].task == "other"


def test_an_unknown_convention_is_refused_with_the_fix(collect):
    with pytest.raises(CalibError, match=r"Set dataset\.convention"):
        collect("dataset=rlds")


def test_droids_sample_is_found_by_its_preset(tmp_path, collect_smolvlm):
    steps = datasets.episode(0, 3)
    for group, key in (
        ("observation", "cartesian_position"),
        ("action_dict", "cartesian_velocity"),
    ):
        steps |= {f"{group}/{key}": np.ones((3, 6)), f"{group}/gripper_position": np.ones((3, 1))}
    root = datasets.rlds(tmp_path, [steps], "r2d2_faceblur")
    sample = (root / "r2d2_faceblur").rename(root / "droid_100")
    for path in (root, sample):
        samples = collect_smolvlm(path, "dataset=droid", "targets_only=true")
        assert samples.provenance["datasets"][0]["name"] == "droid"
    assert calib.open_dataset(sample).names("action")[5:] == [
        "cartesian_velocity 5",
        "gripper_position",
    ]


@pytest.mark.parametrize(
    ("width", "message"), [(10**12, "width of observation/state is .* limit"), (9, r"shape \[9\]")]
)
def test_a_shape_that_cannot_be_right_is_named(width, message, tmp_path):
    path = next(datasets.rlds(tmp_path).rglob("features.json"))
    path.write_text(path.read_text().replace('"8"', f'"{width}"'))
    with pytest.raises(CalibError, match=message):
        calib.open_dataset(tmp_path, on_error="skip").example()


def test_the_index_follows_the_list_of_shards_and_reports_others(tmp_path):
    path = next(datasets.rlds(tmp_path).rglob("dataset_info.json"))
    assert calib.open_dataset(tmp_path).index.warnings == []
    shard = next(tmp_path.rglob("*00001-of-00002"))
    shard.with_name(shard.name.replace("00001", "00002")).write_bytes(shard.read_bytes())
    assert "does not list" in calib.open_dataset(tmp_path).index.warnings[0]
    path.write_text(path.read_text().replace('"3"', '"2"'))
    with pytest.raises(CalibError, match="more records than the 2 listed"):
        calib.open_dataset(tmp_path)
