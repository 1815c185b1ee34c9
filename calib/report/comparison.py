"""Several sets side by side: what differs in their making, their lengths and their coverage."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.terminal import format_size
from calib.contracts.sampler import Pool
from calib.files.publishing import written_whole
from calib.report.advice import JUDGED, advise, coverage_by_chance
from calib.report.page import render_page
from calib.report.report import Drawing, Report, Table
from calib.sets.calibration_set import CalibrationSet
from calib.sets.coverage import Survey, summarise, survey_set
from calib.sets.metadata import REPORT
from calib.sets.sources import reopen

Row = dict[str, Any]
_FIGURES = (
    *("frames", "episodes", "tasks", "possible_tasks", "seq_len_min", "seq_len_mean"),
    *("seq_len_max", "state_coverage", "action_coverage", "duplicates", "bytes"),
)
_SHARES = {"states": "state_coverage", "actions": "action_coverage", "duplicates": "duplicates"}


def compare(sets: Sequence[CalibrationSet]) -> list[Row]:
    pairs = enumerate(zip(sets, _differences(sets), strict=True))
    return [{"set": n, "differs": differs, **figures(samples)} for n, (samples, differs) in pairs]


def figures(samples: CalibrationSet) -> Row:
    """A set's row. Coverage that it does not record is measured, if its datasets are at hand."""
    record, provenance = samples.record, samples.record.provenance
    coverage, advice, lengths = provenance.coverage, provenance.advice, record.sequence_length_stats
    datasets, texts = (samples.frames[key].to_pylist() for key in ("dataset", "task"))
    if coverage is None and (surveys := _survey_again(samples)):
        coverage = summarise(surveys, zip(datasets, texts, strict=True))
        advice = advise(
            samples.content, len(samples), surveys, provenance.config.get("sampler", {})
        )
    tasks = len(set(filter(None, texts)))
    return {
        "name": samples.name,
        "frames": len(samples),
        "episodes": record.num_episodes,
        "tasks": coverage.tasks if coverage else tasks or None,
        "possible_tasks": coverage and coverage.possible_tasks,
        **{f"seq_len_{key}": getattr(lengths, key) or None for key in ("min", "mean", "max")},
        "state_coverage": coverage and coverage.state,
        "action_coverage": coverage and coverage.action,
        "coverage_by_chance": coverage and round(coverage_by_chance(datasets), 4),
        "duplicates": coverage and coverage.duplicates,
        "bytes": record.size,
        "warnings": provenance.warnings,
        "advice": advice if advice or (coverage and samples.content in JUDGED) else None,
        "result": str(samples.path),
    }


def is_set(row: Mapping[str, Any]) -> bool:
    return all(figure in row for figure in _FIGURES)


def shown(row: Mapping[str, Any]) -> Row:
    """A row's figures as people read them. A job that made no set has none."""
    if not is_set(row):
        return {key: value for key, value in row.items() if not isinstance(value, list | dict)}
    low, mean, high = (row[f"seq_len_{key}"] for key in ("min", "mean", "max"))
    possible = row["possible_tasks"]
    return {
        **{key: row.get(key) for key in ("set", "differs", "job", "overrides", "status")},
        "frames": row["frames"],
        "episodes": row["episodes"],
        "tasks": f"{row['tasks']}/{possible}" if possible else row["tasks"],
        "seq_len": low if low == high else f"{low}-{high} ({mean:.1f})",
        **{title: None if row[k] is None else f"{row[k]:.0%}" for title, k in _SHARES.items()},
        "advice": None if row["advice"] is None else len(row["advice"]),
        "warnings": len(row["warnings"]) or None,
        "size": format_size(row["bytes"]),
        "result": row["result"],
    }


def comparison_report(title: str, rows: Sequence[Row], folder: Path | None = None) -> Report:
    """If its page will lie in `folder`, it links to the sets' own pages. One for W&B cannot."""
    described = [
        (row, shown(row), folder and _link(row, folder)) if is_set(row) else (row, None, None)
        for row in rows
    ]
    columns = ("job", "overrides", "status", *_FIGURES, "advice", "result")
    joined = (row | {"advice": "\n".join(row.get("advice") or ())} for row in rows)
    table = Table(columns, [[row.get(column) for column in columns] for row in joined])
    report = Report(title, logged={"comparison": table})
    report.add("", Drawing("comparison.html", {"rows": described}))
    return report


def write_comparison(page: Path, title: str, rows: Sequence[Row]) -> None:
    with written_whole(page) as draft:
        report = comparison_report(title, rows, page.parent)
        draft.write_text(render_page(report), "utf-8", "replace")
    log.info("Comparison: %s", page)


def _link(row: Row, folder: Path) -> str | None:
    """The link is relative, so that it still holds when the outputs are moved together."""
    report = Path(row["result"], row["name"] + REPORT)
    if not report.is_file():
        return None
    return quote(os.fsencode(Path(os.path.relpath(report, folder)).as_posix()))


def _survey_again(samples: CalibrationSet) -> list[Survey]:
    provenance = samples.record.provenance
    try:
        if any(record.commit for record in provenance.datasets):
            raise CalibError("It would take a download.")
        datasets = [reopen(record, provenance) for record in provenance.datasets]
        pools = [
            Pool(record.name, d.episodes, [e.steps for e in d.episodes], d.trajectory)
            for record, d in zip(provenance.datasets, datasets, strict=True)
        ]
        keys = provenance.config.get("sampler")
        sampler = registry.build("sampler", keys) if keys else None
        return survey_set(samples.frames.to_pylist(), datasets, pools, sampler)
    except CalibError as error:
        log.info("The coverage of %s is not known: %s", samples.path, error)
        return []


def _differences(sets: Sequence[CalibrationSet]) -> list[str]:
    """Each set's values of the keys that vary, without those that follow from a group's option."""
    made = [dict(_settings(samples)) for samples in sets]
    typed = {key for samples in sets for key in _typed(samples)}
    keys = dict.fromkeys(key for settings in made for key in settings)
    varying = [key for key in keys if any(m.get(key) != made[0].get(key) for m in made)]
    told = [k for k in varying if "." not in k or k in typed or k.split(".")[0] not in varying]
    told = [key for key in told if key != "name"] or told
    if not told:
        return [f"id={samples.record.set.id or samples.fingerprint()[:12]}" for samples in sets]
    return [" ".join(f"{key}={_text(m[key])}" for key in told if key in m) for m in made]


def _settings(samples: CalibrationSet) -> Iterator[tuple[str, Any]]:
    typed = _typed(samples)
    for key, value in samples.record.provenance.config.items():
        if isinstance(value, dict):
            yield key, typed.get(key, value.get("plugin"))
            yield from ((f"{key}.{name}", v) for name, v in value.items() if name != "plugin")
        elif key != "targets_only":
            yield key, value
    # These three are taken as they are now, since the set may have been converted or merged.
    yield from {"name": samples.name, "format": samples.record.set.format}.items()
    yield "content", samples.content


def _typed(samples: CalibrationSet) -> dict[str, str]:
    words = (word.partition("=") for word in shlex.split(samples.record.provenance.command))
    return {key.lstrip("+"): value for key, equals, value in words if equals}


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
