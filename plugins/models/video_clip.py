"""Clips with the gripper's motion between their frames, for action-conditioned world models."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from calib.base.errors import CalibError
from calib.base.options import Options
from calib.base.runtime import Runtime
from calib.contracts.cameras import require_camera
from calib.contracts.conventions import Rotation
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Inputs, Model, Moment
from calib.contracts.sample import Sample
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.policy.needs import any_cameras, require_clock
from calib.processing.rotations import to_angles, to_matrix


class VideoClipOptions(Options):
    size: tuple[PositiveInt, PositiveInt] = (256, 320)
    normalize: bool = False
    accumulate: bool = False
    scale: tuple[float, float, float, float, float, float, float] = (20, 20, 20, 20, 20, 20, 1)
    camera: str | None = None
    text_embedding: bool = False


class VideoClip(Model):
    options: VideoClipOptions
    content = "arrays"

    def feed(self, dataset: Dataset) -> Feed:
        return VideoClipFeed(dataset, self.options)

    def embedded_bytes(self, sample: Sample, itemsize: int) -> int:
        values = 3 * (len(sample["actions"]) + 1) * math.prod(self.options.size)
        return values * (4 if self.options.normalize else 1)

    def embedder(self, runtime: Runtime) -> Embedder:
        def embed(batch: Sequence[Inputs]) -> list[Sample]:
            return [{"video": self.video(inputs.pictures)} for inputs in batch]

        return embed

    def video(self, frames: Sequence[Array]) -> Array:
        """[3, frames, height, width]. Levels are truncated, not rounded, as Cosmos does."""
        import torch

        clip = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).contiguous() / 255
        clip = torch.nn.functional.interpolate(
            clip, self.options.size, mode="bilinear", antialias=True
        )
        clip = clip.clamp(0, 1).transpose(0, 1).contiguous()
        return np.asarray(clip * 2 - 1 if self.options.normalize else (clip * 255).to(torch.uint8))


class VideoClipFeed(Feed):
    needs_instruction = False

    def __init__(self, dataset: Dataset, options: VideoClipOptions) -> None:
        cameras = list(any_cameras(dataset, most=1))
        if options.camera == "random":
            cameras = dataset.cameras
        elif options.camera is not None:
            cameras = [require_camera(options.camera, dataset.index.cameras)]
        super().__init__(dataset, {camera: camera for camera in cameras})
        convention, example = dataset.require_convention("video_clip"), dataset.example()
        if convention.rotation is None or example.pose is None or example.gripper is None:
            raise CalibError(
                f"video_clip needs the gripper's pose and opening, and {dataset.name} has none by "
                f"the convention {convention.name}. Check dataset.convention and dataset.state."
            )
        require_clock(dataset, "a clip's frame rate comes from")
        self._options, self._rotation = options, convention.rotation
        self.layout = options.model_dump(mode="json", exclude={"camera"})

    def review(self, picks: Sequence[Pick]) -> None:
        """A clip has as many frames as its pick has steps."""

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        camera = self._camera(moment)
        return [(camera, step) for step in moment.pick.steps]

    def prepare(self, moment: Moment) -> Sample:
        signals, rows = moment.signals, moment.rows
        assert signals.pose is not None and signals.gripper is not None and signals.time is not None
        closed = 1 - signals.gripper if signals.gripper_travel is None else signals.gripper_travel
        arms = [
            motions(
                signals.pose[rows, arm], closed[rows, arm], self._rotation, self._options.accumulate
            )
            for arm in range(signals.pose.shape[1])
        ]
        interval = (rows[-1] - rows[0]) / (len(rows) - 1) if len(rows) > 1 else 1
        rate = self.dataset.fps or 1 / float(np.diff(signals.time).mean())
        sample: Sample = {
            "actions": np.hstack([arm * self._options.scale for arm in arms]).astype(np.float32),
            "fps": np.array(rate / interval, np.float32),
            "camera": np.array(self.dataset.index.cameras.index(self._camera(moment)), np.int64),
        }
        if self._options.text_embedding:
            sample["text_embedding"] = self.dataset.text_embedding(moment.pick.episode)
        return sample

    def _camera(self, moment: Moment) -> str:
        return list(self.cameras)[moment.random("camera").integers(len(self.cameras))]


def motions(poses: Array, gripper: Array, rotation: Rotation, accumulate: bool) -> Array:
    """[frames - 1, 7]: each move and turn as seen from the pose before it, or from the first."""
    positions = poses[:, :3].astype(np.float64)
    matrices = [to_matrix(pose[3:], rotation) for pose in poses]
    rows = np.zeros((len(poses) - 1, 7))
    for frame in range(1, len(poses)):
        reference = 0 if accumulate else frame - 1
        inverse = matrices[reference].T
        move = inverse @ (positions[frame] - positions[reference])
        rows[frame - 1] = [*move, *to_angles(inverse @ matrices[frame]), gripper[frame]]
    return rows
