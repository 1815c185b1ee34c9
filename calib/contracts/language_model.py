"""The optional second contract of a model: its language model, run from stored samples."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from calib.contracts.sample import Sample

WeightSource = Callable[[str], torch.Tensor | None]


@dataclass(frozen=True)
class Prediction:
    hidden: torch.Tensor
    """[rows, width], after the final norm."""
    readout_rows: Sequence[int]
    """The rows that the answer is read from."""
    signal_rows: Sequence[int]
    """Rows that follow the images, and have the same tokens in every frame of an instruction."""
    logits: torch.Tensor | None = None
    """At the readout rows, for a model that answers in tokens."""
    actions: torch.Tensor | None = None
    """[chunk, width], in the dataset's units."""
    values: torch.Tensor | None = None
    """Seconds left, at each frame."""
    read: torch.Tensor | None = None
    """[rows, n]: what the answer is computed from, where that is not `hidden`. An action expert
    reads the keys and values of every layer."""


class LanguageModel(ABC):
    """Computes in float32, and reads each weight only when it is needed.

    Tensors have transformers' names without a prefix: `embed_tokens.weight`,
    `layers.0.mlp.up_proj.weight`, `norm.weight`, `lm_head.weight`.
    """

    family: str
    """`llama`, `gemma`, `qwen2` or `qwen3`."""
    config: Any
    """The transformers configuration that the policy really runs with."""
    device: str
    _replacements: WeightSource | None = None

    @abstractmethod
    def stored(self, name: str) -> torch.Tensor:
        """A tensor of the checkpoint, in its own type."""

    @abstractmethod
    def layer(self, index: int) -> torch.nn.Module: ...

    @abstractmethod
    def run_layer(
        self, layer: torch.nn.Module, index: int, hidden: torch.Tensor, sample: Sample
    ) -> torch.Tensor:
        """[rows, width] to [rows, width], with the sample's positions and attention pattern."""

    @abstractmethod
    def predict(self, samples: Sequence[Sample]) -> Iterator[Prediction]: ...

    @abstractmethod
    def tokenizer_file(self) -> Path:
        """The `tokenizer.json` of its vocabulary."""

    @property
    def head_size(self) -> int:
        usual = self.config.hidden_size // self.config.num_attention_heads
        return int(getattr(self.config, "head_dim", usual))

    def answered(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """The samples, continued by the model's own answer if it would generate one."""
        return samples

    def with_table(self, sample: Sample) -> Sample:
        """The sample with its text rows looked up again, if the token table was replaced."""
        return sample

    def tensor(self, name: str) -> torch.Tensor:
        replaced = self._replacements(name) if self._replacements else None
        return (self.stored(name) if replaced is None else replaced).to(self.device, torch.float32)

    def with_weights(self, source: WeightSource) -> Self:
        """The same model, with each tensor that `source` gives in place of its own."""
        changed = copy.copy(self)
        changed._replacements = source
        return changed

    def rows(self, sample: Sample) -> torch.Tensor:
        return torch.tensor(sample["inputs_embeds"], dtype=torch.float32, device=self.device)
