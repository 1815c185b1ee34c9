"""Meta-World's 50 tasks for a Sawyer arm: the hand's position and opening in, the same out."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import Field, PositiveFloat

from calib.base.errors import CalibError, import_extra
from calib.base.paths import user_path
from calib.contracts.simulator import Environment, Simulator, SimulatorOptions
from calib.files.arrays import Array
from calib.files.documents import read_json
from calib.plugins.simulators.rendering import Renderer, backend, import_mujoco

Fixed = Literal["topview", "corner", "corner2", "corner3", "corner4", "behindGripper", "gripperPOV"]
Point = tuple[float, float, float]

_INSTRUCTIONS = {
    "button-press-topdown-v3": "Press the button from above",
    "drawer-open-v3": "Pull the drawer open",
    "window-open-v3": "Slide the window open",
    "push-v3": "Push the puck to the goal",
}


class MetaWorldOptions(SimulatorOptions):
    locations = frozenset({"instructions_file"})

    instructions_file: str | None = None
    camera: Literal["free"] | Fixed = "free"
    camera_name: str = "top"
    image_size: Annotated[int, Field(gt=0, le=2048)] = 128
    shadows: bool = False
    lookat: Point = (0, 0.76, 0.1)
    distance: PositiveFloat = 0.8
    azimuth: float = 160
    elevation: float = -45
    corner2: Literal["metaworld", "lerobot"] = "metaworld"
    refresh_on_reset: bool = True


class MetaWorld(Simulator):
    options: MetaWorldOptions
    state_width = action_width = 4
    packages = ("metaworld", "mujoco")

    def __init__(self, options: MetaWorldOptions) -> None:
        super().__init__(options)
        import_mujoco("metaworld")
        listing = import_extra("metaworld.env_dict", "metaworld", "simulator=metaworld")
        self._classes = listing.ALL_V3_ENVIRONMENTS
        self.cameras = list(dict.fromkeys([options.camera_name, *get_args(Fixed)]))
        self._renderers: dict[str, Renderer] = {}
        self._open: Counter[str] = Counter()

    def tasks(self) -> Mapping[str, str | None]:
        file = self.options.instructions_file
        known = _read_instructions(user_path(file)) if file else _INSTRUCTIONS
        return {task: known.get(task) for task in (*_INSTRUCTIONS, *self._classes)}

    def describe(self) -> dict[str, str]:
        return {"renderer": backend()}

    def open(self, task: str) -> Environment:
        world = self._classes[task]()
        if task not in self._renderers:
            size, shadows = self.options.image_size, self.options.shadows
            self._renderers[task] = Renderer(world.model, size, shadows)
        self._open[task] += 1
        return MetaWorldEnvironment(
            world, self._renderers[task], self.options, lambda: self._release(task)
        )

    def _release(self, task: str) -> None:
        self._open[task] -= 1
        if not self._open[task]:
            self._renderers.pop(task).close()


def _read_instructions(path: Path) -> dict[str, str]:
    document = read_json(path)
    found = document.get("TASK_DESCRIPTIONS", document)
    if not (isinstance(found, dict) and all(isinstance(text, str) for text in found.values())):
        raise CalibError(
            f"{path} lists no instructions. Give simulator.instructions_file a JSON object from "
            "task to text, or LeRobot's envs/metaworld_config.json."
        )
    return found


class MetaWorldEnvironment(Environment):
    def __init__(
        self,
        world: Any,
        renderer: Renderer,
        options: MetaWorldOptions,
        release: Callable[[], None],
    ) -> None:
        self._world, self._renderer, self._options = world, renderer, options
        self._release = release
        # Meta-World has no public way to draw an episode's objects from a seed.
        world._set_task_called = world.seeded_rand_vec = True
        world._freeze_rand_vec = False
        world.max_path_length = options.max_steps
        if options.corner2 == "lerobot":
            world.model.camera("corner2").pos = (0.75, 0.075, 0.7)
        self._as_built = world.model.body_pos.copy(), world.model.site_pos.copy()

    def reset(self, seed: int) -> None:
        import mujoco

        world = self._world
        # A reset reads some positions before it sets them, and so would recall the last episode.
        world.model.body_pos, world.model.site_pos = self._as_built
        mujoco.mj_resetData(world.model, world.data)
        mujoco.mj_forward(world.model, world.data)
        world.seed(seed)  # `reset` ignores its own seed.
        self._observation, _ = world.reset()
        if self._options.refresh_on_reset:
            mujoco.mj_forward(world.model, world.data)
            self._observation = world._get_obs()

    def image(self, camera: str) -> Array:
        import mujoco

        options, model = self._options, self._world.model
        name = options.camera if camera == options.camera_name else camera
        view = mujoco.MjvCamera()
        if name == "free":
            view.lookat, view.distance = options.lookat, options.distance
            view.azimuth, view.elevation = options.azimuth, options.elevation
        else:
            view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id
        image = self._renderer.draw(model, self._world.data, view)
        turned = name == "corner2" and options.corner2 == "lerobot"
        return image[::-1, ::-1].copy() if turned else image

    def state(self) -> Array:
        return np.array(self._observation[:4], np.float32)

    def step(self, action: Array) -> bool:
        self._observation, *_, report = self._world.step(np.clip(action, -1, 1))
        return bool(report["success"])

    def close(self) -> None:
        self._release()
