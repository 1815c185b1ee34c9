"""The report of a compact policy, and that of a dry run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.base.terminal import format_size
from calib.evaluate.report import conditions, success_by_task, verdict_of
from calib.evaluate.results import closed_evaluation
from calib.files.compact import MANIFEST, ROTATED
from calib.quantize.policy.allocation_picture import darkness, grids
from calib.quantize.policy.speed_report import add_speed
from calib.quantize.result import Result
from calib.quantize.sweep_plot import sweep_figures
from calib.report.report import (
    Code,
    Details,
    Drawing,
    Gallery,
    Note,
    Picture,
    Report,
    Table,
    Tile,
    error_table,
    numbers,
)
from calib.report.thumbnails import thumbnails
from calib.sets.calibration_set import CalibrationSet
from calib.sets.locate import open_set
from calib.sets.metadata import metadata_files, read_metadata

Quality = Mapping[str, Any]

_ANSWERS = {"actions": "action", "values": "value", "logits": "logit"}
_YARDSTICKS = {
    "plain": "the same types, rounded plainly",
    "steps": "the original, with as many steps",
    "noise": "the original, with other noise",
}
_OTHER_ERRORS = {
    "kl": "KL from the original, in nats",
    "value_error": "Mean absolute error, in seconds",
}
_GROUPS = (
    "yardsticks",
    "error_by_target",
    "error_by_kind",
    "error_by_part",
    "memory_bytes",
    "latency_seconds",
)
_TASKS_LISTED = 20


def policy_report(result: Result) -> Report:
    report, quality = _begin(result)
    report.warnings, report.files = quality["warnings"], result.files
    report.artifact = result.policy / MANIFEST
    add_speed(report, quality)
    original = format_size(quality["original_bytes"])
    report.tiles.append(Tile(format_size(quality["bytes"]), "on disk", f"original: {original}"))
    report.tiles.append(Tile(f"{quality['bits_per_weight']:.2f}", "bits per weight"))
    if quality["success"]:
        _add_success(report, quality, result.files.get("episodes"))
    _add_error(report, quality)
    _add_sizes(report, quality)
    if quality["holdout"]:
        _add_sources_of_error(report, quality, result.errors_by_dimension())
    _add_types(report, quality, result.files.get("recipe"))
    command = Code(quality["command"]) if quality["command"] else None
    report.add("How it was made", _origin(quality), command)
    notes = [note if note.endswith(".") else Code(note) for note in quality["deployment"]]
    serving = () if Code(quality["run"]) in notes else ("As a server:", Code(quality["run"]))
    report.add("To run it", "From Python:", Code(quality["load"]), *serving, *notes, printed=True)
    report.logged = _logged(quality, result.errors_by_dimension())
    return report


def dry_run_report(result: Result) -> Report:
    report, quality = _begin(result)
    _add_types(report, quality, None)
    report.add("", Table(None, [row[:2] for row in _origin(quality).rows]), printed=True)
    size, original = map(format_size, (quality["bytes"], quality["original_bytes"]))
    plan = f"Dry run: about {size} (from {original}) would go to {result.policy}"
    report.add("", plan, _dropped(quality), printed=True)
    return report


def _begin(result: Result) -> tuple[Report, Quality]:
    quality = result.quality
    assert quality is not None
    bits = quality["bits_per_weight"]
    spent = f": {bits:.2f} bits per weight in" if bits else ", in"
    lead = (
        f"{quality['family']} with {_asked_for(quality)} and method={quality['method']}{spent} "
        f"{_listed(quality['parts'])}."
    )
    measured = result.files.get(quality.get("folder", ""), result.policy)
    row = {"result": str(measured), **sweep_figures(quality)}
    return Report(result.name, lead, row=row | {"size": format_size(quality["bytes"])}), quality


def _asked_for(quality: Quality) -> str:
    """The key that chose the types, as it is typed."""
    keys = {"bits": "bits", "size": "size", "recipe": "recipe_file", "type": "type"}
    key, value = next((k, quality[name]) for k, name in keys.items() if quality.get(name))
    if isinstance(value, int) and key == "size":
        return f"size={value / 10**6:g}MB"
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"


def _add_success(report: Report, quality: Quality, films: Path | None) -> None:
    evaluation = closed_evaluation(quality["success"])
    baseline = evaluation.baseline
    before = f"original: {baseline.score.success_rate:.0%}" if baseline else ""
    report.tiles.append(Tile(f"{evaluation.success_rate:.0%}", "success", before))
    report.verdicts += verdict_of(evaluation)
    note = Note(conditions(evaluation), (films.name, "Watch the episodes.") if films else None)
    table = success_by_task(evaluation, "original")
    report.add("Success against the original", note, *table, printed=True)


def _add_error(report: Report, quality: Quality) -> None:
    name = f"relative {_ANSWERS.get(quality.get('answer', ''), 'action')} error"
    if not quality["holdout"]:
        advice = "None was measured. Add holdout=SET, or holdout_frames=64 with a dataset."
        report.add(name.capitalize(), advice, printed=True, half=True)
        return
    error, by_kind = quality["relative_action_error"], quality.get("error_by_kind", {})
    report.tiles.append(Tile(f"{error:#.3g}", name))
    if "gripper" in by_kind:
        report.tiles.append(Tile(f"{by_kind['gripper']:#.3g}", "relative gripper error"))
    errors = [("this policy", error), *((f"its {k} alone", v) for k, v in by_kind.items())]
    errors.append(("this policy, on moved and relit frames", quality["shifted_action_error"]))
    errors += [
        (f"as {target} rounds inputs", v) for target, v in quality["error_by_target"].items()
    ]
    for key, title in _YARDSTICKS.items():
        is_itself = key == "plain" and quality["method"] == "plain"
        if quality["yardsticks"][key] is not None and not is_itself:
            errors.append((title, quality["yardsticks"][key]))
    note = Note(
        "This is ‖quantized - original‖ / ‖original‖, over the answers to the same frames and "
        "noise. It is not a success rate, because a bias hurts more than scatter."
    )
    table = error_table([f"on {quality['holdout']['frames']} held-out frames", "error"], errors)
    others = (f"{v}: {quality[k]:.3g}" for k, v in _OTHER_ERRORS.items() if quality[k] is not None)
    report.add(name.capitalize(), note, table, *others, *_remarks(quality), printed=True, half=True)


def _remarks(quality: Quality) -> Iterator[str]:
    if target := quality["imitated"]:
        yield f"These errors count {target}'s rounding of inputs, which was imitated in PyTorch."
    if worst := quality.get("worst_action"):
        yield (
            f"The worst single action is off by {worst['error']:.0%} of a typical action. It is "
            f"number {worst['position'] + 1} of the chunk at step {worst['step']} of episode "
            f"{worst['episode']}."
        )
    if jerk := quality.get("jerk_ratio"):
        yield f"The motion's jerk within a chunk is {jerk:.2f} times the original's."


def _add_sizes(report: Report, quality: Quality) -> None:
    memory = quality["memory_bytes"]
    pairs = {
        "on disk": (quality["original_bytes"], quality["bytes"]),
        f"in memory, the original as {quality['dtype']}": (memory["original"], memory["compact"]),
    }
    rows = [[k, format_size(a), format_size(b), f"{b / a:.2f}"] for k, (a, b) in pairs.items()]
    table = Table(["", "original", "quantized", "ratio"], rows)
    report.add("Size and memory", table, _dropped(quality), printed=True, half=True)


def _dropped(quality: Quality) -> str:
    """Say how much of the saving is not due to rounding."""
    unread, whole = quality["unread_bytes"], quality["original_bytes"]
    if not unread:
        return ""
    return (
        f"Of the original's {format_size(whole)}, {format_size(unread)} are tensors that acting "
        "never reads. They are dropped, not rounded."
    )


def _add_sources_of_error(
    report: Report, quality: Quality, by_dimension: list[tuple[str, float]]
) -> None:
    parts, tasks = (
        sorted(quality[key].items(), key=lambda item: -item[1])
        for key in ("error_by_part", "error_by_task")
    )
    note = Note("Each error is measured with only that part rounded, so they do not add up.")
    report.add("By part", note, error_table(["part", "error"], parts), half=True)
    if by_dimension:
        note = Note("These are mean absolute errors, in the policy's units.")
        report.add("By dimension", note, error_table(None, by_dimension), half=True)
    more = len(tasks) - _TASKS_LISTED
    report.add(
        "By task, the worst first",
        error_table(["task", "error"], tasks[:_TASKS_LISTED]),
        Note(f"The JSON file lists {more} more.") if more > 0 else None,
    )
    holdout, pictures = _open_holdout(quality["holdout"]), []
    for frame in quality["worst_frames"]:
        images = holdout.observation(frame["index"]).images.values()
        latest = thumbnails([image[-1] if image.ndim == 4 else image for image in images])
        remark = f": error {frame['error']:#.3g}"
        pictures.append(Picture(frame["task"], frame["episode"], frame["step"], latest, remark))
    note = Note("Each error is divided by the size of a typical frame's answer.")
    report.add("The worst frames", note, Gallery(pictures))


def _open_holdout(described: Mapping[str, Any]) -> CalibrationSet:
    """The holdout is found by its id, since its folder may hold several sets."""
    for path in metadata_files(Path(described["location"])):
        with suppress(CalibError):
            if read_metadata(path).set.id == described["id"]:
                return open_set(path)
    raise CalibError(f"The holdout in {described['location']} is gone. Run the command again.")


def _add_types(report: Report, quality: Quality, recipe: Path | None) -> None:
    """A dry run with a budget has no allocation yet, and so shows only the exceptions."""
    allocation = quality.get("allocation") or ()
    by_part, by_treatment, rows = defaultdict(list), defaultdict(list), []
    for item in allocation:
        by_part[item["part"]].append(item)
    for part, items in by_part.items():
        weights = sum(item["weights"] for item in items)
        bits = sum(item["weights"] * item["bits"] for item in items)
        kinds = Counter(item["type"] or "kept" for item in items)
        types = ", ".join(f"{count}×{kind}" for kind, count in kinds.most_common())
        rows.append([part, types, f"{weights / 10**6:.3g} M", f"{bits / weights:.2f}"])
        rows[-1].append(format_size(bits / 8))
    table = Table(["part", "matrices", "weights", "bits", "size"], rows, text_columns=2)
    values = {"grids": grids(allocation), "darkness": darkness, "recipe": recipe}
    values["has_rotations"] = any(item["type"] == ROTATED for item in allocation)
    for name, treatment in quality["exceptions"].items():
        by_treatment[treatment].append(name)
    exceptions = [
        Details(f"{len(names)} {'matrices' if names[1:] else 'matrix'}, {done}", "\n".join(names))
        for done, names in sorted(by_treatment.items(), key=lambda item: -len(item[1]))
    ]
    chosen = (table, Drawing("allocation.html", values)) if allocation else ()
    report.add("Where the bits went", *chosen, *exceptions, printed=True)


def _origin(quality: Quality) -> Table:
    checkpoint = quality["checkpoint"]
    version = str(checkpoint["commit"] or checkpoint["fingerprint"])
    rows = [["checkpoint", checkpoint["location"], version[:12]]]
    for title, key in (("calibration", "set"), ("holdout", "holdout")):
        samples = quality[key] or {}
        datasets = samples.get("datasets", ())
        source = f" of {samples['episodes']} episodes in " if datasets else ""
        source += _listed([dataset["location"] for dataset in datasets])
        counted = f"{samples['frames']} frames{source}" if samples else "none"
        rows.append([title, counted, samples.get("id", "")[:12]])
    rows.append(["seed", str(quality["seed"]), ""])
    return Table(["", "made from", "fingerprint"], rows, text_columns=2)


def _logged(quality: Quality, by_dimension: list[tuple[str, float]]) -> dict[str, Any]:
    tables = {
        "error_by_task": Table(["task", "error"], [*(quality.get("error_by_task") or {}).items()]),
        "error_by_dimension": Table(["dimension", "error"], by_dimension),
        "exceptions": Table(["tensor", "treatment"], [*quality["exceptions"].items()]),
        **{
            key: Table.of(quality[key])
            for key in ("worst_frames", "allocation")
            if quality.get(key)
        },
    }
    figures = numbers(quality) | numbers(sweep_figures(quality))
    for group in _GROUPS:
        figures |= numbers(quality.get(group) or {}, f"{group}/")
    for policy, stages in quality["latency_by_stage"].items():
        figures |= numbers(stages, f"latency_by_stage/{policy}/")
    figures |= numbers({"worst_action": quality.get("worst_action", {}).get("error")})
    return figures | {key: table for key, table in tables.items() if table.rows}


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
