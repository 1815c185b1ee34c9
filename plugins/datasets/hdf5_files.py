"""Opens HDF5 files without following their links, and tells what layout each has."""

from typing import Any, Literal

import h5py
import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.damage import parsing
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.source import Source


class Hdf5Files:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._open: Recent[h5py.File] = Recent(4)

    def node(self, name: str, path: str) -> Any:
        """HDF5 can link to other files in three ways, and none of them is followed."""
        node = self._open.get(name, lambda: h5py.File(self._source.path(name), "r", locking=False))
        for key in filter(None, path.split("/")):
            if (link := node.get(key, getlink=True)) is None:
                raise DamagedDataError(f"/{path} is missing.")
            is_link = not isinstance(link, h5py.HardLink)
            node = node if is_link else node[key]
            if is_link or getattr(node, "external", None) or getattr(node, "is_virtual", False):
                raise CalibError(
                    f"/{path} in {name} is a link, which could lead outside the dataset's folder. "
                    "Store the data itself, for example with h5repack."
                )
        return node

    def layout(self, name: str) -> Literal["demos", "aloha", "other"]:
        """A file that cannot be read counts as one of demos, and reading it says what is wrong."""
        try:
            with parsing(name):
                keys = list(self.node(name, ""))
                if "data" not in keys:
                    return "aloha" if "observations" in keys and "action" in keys else "other"
                data = self.node(name, "data")
                if not isinstance(data, h5py.Group):
                    return "other"
                demos = (self._is_demo(name, key) for key in data)
                return "demos" if not len(data) or any(demos) else "other"
        except (OSError, DamagedDataError):
            return "demos"

    def _is_demo(self, name: str, key: str) -> bool:
        node = self.node(name, f"data/{key}")
        return isinstance(node, h5py.Group) and ("demo" in key or "actions" in list(node))


def read_array(array: h5py.Dataset) -> Array:
    limits.require_within(array.nbytes, limits.DECOMPRESSED_BYTES, f"The size of {array.name}")
    return np.asarray(array[()])
