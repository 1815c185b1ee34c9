"""The `meta/` folder: features, tasks, the list of episodes, and where their files should be."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pyarrow.parquet as pq

from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import read_json, read_json_lines
from calib.files.source import Source

INFO = "meta/info.json"
Row = Mapping[str, Any]
_USUAL = {
    ("data", False): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (
        "video",
        False,
    ): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ("data", True): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    ("video", True): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
# Not str.format, which would let a template read attributes or pad a name to any length.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


class Metadata:
    def __init__(self, source: Source) -> None:
        self.source = source
        if not source.has(INFO):
            old = source.has("meta_data/info.json")
            raise CalibError(
                f"{source.label} is a LeRobot v1 dataset. Convert it to v2.0 or later."
                if old
                else f"{source.label} has no {INFO}. Point dataset.path at the folder that does."
            )
        self.info = read_json(source.path(INFO))
        version = str(self.info.get("codebase_version"))
        if not version.startswith(("v2.", "v3.")):
            raise CalibError(f"{source.label} is LeRobot {version}. Convert it to v2.0 to v3.0.")
        self.is_v3 = version.startswith("v3.")
        self.fps = float(self.info["fps"])
        self.features: dict[str, Row] = dict(self.info["features"])
        if not self.fps > 0:
            raise DamagedDataError(f"{INFO} gives {self.fps} frames a second.")

    def names(self) -> list[str]:
        """The files that are read. Statistics are not: stored quantiles are not the dataset's."""
        if self.is_v3:
            tasks = "meta/tasks.parquet" if self.source.has("meta/tasks.parquet") else None
            tables = [n for n in self.source.walk("meta/episodes") if n.endswith(".parquet")]
            return [INFO, tasks or "meta/tasks.jsonl", *(tables or ["meta/episodes.jsonl"])]
        return [INFO, "meta/tasks.jsonl", "meta/episodes.jsonl"]

    @cached_property
    def tasks(self) -> dict[int, str]:
        rows = self._rows(self.names()[1])
        column = "task" if not rows or "task" in rows[0] else "__index_level_0__"
        return {int(row["task_index"]): str(row[column] or "") for row in rows}

    def episodes(self) -> list[Row]:
        rows = {row["episode_index"]: row for name in self.names()[2:] for row in self._rows(name)}
        return [rows[number] for number in sorted(rows)]

    def cameras(self) -> list[str]:
        def is_depth(feature: Row) -> bool:
            details = feature.get("info") or feature.get("video_info") or {}
            return bool(details.get("video.is_depth_map") or details.get("is_depth_map"))

        pictures = {k: f for k, f in self.features.items() if f["dtype"] in ("video", "image")}
        return [key for key, f in pictures.items() if not is_depth(f) and "depth" not in key]

    def is_video(self, camera: str) -> bool:
        return bool(self.features[camera]["dtype"] == "video")

    def numeric_keys(self) -> list[str]:
        numeric = re.compile(r"float|u?int|bool")
        return [key for key, feature in self.features.items() if numeric.match(feature["dtype"])]

    def usual_keys(self, *names: str) -> list[str]:
        """One whole column if there is one, or else its parts in the dataset's order."""
        keys = self.numeric_keys()
        parts = [key for key in keys if key.startswith(tuple(f"{name}." for name in names))]
        return next(([name] for name in names if name in keys), parts)

    def file_of(self, episode: Row, camera: str | None = None) -> str | None:
        """The file that should hold an episode's rows, or a camera's video; None if absent."""
        number, kind = episode["episode_index"], "video" if camera else "data"
        values = {
            "episode_index": number,
            "episode_chunk": number // (self.info.get("chunks_size") or 1000),
            "video_key": camera,
        }
        for key in ("chunk_index", "file_index"):
            values[key] = episode.get(f"videos/{camera}/{key}" if camera else f"data/{key}")
        for template in (self.info.get(f"{kind}_path"), _USUAL[kind, self.is_v3]):
            fields = _PLACEHOLDER.findall(template or "")
            if template and all(values.get(field) is not None for field, _ in fields):
                name = _PLACEHOLDER.sub(lambda m: format(values[m[1]], m[2] or ""), template)
                if self.source.has(name):
                    return name
        return None

    def _rows(self, name: str) -> list[Row]:
        path = self.source.path(name)
        if name.endswith(".jsonl"):
            return list(read_json_lines(path))
        try:
            table = pq.ParquetFile(path)
            columns = [key for key in table.schema_arrow.names if not key.startswith("stats/")]
            return list(table.read(columns).to_pylist())
        except (OSError, ValueError) as error:
            raise DamagedDataError(f"{name} is not a readable parquet file ({error}).") from None
