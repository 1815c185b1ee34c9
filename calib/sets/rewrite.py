"""New sets from old ones: in another format, or several joined. Both stream, slice by slice."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.terminal import progress
from calib.contracts.format import Place
from calib.files.arrays import widened
from calib.files.fingerprints import fingerprint
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import differences
from calib.sets.frames import frames_table
from calib.sets.locate import open_set
from calib.sets.metadata import REPORT
from calib.sets.verify import require_intact
from calib.sets.writer import SLICE, SetWriter


def convert(
    source: CalibrationSet, folder: Path, format_name: str, overwrite: bool = False
) -> CalibrationSet:
    report = source.place.file(REPORT)
    attachments = {REPORT: report.read_bytes()} if report.is_file() else {}
    about = {**source.metadata, "provenance": _provenance(source)}
    place = Place(folder, source.name, len(source))
    return _rewrite([source], place, format_name, overwrite, source.frames, about, attachments)


def merge(
    sources: Sequence[CalibrationSet],
    folder: Path,
    name: str = "merged",
    format_name: str | None = None,
    overwrite: bool = False,
) -> CalibrationSet:
    first = sources[0]
    for other in sources[1:]:
        if found := differences(first, other):
            raise CalibError(
                f"{first.path / first.name} and {other.path / other.name} cannot be merged:\n"
                + "".join(f"  {line}\n" for line in found)
                + "Make them with the same checkpoint and model options."
            )
    datasets, rows = _join_datasets(sources)
    parts = [_provenance(source) for source in sources]
    provenance = {
        "recipe": fingerprint([part["recipe"] for part in parts]),
        "model": parts[0].get("model"),
        "datasets": datasets,
        "warnings": list(dict.fromkeys(w for part in parts for w in part.get("warnings", ()))),
        "merged_from": [{k: v for k, v in part.items() if k != "datasets"} for part in parts],
    }
    names = "+".join(dict.fromkeys(str(row["dataset"]) for row in rows))
    about = {**first.metadata, "dataset": names, "provenance": provenance}
    format_name = format_name or first.metadata["set"]["format"]
    place = Place(folder, name, len(rows))
    return _rewrite(sources, place, format_name, overwrite, frames_table(rows), about, {})


def _provenance(source: CalibrationSet) -> dict[str, Any]:
    return source.provenance or {"recipe": source.fingerprint()}


def _join_datasets(
    sources: Sequence[CalibrationSet],
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The datasets and frames of all sets. Different datasets of one name are told apart."""
    joined: dict[str, dict[str, Any]] = {}
    rows = []
    for source in sources:
        renamed = {}
        for dataset in source.provenance.get("datasets", ()):
            name = dataset["name"]
            if name in joined and joined[name]["fingerprint"] != dataset["fingerprint"]:
                name = renamed[dataset["name"]] = f"{name}@{dataset['fingerprint'][:8]}"
            entry = joined.setdefault(name, {**dataset, "name": name, "episodes": {}})
            entry["episodes"].update(dataset["episodes"])
        for row in source.frames.to_pylist():
            rows.append({**row, "dataset": renamed.get(row["dataset"], row["dataset"])})
    return list(joined.values()), rows


def _rewrite(
    sources: Sequence[CalibrationSet],
    place: Place,
    format_name: str,
    overwrite: bool,
    frames: pa.Table,
    about: Mapping[str, Any],
    attachments: Mapping[str, bytes],
) -> CalibrationSet:
    if any((s.path.resolve(), s.name) == (place.folder.resolve(), place.name) for s in sources):
        raise CalibError(f"{place.folder} holds the set that is being read. Choose another folder.")
    recipe, content = about["provenance"]["recipe"], sources[0].content
    writer = SetWriter(place, {"plugin": format_name}, content, recipe, overwrite=overwrite)
    with writer.opened():
        if writer.is_up_to_date():
            log.info("%s is up to date.", writer.path)
            return open_set(writer.path)
        writer.check_target()
        arrays = sources[0].stored(0).values()
        as_stored = map(widened, arrays) if writer.format.widens else arrays
        writer.require_space(place.count * sum(array.nbytes for array in as_stored))
        for source in sources:  # New checksums must not vouch for damaged data.
            if source.metadata_path:
                require_intact(source.metadata_path)
        done = writer.draft.done
        remaining = islice(((s, index) for s in sources for index in range(len(s))), done, None)
        with progress("Writing", place.count, "sample", done) as bar:
            while samples := [source.stored(index) for source, index in islice(remaining, SLICE)]:
                writer.append(samples)
                bar.update(len(samples))
        writer.finish(frames, about, attachments)
    return open_set(writer.path)
