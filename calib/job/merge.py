"""`calib merge`: one set from several, with a report of its own."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.base.spacing import evenly_spaced
from calib.contracts.format import Place
from calib.files.fingerprints import fingerprint
from calib.job.producer import tokens_by_kind
from calib.report.advice import advise
from calib.report.page import render_page
from calib.report.set_report import SAMPLES_PICTURED, set_report, thumbnails_in
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import differences
from calib.sets.frames import frames_table
from calib.sets.metadata import REPORT, DatasetRecord, Origin, Provenance
from calib.sets.rewrite import origin_of, require_sources_intact, rewrite


def merge(
    sources: Sequence[CalibrationSet],
    folder: Path,
    name: str = "merged",
    format_name: str | None = None,
    overwrite: bool = False,
) -> CalibrationSet:
    first = sources[0]
    for one, other in combinations(sources, 2):  # Two later sets may disagree with each other.
        if found := differences(one, other):
            raise CalibError(
                f"{one.path / one.name} and {other.path / other.name} cannot be merged:\n"
                + "".join(f"  {line}\n" for line in found)
                + "Make them with the same checkpoint and model options."
            )
    require_sources_intact(sources)
    datasets, rows = _join_datasets(sources)
    parts = [origin_of(source).provenance for source in sources]
    provenance = Provenance(
        recipe=fingerprint([part.recipe for part in parts]),
        model=parts[0].model,
        datasets=datasets,
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        advice=advise(first.content, len(rows), (), {}),
        merged_from=[part.as_dict(without={"datasets"}) for part in parts],
    )
    names = "+".join(dict.fromkeys(str(row["dataset"]) for row in rows))
    origin = Origin(first.record.hidden_dim, names, first.record.model, provenance)
    frames, attachments = frames_table(rows), {}
    if first.content != "targets":
        pages = (source.place.file(REPORT) for source in sources)
        pictured = [found for page in pages if page.is_file() for found in thumbnails_in(page)]
        thumbnails = evenly_spaced(pictured, SAMPLES_PICTURED)
        report = set_report(name, origin, frames, _tokens_by_kind(sources), thumbnails)
        attachments[REPORT] = render_page(report).encode()
    place, format_name = Place(folder, name, len(rows)), format_name or first.record.set.format
    return rewrite(sources, place, format_name, overwrite, frames, origin, attachments)


def _join_datasets(
    sources: Sequence[CalibrationSet],
) -> tuple[list[DatasetRecord], list[dict[str, Any]]]:
    """The datasets and frames of all sets. Different datasets with one name get a suffix."""
    joined: dict[str, DatasetRecord] = {}
    rows = []
    for source in sources:
        renamed = {}
        for dataset in source.record.provenance.datasets:
            name = dataset.name
            if name in joined and joined[name].fingerprint != dataset.fingerprint:
                name = renamed[dataset.name] = f"{name}@{dataset.fingerprint[:8]}"
            fresh = dataset.model_copy(update={"name": name, "episodes": {}})
            joined.setdefault(name, fresh).episodes.update(dataset.episodes)
        for row in source.frames.to_pylist():
            rows.append({**row, "dataset": renamed.get(row["dataset"], row["dataset"])})
    return list(joined.values()), rows


def _tokens_by_kind(sources: Sequence[CalibrationSet]) -> Counter[str]:
    total: Counter[str] = Counter()
    for source in sources:
        for index in range(len(source) if source.content == "embeddings" else 0):
            total.update(tokens_by_kind(source.stored(index)))
    return total
