"""Opens the dataset that a config describes, and detects its format if none is named."""

from collections.abc import Mapping
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError, shortlist
from calib.base.notices import log, warn
from calib.contracts.dataset import Dataset, DatasetOptions
from calib.files.source import open_source


class UnknownFormatError(CalibError):
    """No reader recognises what is at a location."""


def detect_format(path: str | None, revision: str | None = None) -> str:
    options = DatasetOptions.parse({"path": path, "revision": revision}, "dataset")
    if options.path is None:
        raise CalibError("dataset=auto needs a location. Add dataset.path=FOLDER.")
    source = open_source(options.path, options.revision, "dataset", "dataset.path")
    names = registry.names("dataset")
    found = [name for name in names if registry.find("dataset", name).recognises(source)]
    if len(found) == 1:
        return found[0]
    if found:
        raise CalibError(
            f"{source.label} holds data in several formats ({', '.join(found)}). "
            f"Point dataset.path at one dataset, or choose with dataset={found[0]}."
        )
    raise UnknownFormatError(
        f"{source.label} is not a dataset in a known format. Point dataset.path at a dataset's "
        "own folder; docs/datasets.md shows what each format holds."
    )


def open_reader(config: Mapping[str, Any]) -> Dataset:
    """Open the dataset without indexing it."""
    if config["plugin"] == "auto":
        config = {**config, "plugin": detect_format(config.get("path"), config.get("revision"))}
    dataset: Dataset = registry.build("dataset", config)
    return dataset


def build_dataset(config: Mapping[str, Any]) -> Dataset:
    """Open and index the dataset, and warn of whatever is missing or damaged."""
    dataset = open_reader(config)
    index = dataset.index
    if not index.episodes:
        problems = shortlist(index.damaged + index.missing, 3) or "it lists none"
        advice = "" if index.damaged else " Check that the copy is complete."
        raise CalibError(
            f"{dataset.source.label} has no episode that can be read: {problems.rstrip('.')}."
            + advice
        )
    dataset.rig.in_order()  # A mistyped camera is an error even if the model would not use it.
    report_faults(dataset)
    for note in index.notes:
        log.info("%s: %s", dataset.name, note)
    return dataset


def report_faults(dataset: Dataset) -> None:
    index = dataset.index
    if index.missing:
        warn(f"{dataset.name} is a partial copy. Missing: {shortlist(index.missing)}.")
    if index.damaged:
        warn(f"{dataset.name} has damaged data, which is left out: {shortlist(index.damaged, 3)}")
    for warning in index.warnings:
        warn(f"{dataset.name}: {warning}")
