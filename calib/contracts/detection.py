"""Tells a dataset's format from its files."""

from calib.base import registry
from calib.base.errors import CalibError
from calib.contracts.dataset_options import DatasetOptions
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
