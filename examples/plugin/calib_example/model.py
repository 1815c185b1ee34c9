from collections.abc import Sequence

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from calib.plugin import (
    Dataset,
    Embedder,
    Feed,
    Inputs,
    Model,
    Moment,
    Options,
    Runtime,
    Sample,
    Segment,
    any_cameras,
    runs,
    token_rows,
)


class ColoursOptions(Options):
    grid: PositiveInt = 4


class Colours(Model):
    options: ColoursOptions

    @property
    def width(self) -> int:
        return 3

    def feed(self, dataset: Dataset) -> Feed:
        return ColoursFeed(dataset, self.options.grid)

    def embedder(self, runtime: Runtime) -> Embedder:
        """A real model loads its weights here, onto `runtime.device`."""

        def embed(batch: Sequence[Inputs]) -> list[Sample]:
            rows = (np.concatenate(inputs.pictures).reshape(-1, 3) for inputs in batch)
            return [{"inputs_embeds": values / np.float32(255)} for values in rows]

        return embed


class ColoursFeed(Feed):
    def __init__(self, dataset: Dataset, grid: int) -> None:
        super().__init__(dataset, any_cameras(dataset))
        self.grid = grid
        self.layout = {"grid": grid}

    def prepare(self, moment: Moment) -> Sample:
        segments = runs((Segment.IMAGE, self.grid**2 * len(self.cameras)))
        return token_rows(np.array([]), segments, "bidirectional")

    def picture(self, frame: np.ndarray) -> np.ndarray:
        size = (self.grid, self.grid)
        return np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BOX))
