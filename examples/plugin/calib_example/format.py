from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.plugin import Format, Options, Place, Reader, Sample


class NpzOptions(Options):
    compress: bool = False


class Npz(Format):
    options: NpzOptions
    label = "example_npz"
    holds = ("embeddings", "targets", "inputs", "observations", "arrays")

    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> Iterator[Path]:
        save = np.savez_compressed if self.options.compress else np.savez
        for index, sample in enumerate(samples, start):
            path = place.file(f"-{index}.npz")
            save(path, **sample)
            yield path

    def reader(self, place: Place, storage: Any) -> Reader:
        def read(index: int) -> Sample:
            with place.file(f"-{index}.npz").open("rb") as file:
                return dict(np.load(file))

        return read
