"""Where episodes end, and what a recording holds."""

import resource
import time
from contextlib import contextmanager, suppress
from threading import Event

import numpy as np
import pyarrow.parquet as pq
import pytest

import calib
from calib import CalibError
from calib.base.notices import recording
from calib.files.recording import EpisodeWriter, Header
from calib.serve.recorder import Recorder
from tests.serve.recordings import seen, write_recording
from tests.serve.robots import Echo, RefusedError, image, request, serving


def episodes(folder):
    """The task of each, and the level of each of its frames."""
    dataset = calib.open_dataset(folder)
    return [
        (episode.task, dataset.images(number, episode.steps, "top")[:, 0, 0, 0].tolist())
        for number, episode in enumerate(dataset.episodes)
    ]


def until_written(recorder, count):
    deadline = time.monotonic() + 60
    while recorder.figures["episodes"] < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_holds_exactly_what_was_seen_and_answered(protocol, tmp_path):
    recorder = Recorder(tmp_path / "seen", 60, "a checkpoint")
    pixels = np.random.default_rng(0).integers(0, 256, (5, 9, 3), np.uint8)
    asked = request(protocol, prompt="../öffne, 'bitte'")
    with serving(protocol, recorder=recorder) as connect:
        answer = (robot := connect()).infer(asked | {next(iter(asked)): pixels})
        with pytest.raises(RefusedError):
            robot.ask(state=(np.nan, 0))
    recorder.close()
    dataset = calib.open_dataset("seen")
    assert [(e.task, e.length) for e in dataset.episodes] == [("../öffne, 'bitte'", 1)]
    assert np.array_equal(dataset.images(0, [0], "top")[0], pixels)
    assert dataset.signals(0).state.tolist() == [[1, 2]]
    assert np.array_equal(dataset.signals(0).action, answer[:1])


def test_a_disconnect_a_new_prompt_and_a_new_size_each_end_an_episode(tmp_path):
    recorder = Recorder(tmp_path / "seen", 60, "a checkpoint")
    with serving("openpi", recorder=recorder) as connect:
        first, second = connect(), connect()
        for level, prompt in enumerate("aabba"):
            first.ask(level, prompt=prompt)
            second.ask(10 + level, prompt="c", side=8 if level else 4)
        first.close()
        until_written(recorder, 4)
    recorder.close()
    expected = [("a", [0, 1]), ("c", [10]), ("c", [11, 12, 13, 14]), ("b", [2, 3]), ("a", [4])]
    assert episodes("seen") == expected


def test_an_idle_gap_ends_an_episode_and_a_slow_policy_does_not(protocol, tmp_path):
    recorder, delays = Recorder(tmp_path / "seen", 0.5, "a checkpoint"), [0, 0.7, 0, 0]
    with serving(protocol, Echo(lambda: time.sleep(delays.pop(0))), recorder=recorder) as connect:
        robot = connect()
        for level in range(3):
            robot.ask(level)
        until_written(recorder, 1)
        robot.ask(3)
    recorder.close()
    assert episodes("seen") == [("wave", [0, 1, 2]), ("wave", [3])]


def test_a_long_episode_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("calib.serve.recorder._MOST_STEPS", 2)
    assert episodes(write_recording(tmp_path / "seen", 1)) == [("wave", [0, 1]), ("wave", [2])]


def test_a_slow_disk_costs_steps_and_never_time(tmp_path, monkeypatch):
    released, add = Event(), EpisodeWriter.add
    monkeypatch.setattr(EpisodeWriter, "add", lambda *step: released.wait(60) and add(*step))
    recorder = Recorder(tmp_path / "seen", 60, "a checkpoint")
    for level in range(70):
        recorder.add("robot", seen(level), None)
    released.set()
    recorder.close()
    assert recorder.figures == {"episodes": 1, "steps": 64, "unrecorded": 6}


@contextmanager
def full_disk():
    """No file can hold a step, and the system refuses the write as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def until_recorded(folder, steps):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(CalibError):  # The journal is not there yet, or grew while it was opened.
            if len(episodes(folder)[-1][1]) == steps:
                return
        time.sleep(0.01)
    pytest.fail(f"{steps} steps were never recorded")


def test_a_full_disk_keeps_the_steps_that_were_written(protocol, tmp_path, caplog):
    recorder = Recorder(tmp_path / "seen", 60, "a checkpoint")
    with serving(protocol, recorder=recorder) as connect:
        robot = connect()
        for level in range(3):
            robot.ask(level, side=400)
        until_recorded(recorder.folder, 3)
        with full_disk():
            assert [robot.ask(level, side=400)[0, 0] for level in (3, 4)] == [3, 4]
            recorder.close()
    assert episodes("seen") == [("wave", [0, 1, 2])] and caplog.text.count("not recorded") == 1
    assert recorder.figures == {"episodes": 1, "steps": 3, "unrecorded": 2}
    assert [path.suffix for path in recorder.folder.iterdir()] == [".journal"]


def test_recording_goes_on_after_a_step_that_failed(tmp_path, monkeypatch):
    def add(episode, time, frames, *signals, add=EpisodeWriter.add):
        if frames["top"].max() == 2:
            raise OSError(28, "No space left on device")
        add(episode, time, frames, *signals)

    monkeypatch.setattr(EpisodeWriter, "add", add)
    assert episodes(write_recording(tmp_path / "seen")) == [
        ("wave", [0, 1]),
        ("wave", [10, 11, 12]),
    ]
    assert [path.suffix for path in tmp_path.glob("seen/*")] == [".parquet"] * 2


def test_a_journal_is_read_up_to_its_last_whole_step_and_only_once(tmp_path):
    header = Header(task="wave", cameras={"top": (8, 8)}, state_width=None, checkpoint="a")
    writer = EpisodeWriter(tmp_path / "seen", header, 0)
    for level in range(3):
        writer.add(level, {"top": image(level)}, None, None)
    whole = writer.path.read_bytes()
    for kept in (len(whole) - 1, len(whole) * 2 // 3 + 4):
        writer.path.write_bytes(whole[:kept])
        assert episodes("seen") == [("wave", [0, 1])]
    writer.path.write_bytes(b"\x01" + whole)
    with pytest.raises(CalibError, match="damaged"):
        episodes("seen")
    writer.path.write_bytes(whole)
    opened_early = calib.open_dataset("seen")
    assert len(opened_early.episodes) == 1
    writer.finish()
    assert opened_early.images(0, [2], "top").max() == 2
    writer.path.write_bytes(whole)  # As after a kill between the two.
    assert episodes("seen") == [("wave", [0, 1, 2])]


@pytest.mark.parametrize("cameras", [["top"], [f"é{number}" for number in range(15)]])
def test_pyarrow_reads_the_documented_columns_of_every_size(cameras, tmp_path):
    sizes, random = dict.fromkeys(cameras, (8, 8)), np.random.default_rng(0)
    header = Header(task="wave " * 40, cameras=sizes, state_width=1, checkpoint="a")
    writer = EpisodeWriter(tmp_path / "seen", header, 10)
    shapes = [(1, 1), (1, 7), (50, 1), (50, 130)] * 5
    chunks = [None, *(random.standard_normal(shape, np.float32) for shape in shapes)]
    for step, chunk in enumerate(chunks):
        state = None if chunk is None else chunk[0]
        writer.add(10 + step / 3, dict.fromkeys(cameras, image(step)), state, chunk)
    writer.finish()
    table = pq.read_table(writer.path.with_suffix(".parquet"), page_checksum_verification=True)
    kinds = ["double", "list<element: float>", "list<element: list<element: float>>"]
    assert list(map(str, table.schema.types)) == kinds + ["binary"] * len(cameras)
    assert table["time"].to_pylist() == [10 + step / 3 - 10 for step in range(21)]
    assert table["actions"].to_pylist() == [None, *(chunk.tolist() for chunk in chunks[1:])]
    assert table["state"].to_pylist() == [None, *(chunk[0].tolist() for chunk in chunks[1:])]
    assert table[f"image:{cameras[-1]}"][20].as_py().startswith(b"\x89PNG")


def test_a_file_in_the_way(tmp_path):
    (tmp_path / "seen").write_text("mine")
    with pytest.raises(CalibError, match="cannot be written"):
        Recorder(tmp_path / "seen", 60, "a checkpoint")


def test_a_folder_is_added_to_and_another_robots_episodes_are_left_out(tmp_path):
    for cameras in (("side",), ("top",), ("top",)):
        write_recording(tmp_path / "seen", 1, cameras=cameras)
    (tmp_path / "seen/._a.episode.parquet").write_text("A Mac's")
    with recording() as warnings:
        assert episodes("seen") == [("wave", [0, 1, 2])] * 2
    assert "Left out, being of other cameras" in warnings[0]


def test_damage_is_named_or_harmless(tmp_path):
    (file,) = write_recording(tmp_path / "seen", 1).iterdir()
    whole, refused = file.read_bytes(), 0
    group = pq.read_metadata(file).row_group(1)
    page_kinds = [group.column(n).data_page_offset + 1 for n in range(group.num_columns)]
    for place in (*page_kinds, *range(0, len(whole), len(whole) // 60)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert episodes("seen")[0][1] == [0, 1, 2]
            assert calib.open_dataset("seen").signals(0).state[:, 0].tolist() == [0, 1, 2]
        except CalibError:
            refused += 1
    assert refused > 10
