"""A synthetic dataset that needs no download. It is real RLDS, read by the ordinary reader."""

import shutil

import filelock
import numpy as np
from PIL import Image, ImageDraw

from calib.base.errors import CalibError
from calib.base.notices import log, warn
from calib.contracts.episodes import Index
from calib.files.arrays import Array
from calib.files.cache import cache_folder
from calib.files.source import Folder, Source
from calib.plugins.datasets.rlds import RLDS
from calib.plugins.datasets.rlds.writer import Steps, write_rlds

_NAME = "demo_synthetic"
_VERSION = "1.0.0"  # Raise it when the scene changes, so that cached copies are not reused.
_EPISODES_PER_TASK = 5
_BLOCKS = {"red": "#d23c32", "green": "#3ca050", "blue": "#3264c8"}
_PLACES = {"plate": "#f4f2ec", "bowl": "#e8b830"}
TASKS = (("red", "plate"), ("green", "bowl"), ("blue", "plate"), ("red", "bowl"))
_SIDE = 224
_LIFT = 0.2


class Demo(RLDS):
    @staticmethod
    def recognises(source: Source) -> bool:
        return False

    def open_source(self) -> Source:
        if self.options.path is not None:
            raise CalibError(
                "The demo dataset has no path. To read your own data, add dataset=auto."
            )
        warn("The demo dataset is synthetic. Calibrate a real policy on its own demonstrations.")
        folder = cache_folder() / _NAME / _VERSION
        with filelock.FileLock(folder.with_name(".lock")):
            if not folder.is_dir():
                log.info("Generating the demo dataset in %s", folder)
                draft = folder.with_name(".partial")
                shutil.rmtree(draft, ignore_errors=True)
                episodes = [demonstration(seed) for seed in range(_EPISODES_PER_TASK * len(TASKS))]
                write_rlds(draft, _NAME, episodes, 4, "A synthetic pick-and-place scene.")
                draft.replace(folder)
        return Folder(folder)

    def scan(self) -> Index:
        index = super().scan()
        index.convention, index.fps = "libero", 10.0
        return index


def demonstration(seed: int) -> Steps:
    """An episode in LIBERO's layout, in which a gripper moves a block on a drawn tabletop."""
    random = np.random.default_rng(seed)
    block, place = TASKS[seed % len(TASKS)]
    spots = np.array([(-0.3, 0.1), (0.0, 0.15), (0.3, 0.1), (-0.2, -0.2), (0.2, -0.2)])
    spots = np.pad(
        random.permutation(spots) + random.uniform(-0.04, 0.04, (5, 2)), ((0, 0), (0, 1))
    )
    things = dict(zip([*_PLACES, *_BLOCKS], spots, strict=True))
    path, closed = _motion(random, things[block], things[place])
    main, wrist = [], []
    for position, holding in zip(path, closed, strict=True):
        things[block] = position if holding else things[block]
        main.append(_draw(things, position, holding, np.array([0, 0.1]), 0.5))
        zoom = 0.16 + position[2] / 2
        wrist.append(_draw(things, position, holding, _project(position), zoom))
    turn = np.cumsum(random.normal(0, 0.004, (len(path), 3)), axis=0)
    pose = np.hstack([path, turn + np.array([np.pi, 0, 0])])
    finger = np.where(closed, 0.015, 0.04)[:, None]
    motion = np.diff(pose, axis=0, append=pose[-1:]) * 8
    return {
        "observation/image": np.stack(main),
        "observation/wrist_image": np.stack(wrist),
        "observation/state": np.hstack([pose, finger, -finger]),
        "action": np.hstack([motion.clip(-1, 1), np.where(closed, 1.0, -1.0)[:, None]]),
        "language_instruction": [f"pick up the {block} block and put it on the {place}"]
        * len(path),
    }


def _motion(random: np.random.Generator, block: Array, place: Array) -> tuple[Array, Array]:
    """The gripper's position at each step, and whether it is closed."""
    up = np.array([0, 0, _LIFT])
    here = np.array([*random.uniform(-0.2, 0.2, 2), 1.5 * _LIFT])
    legs = [
        (block + up, 0),
        (block, 0),
        (block + up, 1),
        (place + up, 1),
        (place, 1),
        (place + up, 0),
    ]
    path, closed = [], []
    for goal, holding in legs:
        eased = (1 - np.cos(np.linspace(0, np.pi, random.integers(7, 11)))) / 2
        path += [here + (goal - here) * share for share in eased]
        closed += [bool(holding)] * len(eased)
        here = goal
    return np.array(path), np.array(closed)


def _project(point: Array) -> Array:
    return np.array([point[0], 0.7 * point[1] + point[2]])


def _draw(things: dict[str, Array], hand: Array, closed: bool, centre: Array, half: float) -> Array:
    image = Image.new("RGB", (_SIDE, _SIDE), "#b98f62")
    pen, scale = ImageDraw.Draw(image), _SIDE / (2 * half)

    def box(point: Array, left: float, top: float, right: float, bottom: float) -> list[float]:
        x, y = (_project(point) - centre) * (scale, -scale) + _SIDE / 2
        return [x + left * scale, y + top * scale, x + right * scale, y + bottom * scale]

    pen.rectangle(box(np.array([0, 0.45, 0]), -2, -2, 2, 0), "#cfd6dc")
    for plank in np.arange(-0.6, 0.45, 0.12):
        pen.rectangle(box(np.array([0, plank, 0]), -2, 0, 2, 0.003), "#a37a50")
    for name, point in things.items():
        if name in _PLACES:
            pen.ellipse(box(point, -0.09, -0.06, 0.09, 0.06), _PLACES[name], "#555")
        else:
            pen.rectangle(box(point, -0.03, -0.03, 0.03, 0.03), _BLOCKS[name], "#222")
    gap = 0.03 if closed else 0.055
    pen.rectangle(box(hand, -0.022, -2, 0.022, -0.07), "#e6e8ea", "#444")
    pen.rectangle(box(hand, -0.07, -0.085, 0.07, -0.055), "#3a3f45")
    for left in (-gap - 0.012, gap):
        pen.rectangle(box(hand, left, -0.06, left + 0.012, 0.02), "#3a3f45")
    return np.asarray(image)
