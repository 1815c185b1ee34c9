"""What holds for every reader, calib's own or a plugin's."""

import errno
import importlib
import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import calib
from calib import CalibError
from calib.base import limits
from calib.base.errors import DamagedDataError, DamagedEpisodeError
from calib.base.notices import recording
from calib.base.options import Options
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signals
from calib.files.code import fingerprint_code
from calib.plugins.datasets.lerobot import LeRobot
from tests.support import datasets

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 4), np.uint8)
GREY = PIXELS[..., :1].repeat(3, axis=2)
formats = pytest.mark.parametrize("kind", datasets.WRITERS)


class Reader(Dataset):
    """Three episodes of two steps. A test replaces `state` or `frame`."""

    def files(self):
        return []

    def scan(self):
        index = Index(cameras=["front"])
        for number in range(3):
            with self.tolerating(index.damaged), self.reading(f"{number}.csv"):
                index.episodes.append(Episode(self.task(number), 2, f"{number}.csv", (number,)))
        return index

    def task(self, number):
        return "wave"

    def read_signals(self, episode):
        return Signals(np.arange(2), ["wave"] * 2, np.full((2, 1), self.state(*episode.address)))

    def read_images(self, episode, steps, camera):
        return [self.frame(step) for step in steps]


@pytest.fixture
def reader(tmp_path):
    def make(**methods):
        made = Reader(DatasetOptions(path=str(tmp_path), on_error="skip"))
        vars(made).update(methods)
        return made

    return make


@pytest.mark.parametrize(
    ("state", "bug"),
    [
        (lambda number: number.typo, AttributeError),
        (lambda number: {}["typo"], KeyError),
        (lambda number: len(number), TypeError),
        (lambda number: np.zeros(3).reshape(2), ValueError),
    ],
)
def test_a_readers_bug_is_not_blamed_on_the_data(state, bug, reader):
    with pytest.raises(bug) as caught:
        reader(state=state).example()
    assert "0.csv" in caught.value.__notes__[0]


def test_a_bug_in_a_subclass_of_calibs_reader(tmp_path):
    class Mine(LeRobot):
        def read_signals(self, episode):
            return super().read_signals(episode).typo

    with pytest.raises(AttributeError):
        Mine(DatasetOptions(path=str(datasets.lerobot(tmp_path, datasets.episodes(1))))).signals(0)


def test_a_bad_value_or_picture_is_damage(reader):
    dataset = reader(state=lambda _: json.loads("n/a"), frame=lambda _: Image.open(__file__))
    with pytest.raises(DamagedEpisodeError, match=r"1\.csv: Expecting value"):
        dataset.signals(1)
    with pytest.raises(DamagedEpisodeError, match=r"0\.csv, camera front: cannot identify"):
        dataset.images(0, [0], "front")


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (PIXELS, PIXELS[..., :3]),
        (PIXELS[..., 0], GREY),
        (PIXELS[..., :2], GREY),
        (palette := Image.fromarray(PIXELS[..., :3]).quantize(), palette.convert("RGB")),
    ],
)
def test_other_channels_become_rgb(frame, expected, reader):
    assert np.array_equal(reader(frame=lambda _: frame).images(0, [1], "front")[0], expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (lambda _: GREY / 255, "is float64"),
        (lambda _: GREY.transpose(2, 0, 1), r"is uint8 \[3, 6, 5\]"),
        (lambda step: GREY[step:], "is 5×5 pixels, and another is 5×6"),
    ],
)
def test_frames_that_cannot_be_used_name_their_file(frame, message, reader):
    with pytest.raises(CalibError, match=rf"2\.csv, camera front: .*{message}"):
        reader(frame=frame).images(2, [0, 1], "front")


def test_options_of_another_kind():
    class Other(Reader):
        options: Options

    for build in (Other.options_class, lambda: Other(Options())):
        with pytest.raises(CalibError, match="DatasetOptions"):
            build()


def test_what_the_system_says_of_a_file_is_not_remembered(reader):
    def failing(code):
        def task(number):
            raise OSError(code, os.strerror(code))

        return task

    with pytest.raises(CalibError, match=r"Too many open files\. That is no fault") as caught:
        _ = reader(task=failing(errno.EMFILE)).index
    assert not isinstance(caught.value, DamagedDataError)
    assert len(reader(task=failing(errno.ENOENT)).index.damaged) == 3
    assert len(reader().episodes) == 3


PLUGIN = """
from tests.plugins.test_dataset_contract import Reader
from . import words

class Mine(Reader):
    def task(self, number):
        return words.TASK
"""


def test_editing_a_readers_code_invalidates_its_index_and_moving_it_does_not(tmp_path, monkeypatch):
    def load(folder, task, end="\n"):
        for name, text in {"__init__": "", "reader": PLUGIN, "words": f"TASK = {task!r}\n"}.items():
            datasets.write(tmp_path / folder / f"mine/{name}.py", text.replace("\n", end).encode())
        monkeypatch.syspath_prepend(tmp_path / folder)
        plugin = importlib.import_module("mine.reader").Mine
        found = (
            plugin(DatasetOptions(path=str(tmp_path))).episodes[0].task,
            fingerprint_code(plugin),
        )
        for name in ("mine", "mine.reader", "mine.words"):
            del sys.modules[name]
        return found

    first, moved, edited = load("a", "wave"), load("b", "wave", "\r\n"), load("a", "point up")
    assert first == moved and edited[0] == "point up" and edited[1] != first[1]


def test_a_class_with_no_file_never_gets_an_old_result():
    def typed(value):
        namespace = {"__name__": "a_notebook"}
        exec(f"class Mine:\n    def scan(self):\n        return {value}", namespace)
        return namespace["Mine"]

    first = typed(1)
    assert len(set(map(fingerprint_code, (first, first, typed(1), typed(2))))) == 3


@formats
def test_a_file_that_was_replaced_and_put_back_is_noticed(kind, tmp_path):
    with recording() as warnings:
        dataset = calib.open_dataset(datasets.WRITERS[kind](tmp_path / kind, datasets.episodes(2)))
    dataset.episode_fingerprint(1)
    dataset.require_unchanged([0, 1])
    *_, path = dataset.episode_files(dataset.episodes[1])
    assert path.suffix in (".mp4", ".png", ".hdf5") or "tfrecord" in path.name
    shutil.copy2(path, tmp_path / "kept")
    path.write_bytes(b"another")
    shutil.copy2(tmp_path / "kept", path)
    dataset.require_unchanged([0])
    with pytest.raises(CalibError, match=f"{path.name} has changed"):
        dataset.require_unchanged([1])
    assert warnings == []


@pytest.mark.parametrize("kind", ["rlds", "lerobot", "irasim", "rlbench"])
def test_an_instruction_past_the_limit(kind, tmp_path):
    data = [datasets.episode(n, 2, "a" * (limits.INSTRUCTION + n)) for n in range(2)]
    root = datasets.WRITERS[kind](tmp_path / kind, data)
    with pytest.raises(CalibError, match="instruction's length in characters is 16,385"):
        calib.open_dataset(root)
    assert len(calib.open_dataset(root, on_error="skip").episodes) == 1


def test_half_an_emoji_and_options_past_their_limits(tmp_path):
    root = datasets.lerobot(tmp_path / "arm", [datasets.episode(0, 2, "wave 👋")])
    assert calib.open_dataset(root).episodes[0].task == "wave 👋"
    for options in ({"chunk": limits.CHUNK + 1}, {"instruction": "a" * 10**6}):
        with pytest.raises(CalibError, match=rf"dataset\.{next(iter(options))}.* is not valid"):
            calib.open_dataset(root, **options)
    (root / "meta/tasks.jsonl").write_text(r'{"task_index": 0, "task": "wave \ud83d"}')
    with pytest.raises(CalibError, match="half of a character"):
        calib.open_dataset(root)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_whose_name_is_not_utf8(tmp_path):
    root = datasets.lerobot(tmp_path / "arm", datasets.episodes(1))
    with pytest.raises(CalibError, match=r"is not valid UTF-8\. Rename it"):
        calib.open_dataset(root.rename(tmp_path / os.fsdecode(b"caf\xe9")), on_error="skip")


def test_an_episode_is_read_once_however_often_a_job_returns_to_it(reader):
    read = []
    dataset = reader(state=lambda number: read.append(number) or number)
    assert [dataset.trajectory(n).state[0, 0] for n in (0, 1, 2, 0, 1, 2)] == [0, 1, 2, 0, 1, 2]
    assert read == [0, 1, 2]


@pytest.mark.parametrize("method", ["signals", "trajectory"])
def test_what_a_caller_does_to_signals_reaches_no_other_caller(method, reader):
    dataset = reader(state=lambda number: 1.0)
    signals = getattr(dataset, method)(0)
    signals.state[:], signals.task[0] = 7, "changed"
    for again in (dataset.trajectory(0), dataset.signals(0)):
        assert again.state.tolist() == [[1], [1]] and again.task == ["wave"] * 2
