import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import calib
from calib import CalibError
from calib.plugins.datasets.video import Video
from tests.support import datasets
from tests.support.running import edit_json

CAMERA = "observation.images.image"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture
def v2(tmp_path):
    return datasets.lerobot(tmp_path / "arm", datasets.episodes(3))


@pytest.fixture
def v3(tmp_path):
    return datasets.lerobot(tmp_path / "arm", datasets.episodes(3), "v3.0")


def assert_reads(path, count=3, **options):
    dataset = calib.open_dataset(path, **options)
    assert len(dataset.episodes) == count
    for number, steps in enumerate(datasets.episodes(count)):
        assert dataset.episodes[number].task == steps["language_instruction"][0]
        assert np.allclose(dataset.signals(number).state, steps["observation/state"])
        frames = dataset.images(number, [7, 0, 7, 11], "image").astype(int)
        assert np.abs(frames - steps["observation/image"][[7, 0, 7, 11]]).mean() < 8


def change(path, edit):
    pq.write_table(edit(pq.read_table(path)), path)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("image_mode", [None, "RGB", "RGBA"])
def test_versions_and_kinds_of_picture(version, image_mode, tmp_path):
    assert_reads(datasets.lerobot(tmp_path / "arm", datasets.episodes(3), version, image_mode))


def test_grey_pictures_become_rgb(tmp_path):
    frame = calib.open_dataset(datasets.lerobot(tmp_path / "arm", image_mode="L")).images(
        0, [0], CAMERA
    )
    assert frame.shape == (1, 32, 32, 3) and not np.ptp(frame, axis=3).any()


def test_files_as_people_save_and_copy_them(v2, tmp_path):
    for path in v2.glob("meta/*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for number, path in enumerate([path for path in v2.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
        for junk in (".DS_Store", f"._{path.name}"):
            path.with_name(junk).write_bytes(b"\0\5junk")
    for folder in (v2, *v2.rglob("*/")):
        folder.chmod(0o555)
    before = sorted(v2.rglob("*"))
    assert_reads(v2)
    assert sorted(v2.rglob("*")) == before


def test_a_state_in_parts_and_a_task_that_changes(tmp_path):
    steps = datasets.episode(0) | {"language_instruction": ["z first"] * 5 + ["a second"] * 7}
    parts = {"state.joints": slice(7), "state.gripper": slice(7, 8)}
    dataset = calib.open_dataset(datasets.lerobot(tmp_path / "arm", [steps], columns=parts))
    assert np.allclose(dataset.signals(0).state, steps["observation/state"])
    assert dataset.episodes[0].task == "z first" and dataset.signals(0).task[5] == "a second"


def test_tasks_out_of_order_under_pandas_name_and_no_hints(v3):
    names = ["task_index", "__index_level_0__"]
    change(v3 / "meta/tasks.parquet", lambda table: table.take([2, 0, 1]).rename_columns(names))
    change(v3 / EPISODES, lambda table: table.drop("tasks"))
    assert_reads(v3)


def test_several_episode_tables_and_a_stale_file_index(v3):
    for name in (EPISODES, "data/chunk-000/file-000.parquet"):
        table = pq.read_table(v3 / name)
        is_last = np.array(table["episode_index"]) == 2
        datasets.write(v3 / name, table.filter(~is_last))
        datasets.write(v3 / name.replace("chunk-000", "chunk-001"), table.filter(is_last))
    assert_reads(v3)


def test_a_hand_cut_table_with_no_file_columns(v3):
    change(v3 / EPISODES, lambda table: table.select(["episode_index", "length"]))
    assert_reads(v3)
    change(v3 / EPISODES, lambda table: table.slice(1))
    with pytest.raises(CalibError, match="does not say where each episode lies"):
        calib.open_dataset(v3)


def test_each_camera_has_its_own_file_and_offset_even_late_in_a_long_video(v3):
    frames = np.concatenate(
        [
            np.zeros((9001, 32, 32, 3), np.uint8),
            *(e["observation/image"] for e in datasets.episodes(3)),
        ]
    )
    datasets.video(v3 / f"videos/{CAMERA}/chunk-000/file-007.mp4", frames, keyframes=250)
    columns = {"from_timestamp": np.float32([900.1, 901.3, 902.5]), "file_index": [7] * 3}
    columns = {f"videos/{CAMERA}/{key}": values for key, values in columns.items()}
    change(v3 / EPISODES, lambda table: pa.table(table.to_pydict() | columns))
    assert_reads(v3)
    assert datasets.step_shown(calib.open_dataset(v3).images(2, [5], "wrist_image")[0]) == 5


def test_rows_removed_from_the_table_still_get_their_own_frames(v2):
    change(v2 / "data/chunk-000/episode_000000.parquet", lambda table: table.take([0, 1, 6, 7]))
    datasets.write(v2 / "meta/episodes.jsonl", [{"episode_index": 0, "length": 4}])
    assert datasets.step_shown(calib.open_dataset(v2).images(0, [2], CAMERA)[0]) == 6


@pytest.mark.parametrize(
    ("codec", "keyframes", "most"),
    [("libsvtav1", 2, 20), ("libx264", 2, 20), ("libx264", 999, 300)],
)
def test_seeking_decodes_little_more_than_what_is_asked(codec, keyframes, most, tmp_path):
    frames = datasets.episode(0, 300, side=64)["observation/image"]
    datasets.video(tmp_path / "long.mp4", frames, codec=codec, keyframes=keyframes)
    every, video = Video(tmp_path / "long.mp4").read(range(300)), Video(tmp_path / "long.mp4")
    for number in range(7, 300, 31):
        assert np.array_equal(video.read([number])[0], every[number])
    assert video.decoded <= most


def test_a_frame_that_is_not_there_is_an_error_or_its_episode_is_replaced(v2, collect_smolvlm):
    path = v2 / f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
    datasets.video(path, datasets.episode(1, 5)["observation/image"])
    with pytest.raises(CalibError, match=r"episode 1.*000001\.mp4 has 5 frames for its 12"):
        collect_smolvlm(v2)
    for seed in range(3):
        samples = collect_smolvlm(
            v2, "dataset.on_error=skip", "sampler.episodes=2", f"seed={seed}", "targets_only=true"
        )
        assert set(samples.frames["episode"].to_pylist()) == {0, 2}
    path.write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nepisode_000000.mp4\n")
    with pytest.raises(CalibError, match="not a readable video"):
        collect_smolvlm(v2)


def test_a_partial_copy_says_what_is_missing(v2):
    (v2 / f"videos/chunk-000/{CAMERA}/episode_000001.mp4").unlink()
    (v2 / "data/chunk-000/episode_000002.parquet").unlink()
    assert calib.open_dataset(v2).index.missing == ["episode 1", "episode 2"]
    assert len(calib.open_dataset(v2, cameras=["wrist_image"]).episodes) == 2


def test_a_cut_off_table_names_the_episode(v2):
    path = v2 / "data/chunk-000/episode_000001.parquet"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(CalibError, match=r"episode_000001\.parquet, episode 1"):
        calib.open_dataset(v2)
    assert len(calib.open_dataset(v2, on_error="skip").episodes) == 2


def test_templates_fall_back_and_cannot_leave_the_folder(v2):
    edit_json(v2 / "meta/info.json", data_path="data/{other}/{episode_index.__class__}.parquet")
    assert_reads(v2)
    edit_json(v2 / "meta/info.json", video_path="../{video_key}/{episode_index}.mp4")
    with pytest.raises(CalibError, match="outside its folder"):
        calib.open_dataset(v2)


def test_inspect_describes_a_dataset(v2, capsys):
    from calib.cli.inspection import inspect

    inspect(str(v2), None, as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["format"], summary["episodes"], summary["signals"]["state"]) == (
        "lerobot",
        3,
        [8],
    )
