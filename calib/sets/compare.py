"""Finds out whether two sets can be merged, and which episodes they share."""

from collections.abc import Iterator
from typing import Any

from calib.base.errors import shortlist
from calib.files.fingerprints import fingerprint
from calib.policy.needs import disagreement
from calib.sets.calibration_set import CalibrationSet
from calib.sets.metadata import DatasetRecord

_LONGEST_SHOWN = 120


def differences(a: CalibrationSet, b: CalibrationSet) -> list[str]:
    """The differences that keep two sets from serving as calibration data for one model."""
    first, second = _model_facts(a), _model_facts(b)
    found = [
        f"{key}: {first.get(key)} against {second.get(key)}"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    ours, theirs = a.record.provenance, b.record.provenance
    known = {dataset.fingerprint: dataset for dataset in ours.datasets}
    alike = ours.versions and ours.versions.get("calib") == theirs.versions.get("calib")
    for dataset in theirs.datasets:
        found += _read_differently(known.get(dataset.fingerprint, dataset), dataset, bool(alike))
    judged = [d for made in (ours, theirs) for d in made.datasets if _follows_names(d)]
    for signal in ("state", "action"):
        if differing := disagreement(signal, [(d.name, d.fed_names(signal)) for d in judged]):
            found.append(f"{differing} (dataset.column_order)")
    one, two = (made.model.checkpoint if made.model else None for made in (ours, theirs))
    if one and two:
        shared = one.files.keys() & two.files.keys()
        changed = sorted(name for name in shared if one.files[name] != two.files[name])
        if one.commit and two.commit and one.commit != two.commit:
            changed.append("their commit")
        if changed:
            found.append(
                f"checkpoint: {one.location} and {two.location} differ in {shortlist(changed)}"
            )
    return found


def _read_differently(one: DatasetRecord, two: DatasetRecord, one_version: bool) -> Iterator[str]:
    """How two sets differ in reading one dataset, such as in its cameras or its scaling.

    A later calib may record more choices, so across versions only those that both record count.
    """
    first, second = (
        {key: getattr(d, key) for key in ("cameras", "orientation", "bgr", "convention")}
        | d.choices
        for d in (one, two)
    )
    for key in first | second if one_version else filter(second.__contains__, first):
        ours, theirs = str(first.get(key)), str(second.get(key))  # The order must match too.
        if ours != theirs:
            shown = f"{ours} against {theirs}" if len(ours) < _LONGEST_SHOWN else "other values"
            yield f"{key} of {two.name}: {shown}"


def _follows_names(dataset: DatasetRecord) -> bool:
    """Whether the columns were put in order by their names before the policy got them."""
    return "state_statistics" in dataset.choices and dataset.reader.get("column_order") != "stored"


def _model_facts(samples: CalibrationSet) -> dict[str, Any]:
    model = samples.record.provenance.model
    return {
        "content": samples.content,
        "model": model.plugin if model else f"unrecorded ({samples.record.model})",
        "width": samples.record.hidden_dim,
        **{f"layout.{key}": value for key, value in (model.layout if model else {}).items()},
    }


def shared_episodes(a: CalibrationSet, b: CalibrationSet) -> set[tuple[str, int]]:
    """The dataset and number of each episode of `b` that `a` has too.

    Episodes are compared by content, so a copy in another split or dataset counts.
    """
    known = {one for ids in _episode_ids(a).values() for one in ids}
    return {episode for episode, ids in _episode_ids(b).items() if ids & known}


def _episode_ids(samples: CalibrationSet) -> dict[tuple[str, int], set[str]]:
    """For each episode, the fingerprint of its content and its place in its dataset.

    Where a dataset had no signals, calib 1.1 and earlier recorded a fingerprint of the episode's
    length alone, and only the place can be compared.
    """
    ids = {}
    for dataset in samples.record.provenance.datasets:
        for number, episode in dataset.episodes.items():
            content = {episode.fingerprint} - {fingerprint(episode.length, "")}
            place = f"{dataset.fingerprint} {dataset.split} {number}"
            ids[dataset.name, int(number)] = content | {place}
    return ids
