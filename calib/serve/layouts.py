"""Finds a policy's images, state and prompt among the keys of a request."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from calib.base.errors import CalibError, shortlist, suggest
from calib.contracts.cameras import CameraRig, find_camera, short_name
from calib.contracts.observation import Observation, checked_frames
from calib.contracts.processor import Processor, missing_cameras
from calib.files.arrays import Array
from calib.serve.settings import ServeSettings
from calib.serve.wire import Message

_IMAGE_KEYS = {
    "openpi": (
        ("observation/image", "observation/wrist_image"),  # LIBERO
        ("observation/exterior_image_1_left", "observation/wrist_image_left"),  # DROID
        ("images/cam_high", "images/cam_left_wrist", "images/cam_right_wrist"),  # ALOHA
    ),
    "openvla": (
        ("image", "wrist_image"),
        ("full_image", "wrist_image"),  # OFT
        ("full_image", "left_wrist_image", "right_wrist_image"),  # OFT on ALOHA
    ),
}
_STATE_KEYS = {
    "openpi": (
        ("observation/state",),
        ("observation/joint_position", "observation/gripper_position"),
        ("state",),
    ),
    "openvla": (("state",),),
}
_PROMPT_KEYS = {"openpi": "prompt", "openvla": "instruction"}
_OWN_NAME_PREFIXES = {"openpi": ("observation/", "images/"), "openvla": ("",)}


class Layout:
    """The keys under which each input may come. The first that a request has is taken."""

    def __init__(self, processor: Processor, settings: ServeSettings) -> None:
        self._processor, self._default_prompt = processor, settings.prompt
        self._cameras = _camera_keys(processor, settings)
        self._state = [settings.state] if settings.state else _STATE_KEYS[settings.protocol]
        self._prompt = settings.prompt_key or _PROMPT_KEYS[settings.protocol]

    def describe(self) -> list[tuple[str, str, str]]:
        """Each input, its form, and its keys."""
        rows = [
            (short_name(camera), "uint8 image", " | ".join(keys))
            for camera, keys in self._cameras.items()
        ]
        if width := self._processor.state_width:
            rows.append(("state", f"{width} numbers", " | ".join(map(" + ".join, self._state))))
        default = f', or else "{self._default_prompt}"' if self._default_prompt else ""
        return [*rows, ("prompt", "text", self._prompt + default)]

    def routes(self, request: Message) -> dict[str, str]:
        """The key that this request has for each camera."""
        found = {}
        for camera, keys in self._cameras.items():
            if key := next((key for key in keys if _value(request, key) is not None), None):
                found[camera] = key
        if missing := missing_cameras(self._processor, found):
            option = f"'cameras={{{short_name(missing[0])}:KEY}}'"
            raise _absent(f"image for {missing[0]}", self._cameras[missing[0]], option, request)
        return found

    def observation(self, request: Message, routes: Mapping[str, str]) -> Observation:
        images = {camera: _frames(_value(request, key), key) for camera, key in routes.items()}
        state = self._state_in(request) if self._processor.state_width else None
        return Observation(images, state, self._prompt_in(request))

    def _state_in(self, request: Message) -> Array:
        for keys in self._state:
            if all(_value(request, key) is not None for key in keys):
                return np.concatenate([_vector(_value(request, key), key) for key in keys])
        raise _absent("state", map(" + ".join, self._state), "'state=[KEY,…]'", request)

    def _prompt_in(self, request: Message) -> str:
        prompt = _value(request, self._prompt)
        if isinstance(prompt, bytes):
            try:
                prompt = prompt.decode()
            except UnicodeDecodeError:
                raise CalibError(f"'{self._prompt}' is not UTF-8. Send it as text.") from None
        if not isinstance(prompt, str | None):
            raise CalibError(f"'{self._prompt}' is of type {type(prompt).__name__}. Send text.")
        if prompt and prompt.strip():
            return prompt
        # A default would hide that the robot's own words are being ignored.
        usual = {*_PROMPT_KEYS.values(), "task"} - {self._prompt}
        if self._default_prompt and not usual & request.keys():
            return self._default_prompt
        options = "prompt_key=KEY" + ("" if self._default_prompt else " or prompt=TEXT")
        raise _absent("prompt", [self._prompt], options, request)


def _camera_keys(processor: Processor, settings: ServeSettings) -> dict[str, list[str]]:
    """As mapped; else by name, then by role, as a dataset's cameras are. Never by order."""
    names = {**processor.aliases, **{camera: camera for camera in processor.cameras}}
    mapped = {}
    for name, key in (settings.cameras or {}).items():
        if (known := find_camera(name, list(names))) is None:
            raise CalibError(
                f"cameras names '{name}', but the policy has no such camera. "
                + suggest(name, map(short_name, processor.cameras))
            )
        mapped[names[known]] = [key]
    claims = [
        (prefix + short_name(camera), camera)
        for camera in processor.cameras
        for prefix in _OWN_NAME_PREFIXES[settings.protocol]
    ]
    claims += [(camera, camera) for camera in processor.cameras]
    trained = [camera for camera in processor.cameras if camera not in processor.spare_cameras]
    layouts = _IMAGE_KEYS[settings.protocol]
    for layout in layouts:
        keys = {key.replace("/", "."): key for key in layout}
        assigned = CameraRig(list(keys)).assign(trained, {})
        claims += [(keys[name], camera) for camera, name in assigned.items()]
    if len(trained) == 1:
        claims += [(layout[0], trained[0]) for layout in layouts]
    owners = {key: "" for (key,) in mapped.values()}
    for key, camera in claims:
        owners.setdefault(key, camera)
    return {
        camera: mapped.get(camera) or [key for key, owner in owners.items() if owner == camera]
        for camera in processor.cameras
    }


def _value(request: Message, key: str) -> Any:
    """A slash is part of a key, or else steps into a nested map."""

    def step(node: Any, part: str) -> Any:
        return node.get(part) if isinstance(node, dict) else None

    return request[key] if key in request else reduce(step, key.split("/"), request)


def _frames(image: object, key: str) -> Array:
    """Like openpi's server, it takes channels first, and floats from 0 to 1."""
    if not isinstance(image, np.ndarray):
        raise CalibError(f"'{key}' is of type {type(image).__name__}. Send a NumPy array.")
    pixels: Array = image
    if pixels.ndim == 3 and pixels.shape[0] == 3 != pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind == "f" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    return np.ascontiguousarray(checked_frames(pixels, f"'{key}'"))


def _vector(value: object, key: str) -> Array:
    if isinstance(value, np.ndarray) and value.ndim <= 1:
        return np.atleast_1d(value)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(n, float) or (isinstance(n, int) and abs(n) < 2**64) for n in items):
        raise CalibError(f"'{key}' is not a row of numbers. Send one, with no batch axis.")
    return np.array(items, np.float64)


def _absent(what: str, keys: Iterable[str], option: str, request: Message) -> CalibError:
    return CalibError(
        f"The request has no {what}; its keys are: {shortlist(_keys_of(request), 12) or 'none'}. "
        f"Send it as {' or '.join(keys) or 'another key'}, or start the server with {option}."
    )


def _keys_of(request: Message) -> Sequence[str]:
    return [
        repr(f"{key!s:.60}/{inner!s:.60}" if inner else key[:60])
        for key, value in request.items()
        for inner in (value if isinstance(value, dict) and value else [""])
    ]
