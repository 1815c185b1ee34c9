"""`meta/info.json`: the version, the rate, and what each column or video holds."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.cameras import is_named_as_depth
from calib.contracts.column_names import flat_names
from calib.files.documents import read_json
from calib.files.source import Source

INFO = "meta/info.json"
_NUMERIC = re.compile(r"float|u?int|bool")
_GREY = re.compile(r"gr[ae]y|mono|infra|(^|[_.])ir\d*($|[_.])", re.IGNORECASE)


class Feature(BaseModel, defer_build=True):
    dtype: str
    shape: list[int | None] | int | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        return self.dtype.strip().lower()

    @property
    def sizes(self) -> list[int]:
        sizes = [self.shape] if isinstance(self.shape, int) else self.shape or []
        return [max(size or 1, 1) for size in sizes]

    @property
    def width(self) -> int:
        return math.prod(self.sizes)

    def column_names(self) -> list[str]:
        names = flat_names(self.names)
        return names if len(names) == self.width else []

    def is_depth(self, key: str) -> bool:
        """Whether this is a depth map, judged by its flag, or else its channels, or else its
        name."""
        details = (self.video_info or {}) | (self.info or {})
        for flag in ("is_depth_map", "video.is_depth_map"):
            if details.get(flag) is not None:
                return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))
        channels = details.get("video.channels") or min(self.sizes, default=None)
        if channels == 1 or len(self.sizes) == 2:
            return not _GREY.search(key)
        # Depth in a video has three channels too, so only the name is left to go by.
        return is_named_as_depth(key)


class Info(BaseModel, defer_build=True):
    codebase_version: str
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    features: dict[str, Feature]
    total_episodes: NonNegativeInt | None = None
    total_frames: NonNegativeInt | None = None
    chunks_size: NonNegativeInt | None = None
    splits: dict[str, Any] | None = None
    data_path: str | None = None
    video_path: str | None = None

    @property
    def is_v3(self) -> bool:
        return self.codebase_version.startswith("v3.")

    def pictures(self) -> list[str]:
        return [key for key, f in self.features.items() if f.kind in ("video", "image")]

    def is_video(self, camera: str) -> bool:
        return self.features[camera].kind == "video"

    def numeric_keys(self) -> list[str]:
        return [key for key, feature in self.features.items() if _NUMERIC.match(feature.kind)]

    def usual_keys(self, *names: str) -> list[str]:
        """The first of the names that is a column, or else the columns named as its parts."""
        keys = self.numeric_keys()
        parts = [key for key in keys if key.startswith(tuple(f"{name}." for name in names))]
        return next(([name] for name in names if name in keys), parts)

    def require_sizes(self, signals: Sequence[str]) -> None:
        for key in signals:
            limits.require_within(self.features[key].width, limits.WIDTH, f"The width of {key}")
        for key in self.pictures():
            pixels = math.prod(sorted(self.features[key].sizes)[-2:])
            limits.require_within(pixels, limits.IMAGE_PIXELS, f"The pixel count of {key}")

    def warnings(self) -> list[str]:
        """Warnings about features whose `dtype` LeRobot does not know."""
        found = []
        for key, feature in self.features.items():
            said = f"{INFO} gives {key} the dtype '{feature.dtype}'"
            is_read = feature.kind in ("video", "image") or _NUMERIC.match(feature.kind)
            is_camera = key.startswith("observation.image") and len(feature.sizes) == 3
            is_signal = key.startswith(("observation.state", "action")) and feature.width > 1
            if is_camera and key not in self.pictures() and not feature.is_depth(key):
                found.append(f"{said}, not 'video' or 'image', so that camera is left out.")
            elif is_signal and not is_read:
                found.append(f"{said}, which is not a number, so it is left out.")
            elif key in self.pictures() and feature.dtype != feature.kind:
                found.append(f"{said}. It is read as '{feature.kind}', which LeRobot would not do.")
        return found


def read_info(source: Source) -> Info:
    if not source.has(INFO):
        raise CalibError(
            f"{source.label} is a LeRobot v1 dataset. Convert it to v2.0 or later."
            if source.has("meta_data/info.json")
            else f"{source.label} has no {INFO}. Point dataset.path at the folder that does."
        )
    document = read_json(source.path(INFO))
    version = document.get("codebase_version")
    if version is None:
        raise CalibError(
            f"{INFO} of {source.label} has no codebase_version, so this is not a LeRobot dataset. "
            "docs/datasets.md shows what each format holds."
        )
    if not str(version).startswith(("v2.", "v3.")):
        raise CalibError(f"{source.label} is LeRobot {version}. Convert it to v2.0 to v3.0.")
    if (storage := document.get("storage_format") or "lerobot") not in ("lerobot", "parquet"):
        raise CalibError(
            f"{source.label} has the storage_format '{storage}', which calib does not read. "
            "Use a copy in LeRobot's usual storage, parquet and mp4."
        )
    try:
        return Info.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:3]))
        if problem["type"] == "missing":
            raise DamagedDataError(f"{key} is missing.") from None
        reason = problem["msg"].replace("Input", "it")
        raise DamagedDataError(f"{key} is {problem['input']!r:.60}, and {reason}.") from None
