"""A drawn tabletop on which a gripper moves a block, recorded in LIBERO's layout."""

import numpy as np
from PIL import Image, ImageDraw

from calib.files.arrays import Array
from calib.plugins.datasets.rlds.writer import Steps

_BLOCKS = {"red": "#d23c32", "green": "#3ca050", "blue": "#3264c8"}
_PLACES = {"plate": "#f4f2ec", "bowl": "#e8b830"}
TASKS = (("red", "plate"), ("green", "bowl"), ("blue", "plate"), ("red", "bowl"))
_SIDE = 224
_LIFT = 0.2


def demonstration(seed: int) -> Steps:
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
