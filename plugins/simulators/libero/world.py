"""One copy of a LIBERO task, which plays each episode as upstream's sequential script would."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from calib.base.errors import CalibError, first_line
from calib.contracts.simulator import Environment
from calib.files.arrays import Array
from calib.plugins.simulators.libero.options import LiberoOptions
from calib.plugins.simulators.libero.package import ASSETS_ADVICE, use_assets
from calib.plugins.simulators.rendering import Renderer

CAMERAS = {
    "image": "agentview",
    "wrist_image": "robot0_eye_in_hand",
    "image2": "robot0_eye_in_hand",
}
"""LIBERO's cameras, by the names that training sets give them."""
_WAITING = np.array([0, 0, 0, 0, 0, 0, -1.0])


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
        use_assets(self._task.assets)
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
