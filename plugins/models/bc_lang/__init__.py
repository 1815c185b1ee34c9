"""Keyframe transitions as PerAct's baselines store them: an observation, and the next pose."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.options import Options
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signals
from calib.contracts.model import Embedder, Feed, Inputs, Model, Moment
from calib.contracts.sample import Sample
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.processing.rotations import canonical_quaternion
from calib.processing.text import Vocabulary

_FINGER_TRAVEL = 0.04
_CLIP_CONTEXT = 77
_OPEN_CLIP_CONFIG = "open_clip_config.json"


class BcLangOptions(Options):
    locations = frozenset({"text_encoder"})

    episode_length: Annotated[int, Field(ge=2)] = 25
    text_encoder: str | None = "timm/resnet50_clip.openai"


class BcLang(Model):
    options: BcLangOptions
    content = "arrays"

    def __init__(self, options: BcLangOptions) -> None:
        super().__init__(options)
        self.vocabulary = None
        if options.text_encoder is not None:
            self.checkpoint = Checkpoint(options.text_encoder, key="model.text_encoder")
            self.vocabulary = Vocabulary(self.checkpoint)
            is_open_clip = self.checkpoint.has(_OPEN_CLIP_CONFIG)
            self._clip = (
                self.checkpoint.json(_OPEN_CLIP_CONFIG)
                if is_open_clip
                else self.checkpoint.config(
                    "bc_lang's model.text_encoder", "clip", "clip_text_model"
                )
            )

    def feed(self, dataset: Dataset) -> Feed:
        return BcLangFeed(dataset, self.vocabulary, self.options.episode_length)

    def embedded_bytes(self, sample: Sample, itemsize: int) -> int:
        return sum(array.size for key, array in sample.items() if key.endswith("point_cloud"))

    def embedder(self, runtime: Runtime) -> Embedder:
        encoder = None
        if self.checkpoint:
            from calib.plugins.models.bc_lang.clip import TextEncoder

            encoder = TextEncoder(self.checkpoint, self._clip, runtime.device)

        def embed(inputs: Inputs) -> Sample:
            sample = {"lang_goal_emb": encoder(inputs.sample["lang_goal_ids"])} if encoder else {}
            for camera, picture in zip(inputs.cameras, inputs.pictures, strict=True):
                when = "final_" if f"{camera}_rgb" in sample else ""
                sample[f"{when}{camera}_rgb"] = picture.transpose(2, 0, 1)
            return sample

        return lambda batch: [embed(inputs) for inputs in batch]


class BcLangFeed(Feed):
    """With two arms, `actions` and `low_dim_state` hold the right arm's values, then the left's."""

    uses_targets = True

    def __init__(
        self, dataset: Dataset, vocabulary: Vocabulary | None, episode_length: int
    ) -> None:
        with_depth = [
            camera for camera in dataset.cameras if dataset.depth(0, 0, camera) is not None
        ]
        example = dataset.example()
        if not with_depth or example.fingers is None or example.pose is None:
            raise CalibError(
                f"bc_lang needs depth, camera matrices, poses and finger positions, and "
                f"{dataset.name} lacks some of them. Use RLBench demos with their depth images: "
                "calib model=bc_lang dataset=rlbench dataset.path=FOLDER"
            )
        if dataset.options.cameras and with_depth != dataset.cameras:
            raise CalibError(
                f"Only {', '.join(with_depth)} recorded depth. Keep to those in dataset.cameras."
            )
        super().__init__(dataset, {camera: camera for camera in with_depth})
        self._vocabulary, self._episode_length = vocabulary, episode_length
        self.needs_instruction = vocabulary is not None
        self.layout = {
            "cameras": with_depth,
            "arms": example.pose.shape[1],
            "episode_length": episode_length,
            "text_encoder": vocabulary is not None,
        }

    def review(self, picks: Sequence[Pick]) -> None:
        if any(pick.target_step is None for pick in picks):
            raise CalibError("bc_lang needs picks that lead to a keyframe. Use sampler=keyframe.")

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        return [
            (camera, step) for step in _observed(moment.pick).values() for camera in self.cameras
        ]

    def prepare(self, moment: Moment) -> Sample:
        pick, signals = moment.pick, moment.signals
        assert pick.target_step is not None and pick.chain_position is not None
        sample = {
            "actions": next_pose(signals, signals.row(pick.target_step)),
            "reward": np.array(pick.terminal, np.float32),
            "terminal": np.array(pick.terminal, bool),
        }
        for position, (when, step) in enumerate(_observed(pick).items(), pick.chain_position):
            observation = {"low_dim_state": self._state(signals, signals.row(step), position)}
            for camera in self.cameras:
                observation |= self._geometry(pick.episode, step, camera)
            sample |= {when + key: value for key, value in observation.items()}
        if self._vocabulary:
            ids = self._vocabulary.encode(moment.task, special=True)
            if len(ids) > _CLIP_CONTEXT:
                warn(f"An instruction exceeds CLIP's {_CLIP_CONTEXT} tokens, and is truncated.")
            sample["lang_goal_ids"] = np.append(ids[:-1][: _CLIP_CONTEXT - 1], ids[-1])
        return sample

    def _state(self, signals: Signals, row: int, position: int) -> Array:
        assert signals.gripper is not None and signals.fingers is not None
        time = (1 - position / (self._episode_length - 1)) * 2 - 1
        arms = zip(signals.gripper[row], signals.fingers[row].clip(0, _FINGER_TRAVEL), strict=True)
        return np.array(
            [[gripper, *fingers, time] for gripper, fingers in arms], np.float32
        ).ravel()

    def _geometry(self, episode: int, step: int, camera: str) -> Sample:
        depth = self.dataset.depth(episode, step, camera)
        matrices = self.dataset.camera_matrices(episode, step, camera)
        if depth is None or matrices is None:
            origin = self.dataset.episodes[episode].origin
            raise CalibError(
                f"{origin} has no depth for {camera}. Leave it out of dataset.cameras."
            )
        return {
            f"{camera}_point_cloud": point_cloud(depth, *matrices),
            f"{camera}_camera_intrinsics": matrices[0],
            f"{camera}_camera_extrinsics": matrices[1],
        }


def _observed(pick: Pick) -> dict[str, int]:
    """The step of each observation, by its keys' prefix. A chain's last pick also holds its end."""
    ends = pick.terminal and pick.target_step is not None
    return {"": pick.step} | ({"final_": pick.target_step or 0} if ends else {})


def next_pose(signals: Signals, row: int) -> Array:
    assert signals.pose is not None and signals.gripper is not None
    arms = zip(signals.pose[row], signals.gripper[row], strict=True)
    values = [[*pose[:3], *canonical_quaternion(pose[3:]), gripper] for pose, gripper in arms]
    return np.array(values, np.float32).ravel()


def point_cloud(depth: Array, intrinsics: Array, extrinsics: Array) -> Array:
    """[3, H, W] in the world frame. Pixels have no half-pixel offset, as in RLBench."""
    rows, columns = np.indices(depth.shape)
    pixels = np.stack([columns, rows, np.ones_like(rows)]) * depth
    points = np.einsum("ij,jhw->ihw", extrinsics[:3, :3] @ np.linalg.inv(intrinsics), pixels)
    return np.asarray(points + extrinsics[:3, 3, None, None], np.float32)
