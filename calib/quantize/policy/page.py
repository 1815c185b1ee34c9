"""The page of a compact policy."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.evaluate import tables
from calib.evaluate.results import closed_evaluation
from calib.quantize.policy import allocation_map, summary
from calib.quantize.result import Result
from calib.report.pages import render
from calib.report.thumbnails import thumbnails
from calib.sets.calibration_set import CalibrationSet
from calib.sets.locate import open_set
from calib.sets.metadata import metadata_files, read_metadata


def render_page(result: Result) -> str:
    assert result.quality is not None
    quality, films = result.quality, result.files.get("episodes")
    return render(
        "quality_policy.html",
        name=result.name,
        quality=quality,
        summary=summary,
        tables=tables,
        worst=_worst_frames(quality),
        grids=allocation_map.grids(quality.get("allocation") or ()),
        darkness=allocation_map.darkness,
        evaluation=quality["success"] and closed_evaluation(quality["success"]),
        films=films and films.name,
        recipe=result.files.get("recipe"),
    )


def _worst_frames(quality: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], list[str]]]:
    """Each with the latest picture of its cameras."""
    if not quality["holdout"]:
        return []
    holdout, found = _open(quality["holdout"]), []
    for frame in quality["worst_frames"]:
        images = holdout.observation(frame["index"]).images.values()
        latest = [image[-1] if image.ndim == 4 else image for image in images]
        found.append((frame, thumbnails(latest)))
    return found


def _open(described: Mapping[str, Any]) -> CalibrationSet:
    """A folder may hold several sets."""
    for path in metadata_files(Path(described["location"])):
        with suppress(CalibError):
            if read_metadata(path).set.id == described["id"]:
                return open_set(path)
    raise CalibError(f"The holdout in {described['location']} is gone. Run the command again.")
