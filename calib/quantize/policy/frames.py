"""A set of observations as the batches that a network takes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from calib.contracts.model import Inputs
from calib.contracts.processor import Processor
from calib.sets.calibration_set import CalibrationSet

_FRAMES_TOGETHER = 16
_ROWS_TOGETHER = 4096  # Gradients keep each block's input, for every row of a batch.


class Frames:
    def __init__(
        self,
        samples: CalibrationSet,
        processors: Mapping[str, Processor],
        batch_size: int | Literal["auto"] = "auto",
        indices: Sequence[int] | None = None,
    ) -> None:
        """`processors` has one for each dataset, since each may have statistics of its own.

        `indices` are the samples to take, if not all.
        """
        self.samples, self.indices = samples, range(len(samples)) if indices is None else indices
        self.rows = samples.frames.take(list(self.indices)).to_pylist()
        self.processors = [processors[row["dataset"]] for row in self.rows]
        longest = max(1, *(row["seq_len"] for row in self.rows))
        usual = max(1, min(_FRAMES_TOGETHER, _ROWS_TOGETHER // longest))
        size = usual if batch_size == "auto" else batch_size
        self.spans = [range(len(self))[n : n + size] for n in range(0, len(self), size)]

    def __len__(self) -> int:
        return len(self.rows)

    def inputs(self, index: int) -> Inputs:
        processor, index = self.processors[index], self.indices[index]
        stored = self.samples[index]
        inputs = processor.inputs(self.samples.observation(index), stored.get("noise"))
        if "actions" in stored:
            inputs.sample.update(processor.with_actions(inputs.sample, stored["actions"]))
        return inputs

    def batches(self) -> Iterator[Sequence[Inputs]]:
        return ([self.inputs(index) for index in span] for span in self.spans)
