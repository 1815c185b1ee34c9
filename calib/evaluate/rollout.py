"""A policy's episodes in a simulator: which ones, with which cameras, and step by step."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.metadata import version
from io import BytesIO
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from calib.base.errors import CalibError, shortlist, suggest
from calib.contracts.cameras import find_camera, short_name
from calib.contracts.grippers import require_fitting_gripper
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor, absence_advice, missing_cameras
from calib.contracts.simulator import Environment, Simulator
from calib.evaluate.success import Outcome
from calib.files.arrays import Array
from calib.files.code import fingerprint_code

_GREY = 128
_RECORDED_ELSEWHERE = ("tasks", "instructions", "episodes", "first_seed", "model_options")
"""The options that an episode's `EpisodeStart` or the policy's identity stands for."""
_SIDE = 160
_MOST_FRAMES = 60
_PLAYING_MS, _RESTING_MS = 4000, 1000


@dataclass(frozen=True)
class EpisodeStart:
    """An episode before it is played."""

    task: str
    seed: int
    instruction: str


def list_starts(simulator: Simulator) -> list[EpisodeStart]:
    options = simulator.options
    seeds = range(options.first_seed, options.first_seed + options.episodes)
    return [
        EpisodeStart(task, seed, text) for task, text in _tasks(simulator).items() for seed in seeds
    ]


def _tasks(simulator: Simulator) -> dict[str, str]:
    known, given = simulator.tasks(), simulator.options.instructions or {}
    for task in given:
        if task not in known:
            raise CalibError(
                f"simulator.instructions names no task: '{task}'. {suggest(task, known)}"
            )
    texts = {task: given.get(task, text) or "" for task, text in known.items()}
    chosen = [task for task in known if texts[task].strip()] or list(known)
    if patterns := simulator.options.tasks:
        chosen = []
        for pattern in patterns:
            if not (
                found := [task for task in known if pattern == task or fnmatchcase(task, pattern)]
            ):
                raise CalibError(
                    f"The simulator has no task '{pattern}'. {suggest(pattern, known)}"
                )
            chosen += found
    if wordless := [task for task in chosen if not texts[task].strip()]:
        raise CalibError(
            f"There is no instruction for {shortlist(wordless)}. Give the words that the policy "
            f"was trained on: \"++simulator.instructions={{{wordless[0]}: 'TEXT'}}\"."
        )
    return {task: texts[task] for task in chosen}


def _named(name: str, cameras: Sequence[str], owner: str) -> str:
    if camera := find_camera(name, cameras):
        return camera
    hint = suggest(name, cameras)
    raise CalibError(
        f"simulator.cameras names '{name}', but the {owner} has no such camera. {hint}"
    )


class Protocol:
    """Building one checks that the policy fits the simulator. It loads no weights."""

    def __init__(
        self, simulator: Simulator, processor: Processor, seed: int, stated: int | None
    ) -> None:
        """`stated` is how many actions of a chunk the checkpoint says to execute."""
        self.simulator, self.processor, self.seed = simulator, processor, seed
        self.cameras = self._match_cameras()
        """The simulator's camera for each of the policy's."""
        asked = simulator.options.actions_per_chunk
        if asked == "checkpoint":
            asked = stated and min(stated, processor.chunk)
        self.actions_per_chunk = asked or processor.chunk
        if self.actions_per_chunk > processor.chunk:
            raise CalibError(
                f"simulator.actions_per_chunk={self.actions_per_chunk}, but the policy predicts "
                f"only {processor.chunk} at a time. Lower it, or set it to null."
            )
        for what, takes, has in (
            ("state", processor.state_width, simulator.state_width),
            ("action", processor.action_width, simulator.action_width),
        ):
            if takes and takes != has:
                raise CalibError(
                    f"The policy's {what} has {takes} values, and the simulator's has {has}. "
                    "Use a policy that was trained for this robot, or another simulator."
                )
        if simulator.convention:
            require_fitting_gripper(processor, simulator.convention, simulator.gripper_advice)

    def _match_cameras(self) -> dict[str, str]:
        processor, offered = self.processor, self.simulator.cameras
        # Each of the policy's cameras goes by its own name, and by any that the checkpoint renames.
        names = {**processor.aliases, **{key: key for key in processor.cameras}}
        found = {
            key: camera for name, key in names.items() if (camera := find_camera(name, offered))
        }
        for name, camera in (self.simulator.options.cameras or {}).items():
            key = names[_named(name, list(names), "policy")]
            if key in processor.absent_cameras:
                raise CalibError(
                    f"Both simulator.cameras and model.absent_cameras name '{name}'. Keep one."
                )
            found[key] = _named(camera, offered, "simulator")
        if missing := missing_cameras(processor, found):
            raise CalibError(
                f"The policy takes {shortlist(missing)}, and the simulator's cameras are "
                f"{shortlist(offered, 10)}. Say which is which, as in "
                f"'simulator.cameras={{{short_name(missing[0])}:{offered[0]}}}'."
                + absence_advice(processor, missing)
            )
        return {key: found[key] for key in processor.present_cameras if key in found}

    def look(self, environment: Environment) -> dict[str, Array]:
        """The picture of each of the simulator's cameras that is in use."""
        return {
            camera: environment.image(camera) for camera in dict.fromkeys(self.cameras.values())
        }

    def observation(
        self, images: Mapping[str, Array], state: Array, start: EpisodeStart
    ) -> Observation:
        if self.simulator.options.blank_images:
            images = {camera: np.full_like(image, _GREY) for camera, image in images.items()}
        return Observation(
            images={key: images[camera] for key, camera in self.cameras.items()},
            state=state if self.processor.state_width else None,
            task=start.instruction,
        )

    def commands(self, chunk: Array) -> Array:
        """The part of a chunk that is executed, as the simulator takes it."""
        actions, convention = chunk[: self.actions_per_chunk], self.simulator.convention
        return self.processor.commands(actions, convention) if convention else actions

    def describe(self) -> dict[str, Any]:
        """All that decides an episode, but for the policy and the episode's `EpisodeStart`."""
        simulator, plugin = self.simulator, type(self.simulator)
        options = simulator.options.identity()
        return {
            "simulator": f"{plugin.__module__}:{plugin.__qualname__}",
            "source": fingerprint_code(plugin),
            **{key: value for key, value in options.items() if key not in _RECORDED_ELSEWHERE},
            "cameras": self.cameras,
            "actions_per_chunk": self.actions_per_chunk,
            "convention": simulator.convention and simulator.convention.name,
            "seed": self.seed,
            "versions": {package: version(package) for package in simulator.packages},
            **simulator.describe(),
        }


class Rollout:
    """An episode under way."""

    def __init__(self, protocol: Protocol, start: EpisodeStart, environment: Environment) -> None:
        self.start, self.environment, self._protocol = start, environment, protocol
        self._max_steps = protocol.simulator.options.max_steps
        self._generator = torch.Generator().manual_seed(start.seed + protocol.seed)
        self._steps = 0
        self._offsets = list(protocol.processor.frame_offsets)
        self._seen: dict[int, dict[str, Array]] = {}
        """The pictures of each step that a history may still need."""
        self.film = Film(self._max_steps)
        environment.reset(start.seed)

    def observe(self) -> Observation:
        images = self._protocol.look(self.environment)
        self.film.add(self._steps, images.values())
        if self._offsets != [0]:
            images = self._with_history(images)
        return self._protocol.observation(images, self.environment.state(), self.start)

    def noise(self) -> Array | None:
        shape = self._protocol.processor.noise_shape
        return torch.randn(shape, generator=self._generator).numpy() if shape else None

    def execute(self, chunk: Array) -> Outcome | None:
        """The outcome, if the episode ends within this chunk."""
        for action in self._protocol.commands(chunk):
            success = bool(self.environment.step(action))
            self._steps += 1
            if success or self._steps == self._max_steps:
                return self._end(success)
            period = self._protocol.actions_per_chunk
            if any(offset and (self._steps - offset) % period == 0 for offset in self._offsets):
                self._seen[self._steps] = self._protocol.look(self.environment)
        return None

    def _with_history(self, now: dict[str, Array]) -> dict[str, Array]:
        """The first frame stands for the steps before the episode, as it does in training."""
        steps = [max(0, self._steps + offset) for offset in self._offsets]
        self._seen = {step: seen for step, seen in self._seen.items() if step >= min(steps)}
        self._seen[self._steps] = now
        return {camera: np.stack([self._seen[step][camera] for step in steps]) for camera in now}

    def _end(self, success: bool) -> Outcome:
        self.film.add(self._steps, self._protocol.look(self.environment).values(), last=True)
        return Outcome(self.start.task, self.start.seed, success, self._steps)


class Film:
    """An episode as a small looping picture. All of one step limit play equally long."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._frames: dict[int, Image.Image] = {}

    def add(self, step: int, images: Iterable[Array], *, last: bool = False) -> None:
        if self._frames and not last and step - max(self._frames) < self._max_steps / _MOST_FRAMES:
            return
        pictures = [Image.fromarray(image) for image in images]
        side = min(_SIDE, max(max(picture.size) for picture in pictures))
        views = [np.asarray(ImageOps.pad(picture, (side, side))) for picture in pictures]
        self._frames[step] = Image.fromarray(np.hstack(views))

    def encoded(self) -> str:
        """An animated WebP image, as a data URL."""
        starts = [step * _PLAYING_MS // self._max_steps for step in self._frames]
        durations = [end - start for start, end in pairwise([*starts, _PLAYING_MS + _RESTING_MS])]
        first, *rest = self._frames.values()
        file = BytesIO()
        first.save(file, "WEBP", save_all=True, append_images=rest, duration=durations, quality=70)
        return f"data:image/webp;base64,{b64encode(file.getvalue()).decode()}"
