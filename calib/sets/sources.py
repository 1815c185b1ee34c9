"""Reopens the datasets that a set was made from."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import recording
from calib.contracts.dataset import Dataset
from calib.contracts.opening import open_reader
from calib.sets.metadata import DatasetRecord, Provenance


def reopen(
    record: DatasetRecord, provenance: Provenance, moved_to: str | PathLike[str] | None = None
) -> Dataset:
    """Open the dataset with the keys that the set used. Refuse it if it has changed since."""
    config = dict(record.reader or _reader_of_release(record, provenance))
    if moved_to is not None:
        config |= {"path": fspath(moved_to), "revision": None}
    elif record.commit:
        config |= {"path": record.location, "revision": record.commit}
    elif config.get("path") is not None:  # The demo dataset has no path.
        if not Path(record.location).exists():
            raise CalibError(f"{record.name} is no longer at {record.location}.")
        config["path"] = record.location
    with recording(quiet=True):  # The set has its warnings already.
        dataset = open_reader(config)
        if dataset.index.fingerprint != record.fingerprint:
            raise CalibError(f"{dataset.source.label} is not the data that the set was made from.")
    return dataset


def _reader_of_release(record: DatasetRecord, provenance: Provenance) -> dict[str, Any]:
    """Release 1.0.0 kept a dataset's keys only if it was the set's one dataset."""
    config: dict[str, Any] = provenance.config.get("dataset", {})
    if config.get("plugin", "mixture") != "mixture":
        return config
    known = record.model_dump(include={"name", "split", "convention", "orientation"})
    return {"plugin": "auto", "path": record.location, **known}
