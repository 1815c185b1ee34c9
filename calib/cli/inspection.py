"""`calib inspect`: what a set, a dataset or a checkpoint holds, or how several sets differ."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any

from calib.base.errors import CalibError, shortlist
from calib.base.paths import user_path
from calib.base.terminal import format_size, print_table
from calib.cli.sweep import Row, print_rows, saved_rows
from calib.contracts.opening import UnknownFormatError, build_dataset, detect_format
from calib.files.arrays import type_name
from calib.files.compact import ONNX_FORMAT, read_manifest
from calib.report.advice import coverage_by_chance
from calib.report.comparison import compare, shown, write_comparison
from calib.sets.calibration_set import CalibrationSet
from calib.sets.locate import NotASetError, open_set
from calib.sets.metadata import FRAMES, metadata_files
from calib.tracking.artifacts import find_index, is_policy, load_set, local_path, read_stored

_TASKS_SHOWN = 20
_PAGE_MARK = b"<h2>Each set</h2>"  # Every release's comparison has this heading.


def inspect_or_compare(
    locations: Sequence[str], split: str | None, as_json: bool, page: Path | None
) -> None:
    if rows := _rows_to_compare(locations):
        _print_comparison(rows, as_json, page)
    elif page:
        raise CalibError("--html writes a comparison. Give several sets, or a sweep's folder.")
    else:
        inspect(locations[0], split, as_json)


def inspect(location: str, split: str | None, as_json: bool) -> None:
    summary, rows = _describe(location, split)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    print_table(None, [(title, value) for title, value in rows if value not in (None, "")])
    if "tasks" in summary:
        _print_tasks(summary)


def _describe(location: str, split: str | None) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """The summary of whatever lies at a location, and the lines that show it."""
    try:
        path = local_path(location)
        if (index := find_index(path)) and is_policy(index):
            summary = _compact_summary(index)
            return summary, [*_checkpoint_rows(summary), *_compact_rows(summary["compact"])]
        summary = _set_summary(open_set(path))
    except NotASetError as error:
        return _describe_input(location, split, error)
    return summary, _set_rows(summary)


def _describe_input(
    location: str, split: str | None, not_a_set: CalibError
) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    is_local = user_path(location).exists()
    if not is_local and ("/" not in location or location.startswith(("/", ".", "~"))):
        raise not_a_set
    try:
        format_name = detect_format(location)
    except CalibError as not_a_dataset:
        if is_local and not isinstance(not_a_dataset, UnknownFormatError):
            raise
        summary = _checkpoint_summary(location, not_a_dataset)
        return summary, _checkpoint_rows(summary)
    summary = _dataset_summary(location, format_name, split)
    return summary, _dataset_rows(summary)


def _checkpoint_summary(location: str, not_a_dataset: CalibError) -> dict[str, Any]:
    from calib.policy.recognition import NotACheckpointError, UnknownModelError, describe_checkpoint

    try:
        return describe_checkpoint(location)
    except CalibError as error:
        is_unsure = isinstance(error, NotACheckpointError) or not user_path(location).exists()
        if isinstance(error, UnknownModelError) or not is_unsure:
            raise
        raise CalibError(
            f"{location} is neither a set, a dataset nor a checkpoint.\n"
            f"  As a dataset: {not_a_dataset}\n  As a checkpoint: {error}"
        ) from None


def _checkpoint_rows(summary: Mapping[str, Any]) -> list[tuple[str, Any]]:
    sizes = summary["bytes_by_part"] or {}
    plain = ["checkpoint", "family", "variant", "answer"]
    plain += ["state_width", "action_width", "chunk", "statistics"]
    return [
        *((key.replace("_", " "), summary[key]) for key in plain),
        ("cameras", ", ".join(summary["cameras"] or ())),
        ("robots", shortlist(filter(None, summary["robots"] or ()), 30)),
        ("size", format_size(sum(sizes.values())) if sizes else None),
        *((f"  {part}", format_size(size)) for part, size in sizes.items() if size),
        *(("problem", problem) for problem in summary["problems"]),
    ]


def _compact_summary(index: Path) -> dict[str, Any]:
    from calib.policy.recognition import describe_checkpoint

    stored, manifest = read_stored(index), read_manifest(index)
    types = Counter(manifest.types.values())
    compact = {"id": stored.id, "bytes": stored.size, "types": dict(types.most_common())}
    return describe_checkpoint(str(index.parent)) | {"compact": stored.summary | compact}


def _compact_rows(compact: Mapping[str, Any]) -> list[tuple[str, Any]]:
    made, kind = compact["provenance"], "ONNX" if compact["format"] == ONNX_FORMAT else "compact"
    return [
        (kind, f"version {compact['version']}, {format_size(compact['bytes'])} on disk"),
        ("  original", f"{made['checkpoint']['location']}, {format_size(made['original_bytes'])}"),
        ("  types", ", ".join(f"{count} {kind}" for kind, count in compact["types"].items())),
        ("  bits per weight", f"{made['bits_per_weight']:.2f} in {', '.join(made['parts'])}"),
        ("  method", f"{made['method']}, on {made['set']['frames']} frames, seed {made['seed']}"),
        ("command", made["command"]),
        *(("warning", warning) for warning in made["warnings"]),
    ]


def _print_tasks(summary: Mapping[str, Any]) -> None:
    tasks = sorted(summary["tasks"].items(), key=lambda item: -item[1])
    print()
    unit = "frames" if "set" in summary else "episodes"
    print_table((unit, "task"), [(n, task or "(none)") for task, n in tasks[:_TASKS_SHOWN]])
    if len(tasks) > _TASKS_SHOWN:
        print(f"and {len(tasks) - _TASKS_SHOWN} more tasks; --json lists them all")


def _set_summary(samples: CalibrationSet) -> dict[str, Any]:
    first = samples.stored(0)
    return {
        **samples.metadata,
        "path": str(samples.path),
        "coverage_by_chance": round(coverage_by_chance(samples.frames["dataset"].to_pylist()), 4),
        "arrays": {key: f"{type_name(array)} {list(array.shape)}" for key, array in first.items()},
        "tasks": dict(Counter(task or "" for task in samples.frames["task"].to_pylist())),
    }


def _set_rows(summary: Mapping[str, Any]) -> list[tuple[str, Any]]:
    provenance, lengths = summary.get("provenance", {}), summary["sequence_length_stats"]
    tokens = f"{lengths['min']} to {lengths['max']}, of width {summary['hidden_dim']}"
    coverage = provenance.get("coverage") or {}
    covered = [signal for signal in ("state", "action") if coverage.get(signal) is not None]
    shares = ", ".join(f"{coverage[signal]:.0%} of {signal}s" for signal in covered)
    return [
        ("set", f"{summary['set']['name']} in {summary['path']}"),
        ("format", f"{summary['set']['format']}, holding {summary['set']['content']}"),
        ("size", format_size(sum(file["size"] for file in summary["files"].values()))),
        ("model", summary["model"]),
        ("dataset", summary["dataset"]),
        ("frames", summary["num_frames"]),
        ("episodes", summary["num_episodes"]),
        ("tokens", tokens if lengths["max"] else None),
        *((f"  {key}", shape) for key, shape in summary["arrays"].items()),
        ("coverage", shares and f"{shares} (random frames: {summary['coverage_by_chance']:.0%})"),
        ("command", provenance.get("command")),
        *(("warning", warning) for warning in provenance.get("warnings", ())),
        *(("advice", advice) for advice in provenance.get("advice", ())),
    ]


def _dataset_summary(location: str, format_name: str, split: str | None) -> dict[str, Any]:
    dataset = build_dataset(
        {"plugin": format_name, "path": location, "split": split, "on_error": "skip"}
    )
    signals, lengths = dataset.example().arrays(), [e.length for e in dataset.episodes]
    sizes, damaged = {}, list(dataset.index.damaged)
    for camera in () if dataset.source.commit else dataset.cameras:  # No video is downloaded.
        with dataset.tolerating(damaged):
            sizes[camera] = list(dataset.frame_size(0, 0, camera))
    return {
        "dataset": dataset.name,
        "format": format_name,
        "split": dataset.split,
        "episodes": len(dataset.episodes),
        "steps": sum(lengths),
        "lengths": {"min": min(lengths), "median": median_low(lengths), "max": max(lengths)},
        "fps": dataset.fps,
        "convention": dataset.convention and dataset.convention.name,
        "cameras": dataset.cameras,
        "frame_sizes": sizes,
        "default_cameras": dataset.rig.in_order(),
        "signals": {name: list(v.shape[1:]) for name, v in signals.items() if name != "step"},
        "missing": dataset.index.missing,
        "damaged": damaged,
        "names": {"state": dataset.names("state"), "action": dataset.names("action")},
        "notes": dataset.index.notes,
        "warnings": [
            *dataset.index.warnings,
            *filter(None, [dataset.colour_doubt(dataset.cameras)]),
        ],
        "tasks": dict(Counter(episode.task for episode in dataset.episodes)),
    }


def _dataset_rows(summary: Mapping[str, Any]) -> list[tuple[str, Any]]:
    signals = summary["signals"]
    absent = [name for name in ("state", "action", "time") if name not in signals]
    if blank := summary["tasks"].get(""):
        absent.append(f"the instruction of {blank} episodes")
    widths = (f"{name} {'×'.join(map(str, shape))}".strip() for name, shape in signals.items())
    return [
        *(
            (key, summary[key])
            for key in ("dataset", "format", "split", "episodes", "steps", "fps")
        ),
        ("lengths", "{min} to {max} steps, median {median}".format(**summary["lengths"])),
        ("tasks", sum(1 for task in summary["tasks"] if task)),
        ("convention", summary["convention"] or "unknown (set dataset.convention)"),
        ("cameras", ", ".join(summary["cameras"]) or "none"),
        *((f"  {c}", f"{width}×{height}") for c, (height, width) in summary["frame_sizes"].items()),
        ("  used by default", ", ".join(summary["default_cameras"])),
        ("signals", ", ".join(widths)),
        *((f"  {signal}", ", ".join(names)) for signal, names in summary["names"].items()),
        ("not recorded", ", ".join(absent)),
        ("missing", shortlist(summary["missing"])),
        ("damaged", shortlist(summary["damaged"])),
        *(("note", note) for note in summary["notes"]),
        *(("warning", warning) for warning in summary["warnings"]),
    ]


def _rows_to_compare(locations: Sequence[str]) -> list[Row]:
    """A row for each of several sets, or of those in a folder or a sweep; otherwise none."""
    sets: list[str | Path] = []
    for location in locations:
        folder = user_path(location)
        if rows := saved_rows(folder):
            if len(locations) == 1:
                return rows
            sets += [row["result"] for row in rows if row["status"] == "ok"]
        elif len(own := metadata_files(folder)) == 1:
            sets.append(location)
        else:
            sets += own or _sets_below(folder) or [location]
    return [] if sets == [locations[0]] else compare([load_set(location) for location in sets])


def _sets_below(folder: Path) -> list[Path]:
    """The sets in a folder's subfolders, unless the folder is a dataset or a checkpoint."""
    holders = {path.parent for path in folder.glob(f"[!.]*/*{FRAMES}")}
    if not holders or (folder / "config.json").exists():
        return []
    with suppress(CalibError):
        detect_format(str(folder))
        return []
    return [file for holder in sorted(holders) for file in metadata_files(holder)]


def _print_comparison(rows: Sequence[Row], as_json: bool, page: Path | None) -> None:
    if page and page.is_file() and _PAGE_MARK not in page.read_bytes():
        raise CalibError(f"{page} exists, and is not a comparison. Give --html another name.")
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_rows([shown(row) for row in rows])
        told = [(r.get("job", r.get("set")), line) for r in rows for line in r.get("advice") or ()]
        if told:
            print()
            print_table(("", "advice"), told)
    if page:
        write_comparison(page, "Comparison", rows)
