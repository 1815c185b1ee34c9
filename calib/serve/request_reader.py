"""Finds a policy's images, state and prompt in a request, in any form that clients send."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from calib.base.errors import CalibError, shortlist, suggest
from calib.contracts.cameras import CameraRig, find_camera, short_name
from calib.contracts.observation import Observation, checked_frames, without_bars
from calib.contracts.processor import Processor, absence_advice, missing_cameras
from calib.files.arrays import Array
from calib.serve.settings import ServeSettings
from calib.serve.wire import Message, Unreadable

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
        ("observation.state",),  # LeRobot
    ),
    "openvla": (("state",), ("observation.state",)),
}
_PROMPT_KEYS = {"openpi": "prompt", "openvla": "instruction"}
_OWN_NAME_PREFIXES = {"openpi": ("observation/", "images/", "image/"), "openvla": ("",)}
_NOTHING = object()


class RequestReader:
    """Knows the keys under which each input may come, and takes the first that a request has."""

    def __init__(self, processor: Processor, settings: ServeSettings) -> None:
        self._processor, self._default_prompt = processor, settings.prompt
        self._mapped = _mapped_keys(processor, settings)
        self._cameras = _possible_keys(processor, settings.protocol, self._mapped)
        self._removes_bars = settings.protocol == "openpi" and not (
            settings.keep_bars or processor.centres_frames
        )
        self._allows_black = settings.allow_black_images
        self._state = [settings.state] if settings.state else _STATE_KEYS[settings.protocol]
        self._prompt = settings.prompt_key or _PROMPT_KEYS[settings.protocol]

    def describe(self) -> list[tuple[str, str, str]]:
        """A table of each input's name, the form that it must have, and its possible keys."""
        form = "uint8 image" + (", less any black bars" if self._removes_bars else "")
        rows = [(short_name(name), form, " | ".join(keys)) for name, keys in self._cameras.items()]
        rows += [(short_name(camera), "absent", "") for camera in self._processor.absent_cameras]
        if width := self._processor.state_width:
            rows.append(("state", f"{width} numbers", " | ".join(map(" + ".join, self._state))))
        default = f', or else "{self._default_prompt}"' if self._default_prompt else ""
        return [*rows, ("prompt", "text", self._prompt + default)]

    def camera_keys(self, request: Message) -> dict[str, str]:
        """The key that this request has for each camera.

        The first key that is there decides, even if it is empty: another view must not stand in
        for a camera that has dropped out.
        """
        found = {}
        for camera, keys in self._cameras.items():
            key = next((key for key in keys if _has_key(request, key)), None)
            if key and not _is_empty(value_at(request, key)) and not _is_masked(request, key):
                found[camera] = key
        missing = [camera for camera in self._mapped if camera not in found]
        if missing := missing or missing_cameras(self._processor, found):
            option = f"'cameras={{{short_name(missing[0])}:KEY}}'"
            message = _lacks(f"image for {missing[0]}", self._cameras[missing[0]], option, request)
            raise CalibError(message + absence_advice(self._processor, missing[:1]))
        return found

    def observation(self, request: Message, keys: Mapping[str, str]) -> Observation:
        """The observation holds only what the policy is to see, since it is also recorded."""
        processor = self._processor
        sent = {camera: _image_at(request, key) for camera, key in keys.items()}
        if not self._allows_black:
            self._check_for_black(sent, keys)
        images = processor.frames(sent)
        for camera, frames in images.items() if self._removes_bars else ():
            images[camera] = without_bars(frames, processor.frame_sizes.get(camera))
            if images[camera].shape != frames.shape:
                processor.warn(
                    f"Black bars are cut off the image of {camera}. If the policy was trained "
                    "with them, start the server with keep_bars=true."
                )
        state = self._state_in(request) if processor.state_width else None
        return Observation(images, state, self._prompt_in(request))

    def _check_for_black(self, images: Mapping[str, Array], keys: Mapping[str, str]) -> None:
        """Zeros are how openpi's clients, and many drivers, say that a camera is missing."""
        black = [camera for camera, image in images.items() if not image.any()]
        if len(black) == len(images):
            self._processor.warn("Every image of a request is all zeros. Check the cameras.")
        elif needed := [camera for camera in black if camera not in self._processor.spare_cameras]:
            raise CalibError(
                f"'{keys[needed[0]]}' is all zeros, as if its camera were missing. If the policy "
                "was trained on such images, start the server with allow_black_images=true."
                + absence_advice(self._processor, needed)
            )

    def _state_in(self, request: Message) -> Array:
        for keys in self._state:
            if all(value_at(request, key) is not None for key in keys):
                return np.concatenate([_vector_at(request, key) for key in keys])
        raise CalibError(_lacks("state", map(" + ".join, self._state), "'state=[KEY,…]'", request))

    def _prompt_in(self, request: Message) -> str:
        if (prompt := text_at(request, self._prompt)).strip():
            return prompt
        if self._default_prompt and not self._has_other_instruction(request):
            return self._default_prompt
        options = "prompt_key=KEY" + ("" if self._default_prompt else " or prompt=TEXT")
        raise CalibError(_lacks("prompt", [self._prompt], options, request))

    def _has_other_instruction(self, request: Message) -> bool:
        """If so, the default prompt would hide that the robot's own words are being ignored."""
        usual = (key for key in (*_PROMPT_KEYS.values(), "task") if key != self._prompt)
        texts = (
            text_at(request, key) for key in usual if isinstance(request.get(key), str | bytes)
        )
        return any(text.strip() not in ("", self._default_prompt) for text in texts)


def _mapped_keys(processor: Processor, settings: ServeSettings) -> dict[str, str]:
    """The request's key for each camera that the setting `cameras` names."""
    names = {**processor.aliases, **{camera: camera for camera in processor.cameras}}
    mapped = {}
    for name, key in (settings.cameras or {}).items():
        if (known := find_camera(name, list(names))) is None:
            raise CalibError(
                f"cameras names '{name}', but the policy has no such camera. "
                + suggest(name, map(short_name, processor.cameras))
            )
        if names[known] in processor.absent_cameras:
            raise CalibError(
                f"cameras names '{name}', which this policy runs without. "
                "Leave it out, or set 'model.absent_cameras=[]'."
            )
        mapped[names[known]] = key
    return mapped


def _possible_keys(
    processor: Processor, protocol: str, mapped: Mapping[str, str]
) -> dict[str, list[str]]:
    """Each camera's possible keys: the one that the user mapped, or else by name, then by role.

    An absent camera keeps its role, so that its view does not pass to another.
    """
    claims = [
        (prefix + short_name(camera), camera)
        for camera in processor.cameras
        for prefix in _OWN_NAME_PREFIXES[protocol]
    ]
    claims += [(camera, camera) for camera in processor.cameras]
    trained = [camera for camera in processor.cameras if camera not in processor.spare_cameras]
    for layout in _IMAGE_KEYS[protocol]:
        keys = {key.replace("/", "."): key for key in layout}
        assigned = CameraRig(list(keys)).assign(trained, {})
        claims += [(keys[name], camera) for camera, name in assigned.items()]
    owners = dict.fromkeys(mapped.values(), "")
    for key, camera in claims:
        owners.setdefault(key, camera)
    return {
        camera: [mapped[camera]] if camera in mapped else [k for k in owners if owners[k] == camera]
        for camera in processor.present_cameras
    }


def _is_masked(request: Message, key: str) -> bool:
    """In openpi's own layout, `image_mask/NAME` is false where `image/NAME` only holds a place."""
    name = f"image_mask/{key.rpartition('/')[2]}"
    return value_at(request, name) is not None and not _vector_at(request, name).all()


def _lacks(what: str, keys: Iterable[str], option: str, request: Message) -> str:
    return (
        f"The request has no {what}; its keys are: {shortlist(_keys_of(request), 12) or 'none'}. "
        f"Send it as {' or '.join(keys) or 'another key'}, or start the server with {option}."
    )


def _has_key(request: Message, key: str) -> bool:
    return _look_up(request, key) is not _NOTHING


def value_at(request: Message, key: str) -> Any:
    """The value under a key, or None if the key is not there."""
    value = _look_up(request, key)
    if isinstance(value, Unreadable):
        raise CalibError(f"'{key}' {value.reason}")
    return None if value is _NOTHING else value


def _is_empty(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, str | bytes | list | dict) and not value)


def _image_at(request: Message, key: str) -> Array:
    """Like openpi's server, this also takes an image with channels first, or of floats to 1."""
    if not isinstance(image := value_at(request, key), np.ndarray):
        raise CalibError(f"'{key}' is of type {type(image).__name__}. Send a NumPy array.")
    pixels: Array = image
    if pixels.ndim == 3 and pixels.shape[0] == 3 != pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    # Resizing can leave a float a little outside its range, which rounding takes back.
    if pixels.dtype.kind == "f" and pixels.size and -0.001 < pixels.min() <= pixels.max() < 1.001:
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    return np.ascontiguousarray(checked_frames(pixels, f"'{key}'"))


def _vector_at(request: Message, key: str) -> Array:
    value = value_at(request, key)
    if isinstance(value, np.ndarray) and value.ndim <= 1:
        return np.atleast_1d(value)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(n, float) or (isinstance(n, int) and abs(n) < 2**64) for n in items):
        raise CalibError(f"'{key}' is not a row of numbers. Send one, with no batch axis.")
    return np.array(items, np.float64)


def text_at(request: Message, key: str) -> str:
    """The text under a key, which is empty if the key is not there."""
    value = value_at(request, key)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise CalibError(f"'{key}' is not UTF-8. Send it as text.") from None
    if not isinstance(value, str | None):
        raise CalibError(f"'{key}' is of type {type(value).__name__}. Send text.")
    return value or ""


def _keys_of(request: Message) -> list[str]:
    """The request's keys for an error message, with nested ones listed and empty ones marked."""
    listed = []
    for key, value in request.items():
        nested = value.items() if isinstance(value, dict) and value else [(None, value)]
        for inner, held in nested:
            name = f"{key!s:.60}" if inner is None else f"{key!s:.60}/{inner!s:.60}"
            listed.append(repr(name) + (" (empty)" if _is_empty(held) else ""))
    return listed


def _look_up(request: Message, key: str) -> object:
    """A slash is part of a key, or else steps into a nested map."""
    if key in request:
        return request[key]
    node: object = request
    for part in key.split("/"):
        node = node.get(part, _NOTHING) if isinstance(node, dict) else _NOTHING
    return node
