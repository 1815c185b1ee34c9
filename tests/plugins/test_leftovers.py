"""Files that upstream's readers pass over change nothing in what calib reads."""

import shutil

import numpy as np
import pytest

import calib
from calib.base.notices import recording
from tests.support import datasets
from tests.support.datasets import change_table

DATA = datasets.episodes(3)
TABLE = "meta/episodes/chunk-000/file-000.parquet"


def copied(root, name, to):
    (root / to).parent.mkdir(parents=True, exist_ok=True)
    return (shutil.copytree if (root / name).is_dir() else shutil.copy)(root / name, root / to)


def assert_whole(root):
    with recording() as warnings:
        dataset = calib.open_dataset(root)
    assert not warnings and len(dataset.episodes) == len(DATA)
    for number, steps in enumerate(DATA):
        state = dataset.signals(number).state
        np.testing.assert_allclose(state[:, :7], steps["observation/state"][:, :7], atol=1e-6)


@pytest.mark.parametrize("stray", ["episodes.parquet", "chunk-000/old/file-000.parquet"])
def test_an_earlier_table_of_episodes(stray, tmp_path):
    root = datasets.lerobot(tmp_path, DATA, "v3.0", "RGB")
    change_table(copied(root, TABLE, f"meta/episodes/{stray}"), length=[5, 5, 5])
    assert_whole(root)


def test_earlier_rows_never_stand_in_for_a_misnamed_data_file(tmp_path):
    root, rows = datasets.lerobot(tmp_path, DATA, "v3.0", "RGB"), "data/chunk-000/file-000.parquet"
    earlier = {"observation.state": [np.zeros(8, np.float32)] * 36}
    change_table(copied(root, rows, "data/backup/file-000.parquet"), **earlier)
    change_table(copied(root, rows, "data/all.parquet"), episode_index=[7] * 36)
    change_table(root / TABLE, **{"data/file_index": [1, 1, 1]})
    assert_whole(root)


def test_an_episode_that_was_put_aside_is_not_missing(tmp_path):
    root = datasets.lerobot(tmp_path, DATA, image_mode="RGB")
    copied(root, "data/chunk-000/episode_000000.parquet", "data/bad/episode_000009.parquet")
    assert_whole(root)


@pytest.mark.parametrize("stray", ["incomplete.X3F_2.0.0", "1.0.0.bak", "1.0.0/old"])
def test_an_unfinished_or_earlier_build_of_rlds(stray, tmp_path):
    datasets.rlds(tmp_path / "earlier", DATA[:1], "arm")
    root = datasets.rlds(tmp_path / "root", DATA, "arm")
    copied(tmp_path, "earlier/arm/1.0.0", f"root/arm/{stray}")
    assert_whole(root)
    assert_whole(root / "arm")


def test_a_copy_of_an_rlbench_episode(tmp_path):
    root, episodes = datasets.rlbench(tmp_path, DATA), "task/all_variations/episodes"
    copied(root, f"{episodes}/episode1", f"{episodes}/episode1_old")
    assert_whole(root)
