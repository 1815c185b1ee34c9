"""The sets that both routes read: opened and checked, and as the batches that a network takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from functools import cached_property
from itertools import chain
from typing import Any, Literal

from calib.base.errors import CalibError
from calib.base.notices import log, recording
from calib.contracts.engine import alike
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.contracts.sample import Attention, Inputs, Sample
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import shared_episodes
from calib.sets.metadata import ModelRecord
from calib.sets.verify import require_intact
from calib.tracking.artifacts import load_set

_FRAMES_TOGETHER = 16
_TOKENS_TOGETHER = 4096  # Gradients keep each block's input, for every token of a batch.


def open_intact(location: str, attention: Attention | None = None) -> CalibrationSet:
    samples = load_set(location, attention)
    require_intact(samples.metadata_path)
    return samples


def recorded_model(made: ModelRecord) -> dict[str, Any]:
    """The `model` group that a set was made with, with its checkpoint at the same commit."""
    config, checkpoint = {**made.options, "plugin": made.plugin}, made.checkpoint
    if checkpoint is None:
        return config
    return config | {"checkpoint": checkpoint.location, "revision": checkpoint.commit}


def unseen_frames(calibration: CalibrationSet, holdout: CalibrationSet) -> Sequence[int]:
    """The holdout's frames from episodes that were not calibrated on. Errors on the others would
    look too small. Episodes are told by their content, so a copy in another dataset counts too."""
    shared = shared_episodes(calibration, holdout)
    frames = enumerate(holdout.frames.to_pylist())
    unseen = [n for n, frame in frames if (frame["dataset"], frame["episode"]) not in shared]
    if not unseen:
        raise CalibError(
            "The holdout shares all its episodes with the set, judged by their content, so its "
            "errors would look smaller than they are. Make the two sets with "
            "sampler.part=calibration and sampler.part=holdout."
        )
    if shared:
        log.info("The holdout shares %d episodes with the set. They are left out.", len(shared))
    return unseen


class Batches(ABC):
    size: int
    """The most samples that a batch has."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self, index: int) -> Inputs: ...

    @cached_property
    def spans(self) -> list[Sequence[int]]:
        """Each batch's indices. A batch's shapes are equal, so no Hessian sees any padding.

        The set's last quarter stays last, because a budget's costs are tried out on it. Sorted by
        shape alone, that quarter would hold instructions that the rest lacks.
        """
        cut = 3 * len(self) // 4
        early = [[index for index in group if index < cut] for group in self._groups]
        late = [[index for index in group if index >= cut] for group in self._groups]
        return [span for group in (*early, *late) for span in self._split(group)]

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

        self._change: Callable[[Observation, int], Observation] | None = None

    def __len__(self) -> int:
        return len(self.records)

    def changed(self, change: Callable[[Observation, int], Observation]) -> "Frames":
        """These frames, each put through `change` with its index in the set."""
        other = copy(self)
        other._change = change
        return other

    def inputs(self, index: int) -> Inputs:
        processor, index = self.processors[index], self.indices[index]
        stored, observation = self.samples[index], self.samples.observation(index)
        # The processor may doubt a changed picture, and the user's data is not at fault for that.
        with recording(quiet=True) if self._change else nullcontext():
            seen = self._change(observation, index) if self._change else observation
            inputs = processor.inputs(seen, stored.get("noise"))
        if "actions" in stored:
            inputs.sample.update(processor.with_actions(inputs.sample, stored["actions"]))
        return inputs
