"""A set of observations as the batches that a network takes."""

from collections.abc import Iterator, Mapping, Sequence

from calib.contracts.model import Inputs
from calib.contracts.processor import Processor
from calib.sets.calibration_set import CalibrationSet

_FRAMES_TOGETHER = 16
_ROWS_TOGETHER = 4096  # Gradients keep each block's input, for every row of a batch.


class Frames:
    def __init__(self, samples: CalibrationSet, processors: Mapping[str, Processor]) -> None:
        """`processors` has one for each dataset, since each may have statistics of its own."""
        self.samples, self.rows = samples, samples.frames.to_pylist()
        self.processors = [processors[row["dataset"]] for row in self.rows]
        longest = max(1, *(row["seq_len"] for row in self.rows))
        size = max(1, min(_FRAMES_TOGETHER, _ROWS_TOGETHER // longest))
        self.spans = [range(len(samples))[n : n + size] for n in range(0, len(samples), size)]

    def __len__(self) -> int:
        return len(self.rows)

    def inputs(self, index: int) -> Inputs:
        processor, stored = self.processors[index], self.samples[index]
        inputs = processor.inputs(self.samples.observation(index), stored.get("noise"))
        if "actions" in stored:
            inputs.sample.update(processor.with_actions(inputs.sample, stored["actions"]))
        return inputs

    def batches(self) -> Iterator[Sequence[Inputs]]:
        return ([self.inputs(index) for index in span] for span in self.spans)
