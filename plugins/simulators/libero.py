"""LIBERO's five suites for a Panda arm: two cameras and its pose in, a change of pose out."""

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from calib.base.errors import CalibError, first_line, import_extra
from calib.base.paths import user_path
from calib.contracts.conventions import CONVENTIONS
from calib.contracts.simulator import Environment, Simulator, SimulatorOptions
from calib.files.arrays import Array
from calib.files.cache import cache_folder
from calib.files.checksums import fingerprint_contents
from calib.files.publishing import written_whole
from calib.files.source import Folder
from calib.plugins.simulators.rendering import Renderer, backend, import_mujoco

Suite = Literal["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"]
Side = Annotated[int, Field(gt=0, le=2048)]
_INITIAL_STATES = 50
CAMERAS = {
    "image": "agentview",
    "wrist_image": "robot0_eye_in_hand",
    "image2": "robot0_eye_in_hand",
}
"""LIBERO's cameras, by the names that training sets give them."""
_WAITING = np.array([0, 0, 0, 0, 0, 0, -1.0])
ASSETS_ADVICE = (
    "Clone https://github.com/Lifelong-Robot-Learning/LIBERO, and give its folder as "
    "simulator.assets=FOLDER."
)
_CONFIG_VARIABLE = "LIBERO_CONFIG_PATH"


class LiberoOptions(SimulatorOptions):
    """The keys in which the published ways of evaluating in LIBERO differ."""

    locations = frozenset({"assets"})

    suite: Suite = "libero_spatial"
    assets: str | None = None
    suite_steps: dict[Suite, PositiveInt] = Field(default_factory=dict)
    initial_states: bool = True
    wait_steps: NonNegativeInt = 10
    scene_seed: Annotated[NonNegativeInt, Field(lt=2**30)] = 0
    reseed: bool = False
    image_size: Side = 256
    resize_to: Side | None = None
    gripper: Literal["auto", "openx"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _steps_of_the_suite(cls, values: dict[str, Any]) -> dict[str, Any]:
        limits = values.get("suite_steps")
        if values.get("max_steps") is not None or not isinstance(limits, dict):
            return values
        # An unknown suite gets any limit, so that the error names only the suite.
        limit = limits.get(str(values.get("suite")), max(limits.values(), default=None))
        return values | {"max_steps": limit}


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


@dataclass
class Task:
    """What all copies of a task share."""

    definition: Path
    assets: Path
    initial_states: Array
    generators: list[Any] = field(default_factory=list)
    """NumPy's global generator before each episode's reset, as far as that is known."""
    renderer: Renderer | None = None
    copies: int = 0


class World(Environment):
    """One copy of a task, which plays each episode as upstream's sequential script would."""

    def __init__(self, task: Task, options: LiberoOptions) -> None:
        from libero.libero.envs.env_wrapper import ControlEnv
        from robosuite.utils.observables import Observable, sensor

        self._task, self._options = task, options
        with self._building():
            # LIBERO's own cameras would draw at every step, and a policy looks once a chunk.
            self._control = ControlEnv(
                str(task.definition),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                ignore_done=True,
            )
        world = self._world = self._control.env
        self._samplers = list(world.object_property_initializers)
        model = world.sim.model._model
        self._renderer = task.renderer = task.renderer or Renderer(model, options.image_size, True)
        self._scenes = {camera: self._renderer.scene(model) for camera in CAMERAS.values()}
        task.copies += 1
        # As a sensor, it runs at the same instant within a step as LIBERO's cameras do.
        stage: Callable[..., int] = sensor("scene")(lambda obs_cache: self._stage())
        world.add_observable(Observable("scenes", stage, sampling_rate=world.control_freq))

    def reset(self, seed: int) -> None:
        options = self._options
        with self._building():
            if options.reseed:
                np.random.seed(options.scene_seed + seed)
                self._observation = self._rebuild(0)
            else:
                self._observation = self._rebuild_in_sequence(seed)
        if options.initial_states:
            self._observation = self._control.set_init_state(self._task.initial_states[seed])
        for _ in range(options.wait_steps):  # Objects start above the table, and fall.
            self._observation, *_ = self._control.step(_WAITING)

    def image(self, camera: str) -> Array:
        # LIBERO's frames are bottom up, and training sets turn them by 180 degrees: a mirror image.
        image = self._renderer.paint(self._scenes[CAMERAS[camera]])[:, ::-1].copy()
        if side := self._options.resize_to:
            image = np.array(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR))
        return image

    def state(self) -> Array:
        position, rotation, fingers = (
            self._observation[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        return np.concatenate([position, axis_angle(rotation), fingers])

    def step(self, action: Array) -> bool:
        command = action.astype(np.float64)
        if self._options.gripper == "openx":
            command[6] = -np.sign(2 * command[6] - 1)
        self._observation, _, is_done, _ = self._control.step(command)
        return bool(is_done)

    def close(self) -> None:
        self._control.close()
        self._task.copies -= 1
        if not self._task.copies:
            self._renderer.close()
            self._task.renderer = None

    def _rebuild_in_sequence(self, episode: int) -> Any:
        """An initial state leaves out the furniture, which each reset places at random. Upstream
        seeds once for a task, so an episode's furniture follows from all the resets before it."""
        generators = self._task.generators
        if not generators:
            np.random.seed(self._options.scene_seed)
            generators.append(np.random.get_state())
        for number in range(min(episode, len(generators) - 1), episode + 1):
            np.random.set_state(generators[number])
            observation = self._rebuild(number)
            generators[number + 1 : number + 2] = [np.random.get_state()]
        return observation

    def _rebuild(self, earlier_resets: int) -> Any:
        from robosuite.utils.errors import RandomizationError

        # LIBERO adds these again at every reset, and each of them draws a number.
        self._world.object_property_initializers = self._samplers * (1 + earlier_resets)
        while True:  # LIBERO's own `reset` would swallow every other error too, and Ctrl-C.
            with suppress(RandomizationError):
                return self._world.reset()

    def _stage(self) -> int:
        import mujoco

        model, data = self._world.sim.model._model, self._world.sim.data._data
        shown, view = mujoco.MjvOption(), mujoco.MjvCamera()
        shown.geomgroup[0] = 0  # This hides the shapes that serve only for collisions.
        for camera, scene in self._scenes.items():
            view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(camera).id
            mujoco.mjv_updateScene(
                model, data, shown, None, view, mujoco.mjtCatBit.mjCAT_ALL, scene
            )
        return 0

    @contextmanager
    def _building(self) -> Iterator[None]:
        # The package has no public way to be told where its assets are.
        vars(import_libero())["_assets_path_cache"] = str(self._task.assets)
        outer = np.random.get_state()
        try:
            yield
        except (ValueError, FileNotFoundError) as error:  # MuJoCo's, for a mesh or a texture.
            raise CalibError(
                f"LIBERO cannot build {self._task.definition.stem} from {self._task.assets}: "
                f"{first_line(error)} {ASSETS_ADVICE}"
            ) from error
        finally:
            np.random.set_state(outer)


def axis_angle(quaternion: Array) -> Array:
    """Convert a quaternion (x, y, z, w). As in the training sets, the angle runs up to 2π."""
    cosine = float(np.clip(quaternion[3], -1, 1))
    sine = math.sqrt(1 - cosine * cosine)
    return np.asarray(quaternion[:3] * 2 * math.acos(cosine) / sine) if sine else np.zeros(3)


@cache
def import_libero() -> ModuleType:
    """Import LIBERO without its questions, and without its files in the user's home."""
    import_mujoco("libero")
    with ExitStack() as restoring:
        if _CONFIG_VARIABLE not in os.environ:  # No path in it is used, but it must exist.
            with written_whole(config := cache_folder() / "libero/config.yaml") as draft:
                draft.write_text("{}")
            os.environ[_CONFIG_VARIABLE] = str(config.parent)
            restoring.callback(os.environ.pop, _CONFIG_VARIABLE)
        # robosuite asks for a file of private settings, which it does not need.
        restoring.callback(
            setattr, logger := logging.getLogger("robosuite_logs"), "disabled", False
        )
        logger.disabled = True
        for module in ("libero.libero.benchmark", "libero.libero.envs"):
            import_extra(module, "libero", "simulator=libero")
    return sys.modules["libero.libero"]


def find_assets(given: str | None) -> Path:
    """A folder of assets, a clone that has one, or else what the package downloads."""
    if given is None:
        with redirect_stdout(sys.stderr):
            folder = Path(import_libero().get_assets_path())
        problem = "LIBERO's assets could not be downloaded."
    else:
        folder = user_path(given)
        problem = f"simulator.assets={given} does not hold LIBERO's assets."
    for assets in (folder, folder / "assets", folder / "libero/libero/assets"):
        if all((assets / part).is_dir() for part in ("scenes", "articulated_objects")):
            return assets
    raise CalibError(f"{problem} {ASSETS_ADVICE}")
