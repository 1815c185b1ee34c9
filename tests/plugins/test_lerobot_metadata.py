"""LeRobot's metadata where it is edited, cut short or at odds with the data."""

import json
import shutil

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.base.notices import recording
from calib.files.documents import read_json_lines
from tests.support import datasets
from tests.support.datasets import TASKS, change_table
from tests.support.running import edit_json

DATA = datasets.episodes(3)
MAIN, WRIST = "observation.images.image", "observation.images.wrist_image"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
versions = pytest.mark.parametrize("root", ["v2.1", "v3.0"], indirect=True)


@pytest.fixture
def root(request, tmp_path):
    root = datasets.lerobot(tmp_path / "arm", DATA, getattr(request, "param", "v2.1"))
    edit_json(root / "meta/info.json", total_episodes=3, total_frames=36)
    return root


def edit_line(path, line, **values):
    rows = read_json_lines(path)
    rows[line] |= values
    datasets.write(path, rows)


def edit_feature(root, key, name=None, **values):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features[key] = {k: v for k, v in (features[key] | values).items() if v is not None}
    edit_json(
        root / "meta/info.json",
        features={name if k == key and name else k: f for k, f in features.items()},
    )
    for folder in list(root.glob(f"videos/**/{key}")) if name else ():
        folder.rename(folder.with_name(name))


def warnings_of(root, **options):
    with recording() as warnings:
        calib.open_dataset(root, **options)
    return " ".join(warnings)


def tasks_of(root, **options):
    return tuple(episode.task for episode in calib.open_dataset(root, **options).episodes)


@versions
def test_sound_data_raises_no_warning_and_totals_that_differ_do(root):
    assert warnings_of(root) == ""
    edit_json(root / "meta/info.json", total_frames=40)
    assert "counts 40 frames, and the listed episodes have 36" in warnings_of(root)
    edit_json(root / "meta/info.json", total_episodes=4)
    assert "episode 3 (not in the list" in warnings_of(root)
    edit_json(root / "meta/info.json", total_episodes=2)
    assert "counts 2 episodes, and 3 are listed" in warnings_of(root)


@versions
def test_stored_episodes_that_the_list_lacks_are_reported_without_a_total(root):
    edit_json(root / "meta/info.json", total_episodes=None, total_frames=None)
    if (root / EPISODES).exists():
        change_table(root / EPISODES, episode_index=[0, 1, 1])
        assert "episode 1 is listed twice" in warnings_of(root, on_error="skip")
    else:
        datasets.write(root / "meta/episodes.jsonl", [{"episode_index": n} for n in (0, 1)])
    assert "episode 2 (not in the list" in warnings_of(root, on_error="skip")


@pytest.mark.parametrize("task", [float("nan"), ["a", "b"], 7])
def test_a_task_that_is_not_text(task, root):
    edit_line(root / "meta/tasks.jsonl", 1, task=task)
    with pytest.raises(CalibError, match=r"tasks\.jsonl lists task_index 1 as .* one text"):
        calib.open_dataset(root)
    assert tasks_of(root, on_error="skip") == TASKS[::2]


def test_a_task_listed_twice_or_otherwise_than_its_episode_says(root):
    path = root / "meta/tasks.jsonl"
    rows = read_json_lines(path)
    datasets.write(path, [*rows, rows[0]])
    assert tasks_of(root) == TASKS
    datasets.write(path, [*rows, {"task_index": 0, "task": "wave"}])
    with pytest.raises(CalibError, match="as 'open the drawer' and 'wave'"):
        calib.open_dataset(root)
    datasets.write(path, [*rows[1:], {"task_index": 0, "task": "wave"}])
    assert "other tasks than the rows' task_index" in warnings_of(root)


def test_a_broken_list_of_tasks_blames_no_episode(root):
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "a"}\n{"task_')
    with pytest.raises(CalibError, match=r"tasks\.jsonl, line 2") as caught:
        calib.open_dataset(root)
    assert "skip" not in str(caught.value) and "episode 0" not in str(caught.value)


@versions
def test_without_a_task_column_or_list_an_episodes_one_task_is_used(root):
    next(root.glob("meta/tasks.*")).unlink()
    assert tasks_of(root) == TASKS
    for path in root.glob("data/*/*"):
        change_table(path, task_index=None)
    assert calib.open_dataset(root).signals(1).task == [TASKS[1]] * 12


def test_without_a_task_column_two_listed_tasks_are_ambiguous(root):
    change_table(root / "data/chunk-000/episode_000000.parquet", task_index=None)
    edit_line(root / "meta/episodes.jsonl", 0, tasks=["a", "b"])
    with pytest.raises(CalibError, match="no column task_index"):
        calib.open_dataset(root)


def test_a_table_copied_over_another_episodes(root):
    shutil.copy(*(root / f"data/chunk-000/episode_00000{n}.parquet" for n in (0, 1)))
    with pytest.raises(CalibError, match="episode 1: its rows have the episode_index 0"):
        calib.open_dataset(root)


@pytest.mark.parametrize("root", ["v3.0"], indirect=True)
def test_an_interrupted_recording_keeps_its_finished_episodes(root):
    for name in (EPISODES, "data/chunk-000/file-000.parquet"):
        datasets.write(root / name.replace("file-000", "file-001"), (root / name).read_bytes()[:-9])
    with pytest.raises(CalibError, match=r"file-001\.parquet is cut off.*finalize"):
        calib.open_dataset(root)
    assert tasks_of(root, on_error="skip") == TASKS
    shutil.rmtree(root / "meta/episodes")
    with pytest.raises(CalibError, match=r"has no meta/episodes/chunk-000/file-000\.parquet"):
        calib.open_dataset(root, on_error="skip")


def test_a_list_of_episodes_cut_within_a_line(root):
    path = root / "meta/episodes.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(CalibError, match=r"episodes\.jsonl, line 3"):
        calib.open_dataset(root)
    assert tasks_of(root, on_error="skip") == TASKS[:2]


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\r\n"), ("utf-8-sig", "\r"), ("utf-8", "\n\n")]
)
def test_lists_as_editors_and_spreadsheets_save_them(encoding, end, root):
    edit_line(root / "meta/episodes.jsonl", 0, episode_index=0.0, length="12")
    edit_line(root / "meta/episodes.jsonl", 1, episode_index="1", length=12.0)
    for path in root.glob("meta/*.jsonl"):
        lines = (json.dumps(row) + end for row in read_json_lines(path))
        path.write_bytes("".join(lines).encode(encoding))
    assert tasks_of(root) == TASKS and warnings_of(root) == ""


def test_settings_as_powershell_saves_them(root):
    path = root / "meta/info.json"
    path.write_text(path.read_text("utf-8"), "utf-16")
    assert tasks_of(root) == TASKS and warnings_of(root) == ""


@pytest.mark.parametrize(
    "written",
    [json.dumps, lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows)],
    ids=["a list", "indented"],
)
def test_a_list_without_an_object_on_each_line_is_refused(written, root):
    path = root / "meta/episodes.jsonl"
    path.write_text(written(read_json_lines(path)))
    with pytest.raises(CalibError, match=r"line 1, is not valid JSON with an object on each line"):
        calib.open_dataset(root)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"fps": None}, "fps is None, and it should be a valid number"),
        ({"features": {"action": {"shape": [7]}}}, r"features\.action\.dtype is missing"),
        ({"features": {"action": {"dtype": "float32", "shape": [10**9]}}}, "the limit is"),
        ({"storage_format": "lance"}, "storage_format 'lance', which calib does not read"),
        ({"codebase_version": None}, "not a LeRobot dataset"),
    ],
)
def test_what_is_wrong_with_info_is_named(values, message, root):
    edit_json(root / "meta/info.json", **values)
    with pytest.raises(CalibError, match=message):
        calib.open_dataset(root)


def test_features_that_are_misdeclared(root):
    edit_feature(root, MAIN, dtype="VIDEO")
    assert calib.open_dataset(root).cameras == [MAIN, WRIST] and "'VIDEO'" in warnings_of(root)
    edit_feature(root, MAIN, dtype="mp4")
    assert "that camera is left out" in warnings_of(root)
    edit_feature(root, "action", shape=[6])
    assert "gives action 6 values, and its rows have 7" in warnings_of(root)


@pytest.mark.parametrize(
    ("name", "feature", "is_camera"),
    [
        ("depth_camera_rgb", {"info": {"video.is_depth_map": False}}, True),
        ("depth", {"video_info": {"video.is_depth_map": False}}, True),
        ("depth_cam", {}, True),
        ("mono", {"shape": [32, 32, 1]}, True),
        ("front", {"info": {"is_depth_map": True}}, False),
        ("range", {"shape": [1, 32, 32]}, False),
        ("front_depth", {"shape": None}, False),
    ],
)
def test_depth_goes_by_the_flag_then_the_channels_then_the_name(name, feature, is_camera, root):
    edit_feature(root, MAIN, key := f"observation.images.{name}", **feature)
    assert calib.open_dataset(root).rig.in_order() == [key, WRIST][0 if is_camera else 1 :]
    assert warnings_of(root) == ""


@pytest.mark.parametrize(
    "names",
    [
        list("abcdefg"),
        [list("abcdefg")],
        {"motors": list("abcdefg")},
        {n: i for i, n in enumerate("abcdefg")},
    ],
)
def test_column_names(names, root):
    edit_feature(root, "action", names=names)
    edit_feature(root, "observation.state", names=["state"])
    dataset = calib.open_dataset(root)
    assert dataset.names("action") == list("abcdefg") and dataset.names("state")[3] == "state 3"


@versions
def test_output_inside_the_dataset_is_not_part_of_it(root):
    before = calib.open_dataset(root).index.fingerprint
    for name in ("outputs/a/a_frames.parquet", "data/a_frames.parquet", "outputs/episode_1.mp4"):
        datasets.write(root / name, b"other bytes")
    assert calib.open_dataset(root).index.fingerprint == before and warnings_of(root) == ""


def test_the_hub_gives_the_tag_of_the_datasets_version(root, hub_here, tmp_path):
    hub_here.repositories["me/arm"] = root
    assert len(calib.open_dataset("me/arm").episodes) == 3
    hub_here.repositories["me/arm@v2.1"] = datasets.lerobot(tmp_path / "tagged", DATA[:2])
    assert len(calib.open_dataset("me/arm").episodes) == 2
    assert len(calib.open_dataset("me/arm", revision="main").episodes) == 3


def stated(actions):
    moments = {
        name: getattr(actions, name)(axis=0).tolist() for name in ("mean", "std", "min", "max")
    }
    return {"action": moments | {"count": [len(actions)], "q01": [0] * 7}}


@versions
@pytest.mark.parametrize("flaw", [None, "of other steps", "in other units"])
def test_stated_statistics_spare_the_download_if_they_can_be_trusted(root, flaw, hub_here):
    actions = [steps["action"] for steps in DATA]
    edits = {
        "of other steps": [a[1:] for a in actions],
        "in other units": [a / 57 for a in actions],
    }
    parts = edits.get(flaw, actions)
    datasets.write(root / "meta/stats.json", stated(np.concatenate(parts)))
    lines = [{"episode_index": n, "stats": stated(part)} for n, part in enumerate(parts)]
    datasets.write(root / "meta/episodes_stats.jsonl", lines)
    hub_here.repositories["me/arm"] = root
    found = calib.open_dataset("me/arm").stated_statistics("action")
    assert sum(name.startswith("data/") for _, name in hub_here.downloads) == 1
    if flaw:
        assert found is None
    else:
        expected = stated(np.concatenate(actions))["action"]
        assert set(found) == {"mean", "std", "min", "max"}
        assert all(np.allclose(found[name], expected[name]) for name in found)


@pytest.mark.parametrize(("val", "outside"), [("1:3", []), ("1:2", ["episode 2."]), ([1], [])])
def test_an_episode_in_no_split_is_reported(val, outside, root):
    edit_json(root / "meta/info.json", splits={"train": "0:1", "val": val})
    index = calib.open_dataset(root).index
    assert len(index.episodes) == 1
    assert [warning.partition(": ")[2] for warning in index.warnings] == outside
