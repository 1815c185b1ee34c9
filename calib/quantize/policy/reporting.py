"""What `calib quantize` adds to a compact policy: its success, its page, and how to run it."""

import json
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.evaluate.results import Progress
from calib.files.documents import read_json
from calib.files.publishing import written_whole
from calib.quantize.policy import pipeline
from calib.quantize.policy.page import render_page
from calib.quantize.policy.success import measure_success, require_playable
from calib.quantize.result import Result
from calib.quantize.settings import QuantizeSettings


def quantize_and_report(
    settings: QuantizeSettings, command: str, in_sweep: bool, report: Progress
) -> Result:
    if settings.simulator:
        require_playable(settings)
    result = pipeline.quantize(settings, command, in_sweep)
    if settings.dry_run:
        return result
    assert result.quality is not None
    quality, folder = result.quality, result.policy.parent
    quality |= _how_to_run(result.policy)
    for key in ("success_rate", "success"):  # A rerun keeps what the same policy achieved.
        quality.setdefault(key, None)
    _remove_outdated(folder, result.name, quality)
    result.files["report"] = folder / f"{result.name}_quality.html"
    if settings.simulator:
        _write(result, quality)  # Playing takes long, and may be interrupted.
        evaluation = measure_success(settings, result, quality, report)
        quality |= {"success_rate": evaluation.success_rate, "success": evaluation.document()}
        quality["warnings"] = list(dict.fromkeys([*quality["warnings"], *evaluation.warnings]))
    if quality["success"] and (films := folder / f"{result.name}_evaluation.html").is_file():
        result.files["episodes"] = films
    _write(result, quality)
    return result


def _how_to_run(policy: Path) -> dict[str, str]:
    return {
        "load": f"policy = calib.load_policy({str(policy)!r})",
        "run": shlex.join(["calib", "serve", f"model.checkpoint={policy}"]),
    }


def _write(result: Result, quality: dict[str, Any]) -> None:
    with written_whole(result.files["report"]) as draft:
        draft.write_text(render_page(result), "utf-8", "replace")
    with written_whole(result.files["figures"]) as draft:
        draft.write_text(json.dumps(quality, indent=2), "utf-8")


def _remove_outdated(folder: Path, name: str, quality: dict[str, Any]) -> None:
    """A folder holds one policy, and the reports of one that was replaced would pass for its."""
    for figures in folder.glob("*_quality.json"):
        stem = figures.name.removesuffix("_quality.json")
        earlier = quality if stem == name else _document(figures)
        is_outdated = "family" in earlier and earlier.get("recipe") != quality["recipe"]
        if is_outdated:
            _remove(folder, f"{stem}_quality")
        command = _document(folder / f"{stem}_evaluation.json").get("command", "")
        if (is_outdated or not earlier.get("success")) and "calib quantize" in command:
            _remove(folder, f"{stem}_evaluation")


def _document(path: Path) -> dict[str, Any]:
    with suppress(CalibError, OSError):
        return read_json(path)
    return {}


def _remove(folder: Path, stem: str) -> None:
    for suffix in (".html", ".json"):
        (folder / f"{stem}{suffix}").unlink(missing_ok=True)
