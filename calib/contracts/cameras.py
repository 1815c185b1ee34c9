"""Matches a dataset's cameras to a model's, by their names or else by their roles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from calib.base.errors import CalibError, suggest

_PREFIX = re.compile(r"^(steps/)?(observation[./]|obs/)?(images?\.|video\.)?")
_WRIST = re.compile(r"wrist|hand|gripper", re.IGNORECASE)
_USUAL_MAIN = (
    r"image$|image_0$|rgb$|rgb_static|agentview|exterior_image_1|image_side_1",
    r"main|primary|front|cam_high|base|head$|ego|top",
)
_DEPTH = re.compile(r"depth(?![_.-]?(cam|sensor))(?!.*(rgb|colou?r))", re.IGNORECASE)
_MASK_OR_GOAL = re.compile(
    r"(?<![a-z])(seg|segmented|masks?|goals?)(?![a-z])|segmentation", re.IGNORECASE
)
_NO_VIEW = re.compile(r"(images?|img|cam|camera|rgb|video|view|[\d_.-])+", re.IGNORECASE)
_USUAL_WRIST = (r"wrist45_image|wrist_image$", r"left")
# Open-X stores these datasets in BGR. Their ports to other formats may use other separators.
_BGR_DATASETS = re.compile(r"utaustin.?mutex|berkeley.?fanuc.?manipulation|stanford.?hydra", re.I)
_BGR_WRIST_DATASETS = re.compile(r"berkeley.?autolab.?ur5", re.I)


def short_name(camera: str) -> str:
    return _PREFIX.sub("", camera)


def is_wrist(camera: str) -> bool:
    return bool(_WRIST.search(short_name(camera)))


def is_named_as_depth(camera: str) -> bool:
    """True for `wrist_depth`, but not for `depth_camera_rgb`, which only names the device."""
    return bool(_DEPTH.search(camera))


def is_mask_or_goal(camera: str) -> bool:
    """Masks and goal images are stored like camera frames, but do not show the live scene."""
    return bool(_MASK_OR_GOAL.search(camera))


def published_as_bgr(names: Iterable[str], cameras: Iterable[str]) -> list[str]:
    """The cameras that Open-X stores in BGR, if the dataset has one of these names."""
    text = " ".join(names)
    if _BGR_DATASETS.search(text):
        return list(cameras)
    return list(filter(is_wrist, cameras)) if _BGR_WRIST_DATASETS.search(text) else []


def find_camera(name: str, cameras: Sequence[str]) -> str | None:
    """The camera with this full name, or the only one with this short name."""
    if name in cameras:
        return name
    alike = [camera for camera in cameras if short_name(camera) == short_name(name)]
    return alike[0] if len(alike) == 1 else None


def require_camera(name: str, cameras: Sequence[str], key: str = "cameras") -> str:
    if found := find_camera(name, cameras):
        return found
    raise CalibError(
        f"The dataset has no camera '{name}'; correct dataset.{key}. {suggest(name, cameras)}"
    )


def by_role(cameras: Sequence[str]) -> list[str]:
    """The main camera, then the wrist cameras. Any others are used only when named."""
    cameras = [camera for camera in cameras if not is_mask_or_goal(camera)] or cameras
    wrists = _usual_first(filter(is_wrist, cameras), _USUAL_WRIST)
    others = _usual_first((camera for camera in cameras if camera not in wrists), _USUAL_MAIN)
    return others[:1] + ([camera for camera in wrists if not is_named_as_depth(camera)] or wrists)


def _fits(key: str, camera: str) -> bool:
    """Whether a camera may fill a model's key. It must not show another view than the key names."""
    if _NO_VIEW.fullmatch(short_name(key)):
        return True
    if not (is_wrist(key) and is_wrist(camera)):
        return is_wrist(key) == is_wrist(camera)
    sides = [{side for side in ("left", "right") if side in name} for name in (key, camera)]
    return not all(sides) or sides[0] == sides[1]


def _usual_first(cameras: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Sort the cameras so that a well-known name comes before one that only contains it."""

    def rank(camera: str) -> list[bool]:
        name = short_name(camera)
        exact = [not re.fullmatch(pattern, name) for pattern in patterns]
        partial = [not re.search(rf"(^|[_.])({pattern})", name) for pattern in patterns]
        return [is_named_as_depth(name), *exact, *partial]

    return sorted(cameras, key=rank)


@dataclass(frozen=True)
class CameraRig:
    """A dataset's cameras, and the user's choice among them."""

    available: Sequence[str]
    chosen: Sequence[str] | Mapping[str, str] | None = None

    def in_order(self) -> list[str]:
        """The cameras for a model that takes any number."""
        if self.chosen is None:
            return by_role(self.available)
        names = self.chosen.values() if isinstance(self.chosen, Mapping) else self.chosen
        return [require_camera(name, self.available) for name in names]

    def assign(self, keys: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
        """Map the model's keys to cameras, in the model's order. Unmatched keys are left out."""
        if isinstance(self.chosen, Mapping):
            found = dict(zip(self._keys_named(keys), self.in_order(), strict=True))
        elif self.chosen is not None:
            found = dict(zip(keys, self.in_order(), strict=False))
        else:
            found = self._by_name(keys, renames)
            if not self.is_renamed(keys, renames):
                found |= self._by_role(keys, found)
        return {key: found[key] for key in keys if key in found}

    def is_renamed(self, keys: Sequence[str], renames: Mapping[str, str]) -> bool:
        """Whether a checkpoint's renaming applies. As in LeRobot, roles are then not used."""
        return any(find_camera(old, self.available) for old, new in renames.items() if new in keys)

    def _keys_named(self, keys: Sequence[str]) -> Iterable[str]:
        for name in self.chosen or ():
            if (key := find_camera(name, keys)) is None:
                raise CalibError(
                    f"dataset.cameras names '{name}', but the model has no such camera. "
                    + suggest(name, keys)
                )
            yield key

    def _by_name(self, keys: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, key in (*renames.items(), *zip(keys, keys, strict=True)):
            camera = find_camera(name, self.available)
            if camera and key in keys and camera not in found.values():
                found.setdefault(key, camera)
        return found

    def _by_role(self, keys: Sequence[str], taken: Mapping[str, str]) -> dict[str, str]:
        found = dict(taken)

        def pair(slots: Iterable[str], cameras: Iterable[str]) -> None:
            for slot, camera in product(slots, cameras):
                if slot not in found and camera not in found.values() and _fits(slot, camera):
                    found[slot] = camera

        cameras, slots = by_role(self.available), by_role(keys)
        wrists = list(filter(is_wrist, cameras))
        for side in ("left", "right", ""):
            pair((k for k in slots if is_wrist(k) and side in k), (c for c in wrists if side in c))
        pair(slots[:1], cameras[:1])
        # Keys such as `image2` name no view, and take the wrist cameras that are left.
        pair((key for key in keys if key[-1].isdigit() and key != slots[0]), wrists)
        return found
