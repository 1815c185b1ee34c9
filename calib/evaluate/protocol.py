"""How a policy is put to a simulator: which episodes, which cameras, how many actions at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.metadata import version
from typing import Any

import numpy as np

from calib.base.errors import CalibError, shortlist, suggest
from calib.contracts.cameras import find_camera, short_name
from calib.contracts.grippers import require_fitting_gripper
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor, absence_advice, missing_cameras
from calib.contracts.simulator import Environment, Simulator
from calib.files.arrays import Array
from calib.files.code import fingerprint_code

_GREY = 128
_RECORDED_ELSEWHERE = ("tasks", "instructions", "episodes", "first_seed", "model_options")
"""The options that an episode's `EpisodeStart` or the policy's identity stands for."""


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
