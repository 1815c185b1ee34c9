"""Reads `meta/`: the features in `info.json`, the tasks, and the episodes with their files."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.cameras import is_named_as_depth
from calib.contracts.column_names import flat_names
from calib.files.documents import read_json, read_json_lines
from calib.files.source import Source
from calib.plugins.datasets.lerobot.tables import UNFINISHED, open_table, readable

Row = Mapping[str, Any]
_USUAL_V2 = {
    "data": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
_USUAL_V3 = {
    "data": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
# str.format is avoided, since it would let a template read attributes or pad to any length.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
# LeRobot reads only these, so other tables count only where there is none of them.
_EPISODE_TABLE = re.compile(r"meta/episodes/[^/]+/[^/]+")
_COUNT = re.compile(r"length|(episode|dataset_from|.*/chunk|.*/file)_index")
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
    """The content of `meta/info.json`."""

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


@dataclass
class Listing:
    rows: dict[int, Row] = field(default_factory=dict)
    """Each episode's row, in order. Counts are ints, times are floats, and `tasks` is a list."""
    damaged: list[str] = field(default_factory=list)
    """Why other rows could not be read."""


class MetaFolder:
    def __init__(self, source: Source) -> None:
        self.source, self.info = source, read_info(source)
        usual = _USUAL_V3 if self.info.is_v3 else _USUAL_V2
        own = {"data": self.info.data_path, "video": self.info.video_path}
        self._templates = {kind: list(filter(None, (own[kind], usual[kind]))) for kind in usual}
        self._named: dict[tuple[object, ...], str | None] = {}
        lists = ("meta/tasks.parquet", "meta/tasks.jsonl")[0 if self.info.is_v3 else 1 :]
        self.tasks_file = next(filter(source.has, lists), lists[0])

    @cached_property
    def names(self) -> list[str]:
        """The files of metadata that samples depend on."""
        return [*filter(self.source.has, (INFO, self.tasks_file)), *self._episode_lists]

    @cached_property
    def _episode_lists(self) -> list[str]:
        tables = [n for n in self.source.walk("meta/episodes") if n.endswith(".parquet")]
        if self.info.is_v3 and tables:
            return list(filter(_EPISODE_TABLE.fullmatch, tables)) or tables
        if self.source.has("meta/episodes.jsonl"):
            return ["meta/episodes.jsonl"]
        name = "episodes/chunk-000/file-000.parquet" if self.info.is_v3 else "episodes.jsonl"
        raise CalibError(
            f"{self.source.label} has no meta/{name}, the list of its episodes. {UNFINISHED}"
        )

    def holds_data(self, name: str) -> bool:
        """Whether a file is the dataset's own, and not one that a set left in its folder."""
        if name.endswith((".parquet", ".mp4", ".mkv")) and not name.endswith("_frames.parquet"):
            return name.startswith(("data/", "videos/", "meta/")) or self.fits_template(name)
        return self.fits_template(name)

    def fits_template(self, name: str) -> bool:
        return bool(self._templates_pattern.fullmatch(name))

    @cached_property
    def _templates_pattern(self) -> re.Pattern[str]:
        def filled(match: re.Match[str]) -> str:
            return "\0" if match[1] == "video_key" else "\1"

        keys = "|".join(map(re.escape, self.info.pictures()))
        templates = (_PLACEHOLDER.sub(filled, t) for ts in self._templates.values() for t in ts)
        pattern = "|".join(map(re.escape, templates))
        return re.compile(pattern.replace("\0", f"(?:{keys})").replace("\1", r" *\d++"))

    @cached_property
    def tasks(self) -> dict[int, list[Any]]:
        """Each task_index with what is listed for it, which should be one text."""
        found: dict[int, list[Any]] = defaultdict(list)
        for row in self._rows(self.tasks_file) if self.source.has(self.tasks_file) else ():
            key = next((key for key in ("task", "__index_level_0__") if key in row), None)
            number = _number(row, "task_index", int)
            if key is None or number is None:
                raise DamagedDataError(f"{row!r:.80} should have a task_index and a task.")
            if (text := "" if row[key] is None else row[key]) not in found[number]:
                found[number].append(text)
        return dict(found)

    def task(self, number: int) -> str:
        texts = self.tasks.get(number, [])
        if not texts:
            raise DamagedDataError(f"task_index {number} is not in {self.tasks_file}.")
        if len(texts) > 1 or not isinstance(texts[0], str):
            listed = " and ".join(f"{text!r:.60}" for text in texts[:2])
            raise DamagedDataError(
                f"{self.tasks_file} lists task_index {number} as {listed}, and it must be one text."
            )
        return texts[0]

    @cached_property
    def listing(self) -> Listing:
        listing, twice = Listing(), set()
        for name in self._episode_lists:
            for row in self._rows(name, listing.damaged):
                try:
                    episode = _episode_row(row)
                except DamagedDataError as error:
                    listing.damaged.append(f"{name}: {error}")
                    continue
                if listing.rows.setdefault(episode["episode_index"], episode) != episode:
                    twice.add(episode["episode_index"])
        listing.damaged += [f"episode {n} is listed twice, in two ways." for n in sorted(twice)]
        listing.rows = {n: listing.rows[n] for n in sorted(listing.rows.keys() - twice)}
        return listing

    def file_of(self, episode: Row, camera: str | None = None) -> str | None:
        """The file that should hold an episode's rows, or a camera's video; None if absent."""
        number, prefix = episode["episode_index"], f"videos/{camera}" if camera else "data"
        values = {
            "episode_index": number,
            "episode_chunk": number // (self.info.chunks_size or 1000),
            "video_key": camera,
            **{key: episode.get(f"{prefix}/{key}") for key in ("chunk_index", "file_index")},
        }
        for template in self._templates["video" if camera else "data"]:
            used = [values.get(key) for key, _ in _PLACEHOLDER.findall(template)]
            if (key := (template, *used)) not in self._named:
                name = None if None in used else _fill(template, values)
                self._named[key] = name if name and self.source.has(name) else None
            if self._named[key]:
                return self._named[key]
        return None

    def _rows(self, name: str, damaged: list[str] | None = None) -> list[dict[str, Any]]:
        """Read a list. If `damaged` is given, unreadable rows are noted there and skipped."""
        path = self.source.path(name)
        if name.endswith(".jsonl"):
            return read_json_lines(path, damaged)
        try:
            with readable(name), open_table(path) as file:
                columns = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
                return list(file.read(columns, use_threads=False).to_pylist())
        except DamagedDataError as error:
            if damaged is None:
                raise
            damaged.append(str(error))
            return []


def _fill(template: str, values: Row) -> str:
    def text(match: re.Match[str]) -> str:
        value = values[match[1]]
        return value if isinstance(value, str) else format(value, match[2] or "")

    return _PLACEHOLDER.sub(text, template)


def _episode_row(row: Row) -> Row:
    counts = {key: _number(row, key, int) for key in row if _COUNT.fullmatch(key)}
    times = {key: _number(row, key, float) for key in row if key.endswith("/from_timestamp")}
    if counts.get("episode_index") is None:
        raise DamagedDataError(f"{row!r:.80} has no episode_index.")
    limits.require_within(counts.get("length") or 0, limits.EPISODE_STEPS, "The number of steps")
    ends = {k: v for k, v in row.items() if k.endswith("/to_timestamp") and isinstance(v, float)}
    tasks = row.get("tasks") or []
    # GR00T adds the label `valid`.
    tasks = [task for task in (tasks if isinstance(tasks, list) else [tasks]) if task != "valid"]
    return {**counts, **times, **ends, "tasks": tasks}


def _number(row: Row, key: str, kind: type[int | float]) -> Any:
    """Read a number leniently: pandas and spreadsheets turn 3 into 3.0 or "3", and nothing into
    NaN."""
    value = row.get(key)
    try:
        number = math.nan if value is None else float(value)
        if math.isnan(number):
            return None
        if -1e-3 < number < 2**53 and (kind is float or number.is_integer()):
            return kind(number)
    except (TypeError, ValueError, OverflowError):
        pass
    wanted = "a whole number" if kind is int else "a number"
    raise DamagedDataError(f"{key} is {value!r:.40}, and it must be {wanted}, 0 or more.")
