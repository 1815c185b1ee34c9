"""A set in a notebook: selections, a row's labels and pictures, batches, display."""

import pickle
import shutil

import numpy as np
import pytest
import torch

import calib
from calib import CalibError
from tests.support import datasets
from tests.support.running import ROOT

HOSTILE = "<script>alert(1)</script> & [b]?"


@pytest.fixture(scope="module")
def samples(tiny_openvla, tmp_path_factory):
    """Three episodes of two rows each."""
    folder = tmp_path_factory.mktemp("rows")
    path = datasets.rlds(folder, [*datasets.episodes(2), datasets.episode(2, task=HOSTILE)])
    return calib.collect(
        model={"plugin": "openvla", "checkpoint": tiny_openvla},
        dataset={"plugin": "libero_spatial", "path": path, "orientation": "mirror"},
        sampler={"episodes": 3, "frames_per_episode": 2},
        output_dir=folder / "set",
    )


@pytest.mark.parametrize(
    ("select", "rows"),
    [
        (lambda s: s[1:6:2], [1, 3, 5]),
        (lambda s: s[1:][::-1][:2], [5, 4]),
        (lambda s: s[[4, 0, -1]], [4, 0, 5]),
        (lambda s: s[np.arange(6) > 3], [4, 5]),
        (lambda s: s[2:][[1]], [3]),
        (lambda s: s[[]], []),
        (lambda s: s.where(task="pick up the bowl"), [2, 3]),
        (lambda s: s.where(task=HOSTILE), [4, 5]),
        (lambda s: s.where(task=["*drawer", "*bowl"], step=0), [0, 2]),
        (lambda s: s[1:].where(episode=range(2)).where(step=lambda step: step > 0), [1, 3]),
    ],
)
def test_a_selection_has_its_samples_labels_and_batches(select, rows, samples):
    chosen = select(samples)
    assert [sample["row"] for sample in chosen] == list(chosen.rows) == rows
    assert chosen.frames.to_pylist() == [samples.frames.to_pylist()[row] for row in rows]
    for batch, row in zip(chosen.dataloader(rows=True), rows, strict=True):
        np.testing.assert_array_equal(batch["inputs_embeds"][0], samples[row]["inputs_embeds"])
        assert batch["row"].tolist() == [row]


def test_slices_and_samples_are_still_lists_and_dictionaries(samples):
    first = samples[:3]
    first.reverse()
    assert isinstance(first, list) and first.rows == [2, 1, 0] and len(first + samples[3:]) == 6
    assert first[0]["task"] == "pick up the bowl" and "task" not in first[0]
    assert [type(sample) for sample in pickle.loads(pickle.dumps(first))] == [dict] * 3
    with pytest.raises(KeyError):
        first[0]["tsak"]


def test_a_mistaken_selection_is_explained(samples):
    with pytest.raises(CalibError, match=r"matches no task.*open the drawer"):
        samples.where(task="fly")
    with pytest.raises(CalibError, match="Did you mean 'episode'"):
        samples.where(episodes=1)
    with pytest.raises(IndexError):
        samples[[6]]


def test_batches_carry_targets_only_on_request(samples):
    (batch,) = samples[[0, 5]].dataloader(batch_size=2, targets=True)
    for key in ("actions", "targets"):
        assert torch.equal(batch[key][1], torch.tensor(samples[5][key]))
    assert set(next(iter(samples.dataloader()))) == {"inputs_embeds", "attention_mask"}


def test_a_row_has_its_labels_and_its_upright_pictures(samples):
    row, dataset = samples.where(episode=1).row(-1), calib.open_dataset(samples.path.parent)
    assert (row["row"], row["task"], row["episode"], row["step"]) == (3, datasets.TASKS[1], 1, 4)
    for picture, camera in zip(row["pictures"].values(), datasets.CAMERAS, strict=True):
        np.testing.assert_array_equal(picture, dataset.images(1, [4], camera)[0, :, ::-1])


def test_pictures_never_come_from_other_data(collect, tmp_path):
    path = datasets.rlds(tmp_path / "data")
    samples = collect(f"dataset.path={path}", "targets_only=true")
    shutil.move(path, "moved")
    with pytest.raises(CalibError, match=r"no longer at .*dataset=FOLDER"):
        samples.row(2)
    datasets.rlds(path, datasets.episodes(7))
    with pytest.raises(CalibError, match="not the data that the set was made from"):
        samples.row(2)
    assert datasets.step_shown(samples.row(2, dataset="moved")["pictures"]["image"]) == 2


def test_the_display_keeps_text_as_text(samples):
    shown, part = samples._repr_html_(), samples[4:]._repr_html_()
    assert "&lt;script&gt;" in part and "<script" not in shown + part
    assert "6 frames are too few" in shown and "2 of 6 frames" in part and "bowl" not in part
    assert "2 frames" in calib.load(ROOT / "tests/released/1.0.0/bin")._repr_html_()
