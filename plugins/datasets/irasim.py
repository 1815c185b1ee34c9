"""Bridge and RT-1 as IRASim lays them out: one JSON annotation and its videos per episode."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.contracts.checks import parsing
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.documents import read_json, read_text
from calib.files.fingerprints import fingerprint
from calib.files.source import Source
from calib.plugins.datasets.columns import first_present, in_number_order, joined, require_keys
from calib.plugins.datasets.pickles import load_pickle, numbers
from calib.plugins.datasets.video import Video

_TIMED = ("state", "states", "actions", "action")
_TRAVEL = "continuous_gripper_state"


class IRASim(Dataset):
    """An episode's address is its annotation, then its videos. A camera is named by its number."""

    fetches_lazily = True

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        names = _annotations(self.source)
        if not names:
            raise CalibError(
                f"{self.source.label} has no annotation/<split>/<n>.json. "
                "Point dataset.path at the folder that holds annotation/ and videos/."
            )
        if not any(map(self._may_be_an_episode, names)):
            raise CalibError(
                f"The annotations of {self.source.label} have no states, actions or videos, so it "
                "is not in IRASim's layout. docs/datasets.md shows what each format holds."
            )
        self.split_names = sorted({name.split("/")[1] for name in names})
        self.split = self.choose_split(self.split_names)
        # The names stay sorted as text, with 10.json before 2.json, which is Cosmos's order.
        self._names = [name for name in names if name.split("/")[1] == self.split]
        self._videos: Recent[Video] = Recent(6)

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_annotations(source))

    def files(self) -> list[Path]:
        local = self.source.commit is None
        videos = [n for n in self.source.walk("videos") if local and n.endswith(".mp4")]
        others = set(self.split_names) - {self.split}
        own = [name for name in videos if name.split("/")[1] not in others]
        texts = [name for name in map(_embedding_name, self._names) if self.source.has(name)]
        return [self.source.path(name) for name in (*self._names, *own, *texts)]

    def episode_files(self, episode: Episode) -> list[Path]:
        names = (*map(str, episode.address), _embedding_name(episode.origin))
        return [self.source.path(name) for name in names if name and self.source.has(name)]

    def scan(self) -> Index:
        index, found = Index(), []
        motions: dict[int | str, dict[str, str]] = defaultdict(dict)
        for name in self.with_progress(self._names, "episode"):
            with self.tolerating(index.damaged), self.reading(name):
                annotation = read_json(self.source.path(name))
                if episode := self._episode(name, annotation, index):
                    found.append(episode)
                    motion = fingerprint(_timed(annotation))
                    for video in filter(None, episode.address[1:]):
                        motions[video].setdefault(motion, name)
        for episode in found:
            with self.tolerating(index.damaged), self.reading(episode.origin):
                # Two annotations may share a video only if their motion is the same.
                for video in filter(lambda video: len(motions[video]) > 1, episode.address[1:]):
                    claimants = shortlist(motions[video].values())
                    raise DamagedDataError(f"{claimants} all claim the frames of {video}.")
                index.episodes.append(episode)
        cameras = max((len(episode.address) - 1 for episode in index.episodes), default=0)
        index.cameras = [str(number) for number in range(cameras)]
        return index

    def _may_be_an_episode(self, name: str) -> bool:
        try:
            document = json.loads(read_text(self.source.path(name)))
        except (DamagedDataError, ValueError, RecursionError):
            return True  # Indexing says what is wrong with it.
        keys = (*_TIMED, "video_path", "texts")
        return isinstance(document, dict) and (not document or any(key in document for key in keys))

    def _episode(self, name: str, annotation: Mapping[str, Any], index: Index) -> Episode | None:
        videos, length = _video_names(annotation), len(_timed(annotation))
        present = [video if self.source.has(video) else "" for video in videos]
        wanted = self.options.named_cameras or ["0"]
        if absent := [v for n, v in enumerate(videos) if str(n) in wanted and not present[n]]:
            index.missing.append(f"{absent[0]} of {name}")
            return None
        if index.fps is None and any(present):
            index.fps = Video(self.source.path(max(present))).fps
            if _TRAVEL in annotation:
                index.convention = "irasim"
            elif "observation.state.gripper_position" in annotation:
                index.convention = "droid"
        texts = annotation.get("texts") or [""]
        if not isinstance(texts, list) or not isinstance(texts[0], str):
            raise DamagedDataError("`texts` should be a list of strings.")
        return Episode(texts[0], length, name, (name, *present))

    def read_signals(self, episode: Episode) -> Signals:
        annotation = read_json(self.source.path(str(episode.address[0])))

        def signal(option: str, given: Sequence[str] | None) -> Array | None:
            usual = first_present([[option], [f"{option}s"]], annotation)
            keys = require_keys(given or usual, annotation, option)
            return joined([_numbers(annotation, key) for key in keys if annotation[key]])

        state, action = signal("state", self.options.state), signal("action", self.options.action)
        if action is not None and len(action) == episode.length - 1 > 0:
            # No action follows the last frame. Its row holds still and keeps the gripper.
            action = np.vstack([action, action[-1] * (np.arange(action.shape[1]) == 6)])
        travel = annotation.get(_TRAVEL)
        return Signals(
            np.arange(episode.length),
            [episode.task] * episode.length,
            state,
            action,
            gripper_travel=None if travel is None else _numbers(annotation, _TRAVEL).reshape(-1, 1),
        )

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        name = dict(enumerate(episode.address[1:])).get(int(camera))
        if not name:
            raise DamagedDataError("its video is missing.")
        video = self._videos.get(name, lambda: Video(self.source.path(str(name))))
        if len(video) != episode.length:
            raise DamagedDataError(f"{name} has {len(video)} frames for {episode.length} steps.")
        return video.read(steps)

    def text_embedding(self, episode: int) -> Array:
        name = _embedding_name(self.episodes[episode].origin)
        with self.reading(name):
            if not self.source.has(name):
                raise DamagedDataError("it is missing, and model.text_embedding=true needs it.")
            stored = load_pickle(self.source.path(name))
            with parsing("the pickle"):
                return numbers(stored[0] if isinstance(stored, list) else stored)


def _annotations(source: Source) -> list[str]:
    names = source.walk("annotation", depth=2)
    return [name for name in names if name.endswith(".json") and name.count("/") == 2]


def _embedding_name(annotation: str) -> str:
    return annotation.removesuffix(".json") + ".pickle"


def _timed(annotation: Mapping[str, Any]) -> list[Any]:
    """The list that has a row for each frame."""
    rows = next((annotation[key] for key in _TIMED if key in annotation), None)
    if not isinstance(rows, list):
        raise DamagedDataError("it has no list of states or actions.")
    return rows


def _numbers(annotation: Mapping[str, Any], key: str) -> Array:
    try:
        return np.atleast_1d(np.array(annotation[key], float))
    except (TypeError, ValueError, OverflowError):
        raise DamagedDataError(f"`{key}` should be rows of numbers, of one length.") from None


def _video_names(annotation: Mapping[str, Any]) -> list[str]:
    videos = annotation.get("videos") or ([annotation] if "video_path" in annotation else [])
    if isinstance(videos, Mapping):
        videos = [videos[key] for key in in_number_order(videos)]
    listed = videos if isinstance(videos, list) else [None]
    names = [video.get("video_path") if isinstance(video, Mapping) else video for video in listed]
    if not all(isinstance(name, str) for name in names):
        raise DamagedDataError("`videos` should be a list of objects with a `video_path`.")
    return list(map(str, names))
