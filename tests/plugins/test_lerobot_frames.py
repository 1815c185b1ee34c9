"""Which frame a step shows, when videos and rows do not simply match."""

import gc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import calib
from calib import CalibError
from calib.plugins.datasets import video as videos
from tests.support import datasets
from tests.support.datasets import change_table, frames_shown
from tests.support.running import edit_json

WRIST = "observation.images.wrist_image"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
JOINED = f"videos/{WRIST}/chunk-000/file-000.mp4"
START, END = (f"videos/{WRIST}/{edge}_timestamp" for edge in ("from", "to"))
STEPS = list(range(12))
DATA = datasets.episodes(3)
FRAMES = np.concatenate([steps["observation/wrist_image"] for steps in DATA])
versions = pytest.mark.parametrize("version", ["v2.0", "v3.0"])


@pytest.fixture
def v3(tmp_path):
    return datasets.lerobot(tmp_path / "arm", DATA, "v3.0")


def keep_rows(root, steps):
    """Cut rows and renumber them, as editing tools do, and leave the videos whole."""
    for path in root.glob("data/*/*"):
        table = pq.read_table(path)
        table = table.filter(np.isin(table["frame_index"], steps))
        pq.write_table(table, path)
        change_table(path, frame_index=np.arange(len(table)) % len(steps))
    if (root / EPISODES).exists():
        change_table(root / EPISODES, length=[len(steps)] * 3)
    else:
        rows = [{"episode_index": n, "length": len(steps)} for n in range(3)]
        datasets.write(root / "meta/episodes.jsonl", rows)


def timed_video(path, frames, milliseconds, container="mp4"):
    with av.open(f"file:{path}", "w", format=container) as file:
        stream = file.add_stream("libx264", rate=10, options={"crf": "10", "g": "5"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for pixels, time in zip(frames, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = int(time)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


@versions
@pytest.mark.parametrize("steps", [STEPS[5:], STEPS[:7], STEPS[1::2], [0, 1, 8, 9], [3]])
def test_with_more_frames_than_rows_the_timestamps_decide(version, steps, tmp_path):
    keep_rows(root := datasets.lerobot(tmp_path / "arm", DATA, version), steps)
    dataset = calib.open_dataset(root)
    assert [frames_shown(dataset, episode) for episode in range(3)] == [steps] * 3
    assert not dataset.index.warnings


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(
    "times", [np.arange(36) * 33, np.arange(36) * 100 + 700, np.cumsum([60, 170, 100] * 12)]
)
def test_with_as_many_frames_the_clocks_do_not_matter(times, container, v3):
    timed_video(v3 / JOINED, FRAMES, times, container)
    dataset = calib.open_dataset(v3)
    assert [frames_shown(dataset, episode, WRIST) for episode in (2, 0, 1)] == [STEPS] * 3
    assert np.abs(dataset.images(1, [3], WRIST)[0] - FRAMES[15].astype(int)).mean() < 8


def test_uneven_times_that_the_offsets_follow(v3):
    times = np.cumsum([0, *[60, 70, 110, 60, 40] * 7])
    timed_video(v3 / JOINED, FRAMES, times)
    change_table(v3 / EPISODES, **{START: times[::12] / 1000})
    dataset = calib.open_dataset(v3)
    assert [frames_shown(dataset, episode, WRIST) for episode in range(3)] == [STEPS] * 3


@pytest.mark.parametrize("ends", [[1.1, 2.3, 3.5], [0.0] * 3, [99.0] * 3])
def test_the_listed_end_does_not_outrank_the_frames(ends, v3):
    change_table(v3 / EPISODES, **{END: ends})
    assert frames_shown(calib.open_dataset(v3), 2, WRIST) == STEPS


@pytest.mark.parametrize("is_trimmed", [False, True])
def test_a_joined_video_that_lost_frames_puts_every_episode_in_doubt(is_trimmed, v3):
    change_table(v3 / EPISODES, **{END: [1.2, 2.4, 3.6]})
    if is_trimmed:
        keep_rows(v3, STEPS[:8])
    datasets.video(v3 / JOINED, np.delete(FRAMES, [14], axis=0))
    dataset = calib.open_dataset(v3)
    for episode in range(3):
        with pytest.raises(CalibError, match="35 frames, fewer than are listed"):
            dataset.images(episode, [0], "image")
    assert frames_shown(calib.open_dataset(v3, cameras=["image"]), 1)[:8] == STEPS[:8]


@pytest.mark.parametrize(
    ("starts", "sound"), [([0, 2.4, 2.4], [0]), ([0, 1.0, 2.4], [2]), ([0, 1.5, 2.4], [0])]
)
def test_frames_that_two_episodes_claim(starts, sound, v3):
    change_table(v3 / EPISODES, **{START: list(map(float, starts))})
    with pytest.raises(CalibError, match="both claim the same frames"):
        calib.open_dataset(v3)
    dataset = calib.open_dataset(v3, on_error="skip")
    assert [episode.address[0] for episode in dataset.episodes] == sound
    assert frames_shown(dataset, 0, WRIST) == STEPS


def test_an_offset_past_the_end_damages_only_its_episode(v3):
    change_table(v3 / EPISODES, **{START: [0, 50.0, 2.4]})
    dataset = calib.open_dataset(v3)
    assert frames_shown(dataset, 0, WRIST) == frames_shown(dataset, 2, WRIST) == STEPS
    with pytest.raises(CalibError, match="0 frames for its 12 steps"):
        dataset.images(1, [0], WRIST)


@versions
@pytest.mark.parametrize("fps", [5, 9, 20])
def test_a_rate_that_the_timestamps_and_videos_contradict(version, fps, tmp_path):
    root = datasets.lerobot(tmp_path / "arm", DATA, version)
    edit_json(root / "meta/info.json", fps=fps)
    with pytest.raises(CalibError, match=rf"gives fps {fps}, .* set dataset\.fps=10\."):
        calib.open_dataset(root, on_error="skip")
    assert frames_shown(calib.open_dataset(root, fps=10), 1) == STEPS


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", "libx265", "uneven"])
def test_a_large_video_is_listed_from_its_index_or_the_cache(codec, tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "_LARGE_BYTES", 0)
    path, frames = tmp_path / "a.mp4", FRAMES.repeat(2, axis=1).repeat(2, axis=2)
    for count in (20, 36):
        if codec == "uneven":
            timed_video(path, frames[:count], np.cumsum([60, 170] * (count // 2)))
        else:
            datasets.video(path, frames[:count], codec=codec, keyframes=7)
        for video in (videos.Video(path), videos.Video(path)):
            shown = list(map(datasets.step_shown, video.read(range(count)[::-1])))
            assert len(video) == count and shown == (STEPS * 3)[:count][::-1]
            assert (video._even_frames() is None) == (codec == "uneven")


def test_a_video_that_is_dropped_closes_its_file_at_once(tmp_path):
    datasets.video(tmp_path / "a.mp4", FRAMES[:12])
    before = len(list(Path("/dev/fd").iterdir()))
    gc.disable()
    try:
        for _ in range(20):
            videos.Video(tmp_path / "a.mp4").read([3])
        assert len(list(Path("/dev/fd").iterdir())) <= before
    finally:
        gc.enable()


def test_a_video_cut_without_encoding_has_only_the_frames_that_it_shows(tmp_path):
    datasets.video(tmp_path / "whole.mp4", FRAMES[:12], keyframes=99)
    with av.open("whole.mp4") as source, av.open("cut.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.pts, packet.dts = (
                tick - 3 * packet.duration for tick in (packet.pts, packet.dts)
            )
            packet.stream = stream
            target.mux(packet)
    video = videos.Video(tmp_path / "cut.mp4")
    assert list(map(datasets.step_shown, video.read(range(len(video))))) == STEPS[3:]


def test_irasim_follows_the_same_rule(tmp_path):
    root = datasets.irasim(tmp_path / "bridge", DATA)
    timed_video(root / "videos/train/0/rgb.mp4", FRAMES[:12], np.cumsum([60, 170, 100] * 4))
    timed_video(root / "videos/train/1/rgb.mp4", FRAMES[:10], np.arange(10) * 100, "matroska")
    dataset = calib.open_dataset(root)
    assert frames_shown(dataset, 0, "0") == STEPS
    with pytest.raises(CalibError, match="10 frames for 12 steps"):
        dataset.images(1, [0], "0")
    edit_json(root / "annotation/train/1.json", videos=["videos/train/2/rgb.mp4"])
    with pytest.raises(CalibError, match="all claim the frames"):
        calib.open_dataset(root)
    assert len(calib.open_dataset(root, on_error="skip").episodes) == 1
