"""A set as the batches that a network takes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Literal

from calib.contracts.engine import alike
from calib.contracts.processor import Processor
from calib.contracts.sample import Inputs, Sample
from calib.sets.calibration_set import CalibrationSet

_FRAMES_TOGETHER = 16
_TOKENS_TOGETHER = 4096  # Gradients keep each block's input, for every token of a batch.


class Batches(ABC):
    size: int
    """The most samples that a batch has."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self, index: int) -> Inputs: ...

    @cached_property
    def spans(self) -> list[Sequence[int]]:
        """Each batch's indices. A batch's shapes are equal, so no Hessian sees any padding."""
        return [span for group in self._groups for span in self._split(group)]

    @property
    def full_spans(self) -> list[Sequence[int]]:
        """The fewest batches, of mixed shapes, for a pass that wants only the answers."""
        return self._split(list(chain.from_iterable(self._groups)))

    @cached_property
    def _groups(self) -> list[list[int]]:
        return alike(map(self.inputs, range(len(self))))

    def _split(self, indices: Sequence[int]) -> list[Sequence[int]]:
        return [indices[start : start + self.size] for start in range(0, len(indices), self.size)]


class Embeddings(Batches):
    """The samples of a set of embeddings, which enter the network at its language model."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        # A whole layer's Hessians are held at once, which leaves less memory for a batch.
        self.size = max(1, _TOKENS_TOGETHER // 4 // len(samples[0]["inputs_embeds"]))

    def __len__(self) -> int:
        return len(self._samples)

    def inputs(self, index: int) -> Inputs:
        return Inputs(dict(self._samples[index]))


class Frames(Batches):
    """The samples of a set of observations."""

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
        self.records = samples.frames.take(list(self.indices)).to_pylist()
        self.processors = [processors[record["dataset"]] for record in self.records]
        self.tokens: list[int] = [record["seq_len"] for record in self.records]
        usual = max(1, min(_FRAMES_TOGETHER, _TOKENS_TOGETHER // max(1, *self.tokens)))
        self.size = usual if batch_size == "auto" else batch_size

    def __len__(self) -> int:
        return len(self.records)

    def inputs(self, index: int) -> Inputs:
        processor, index = self.processors[index], self.indices[index]
        stored = self.samples[index]
        inputs = processor.inputs(self.samples.observation(index), stored.get("noise"))
        if "actions" in stored:
            inputs.sample.update(processor.with_actions(inputs.sample, stored["actions"]))
        return inputs
