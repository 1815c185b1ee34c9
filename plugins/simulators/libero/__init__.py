"""LIBERO's five suites for a Panda arm: two cameras and its pose in, a change of pose out."""

from collections.abc import Mapping
from pathlib import Path

from calib.base.errors import CalibError
from calib.contracts.conventions import CONVENTIONS
from calib.contracts.simulator import Environment, Simulator
from calib.files.checksums import fingerprint_contents
from calib.files.source import Folder
from calib.plugins.simulators.libero.options import LiberoOptions
from calib.plugins.simulators.libero.package import find_assets, import_libero
from calib.plugins.simulators.libero.world import CAMERAS, Task, World
from calib.plugins.simulators.rendering import backend

_INITIAL_STATES = 50


class Libero(Simulator):
    options: LiberoOptions
    cameras = tuple(CAMERAS)
    state_width, action_width = 8, 7
    packages = ("hf-libero", "robosuite", "mujoco")
    gripper_advice = "If its gripper runs from 0 to 1 with 1 open, add simulator.gripper=openx."

    def __init__(self, options: LiberoOptions) -> None:
        super().__init__(options)
        if options.initial_states and options.first_seed + options.episodes > _INITIAL_STATES:
            raise CalibError(
                f"A LIBERO task has {_INITIAL_STATES} initial states, and a seed is the number of "
                f"one. Keep simulator.first_seed plus simulator.episodes within {_INITIAL_STATES}."
            )
        # With gripper=openx the world converts, so no policy may do so as well.
        self.convention = CONVENTIONS["libero"] if options.gripper == "auto" else None
        self._package = import_libero()
        self._listed = self._package.benchmark.task_maps[options.suite]
        self._assets = find_assets(options.assets)
        self._tasks: dict[str, Task] = {}

    def tasks(self) -> Mapping[str, str | None]:
        return {name: task.language for name, task in self._listed.items()}

    def describe(self) -> dict[str, str]:
        files = [self._assets / name for name in Folder(self._assets).walk()]
        return {"renderer": backend(), "assets": fingerprint_contents(files)}

    def open(self, task: str) -> Environment:
        import torch

        if task not in self._tasks:
            root, listed = Path(self._package.__path__[0]), self._listed[task]
            definition = root / "bddl_files" / listed.problem_folder / listed.bddl_file
            states = root / "init_files" / listed.problem_folder / listed.init_states_file
            # A pickle, but one of the installed package, whose code runs anyway.
            self._tasks[task] = Task(
                definition, self._assets, torch.load(states, weights_only=False)
            )
        return World(self._tasks[task], self.options)
