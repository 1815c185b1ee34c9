"""What a policy's language model and head make of a stored sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Prediction:
    hidden: torch.Tensor
    """[tokens, width], after the final norm."""
    readout_rows: Sequence[int]
    """The tokens that the answer is read from."""
    signal_rows: Sequence[int]
    """Tokens that follow the images, and are the same in every frame of an instruction."""
    logits: torch.Tensor | None = None
    """At the readout tokens, for a model that answers in tokens."""
    actions: torch.Tensor | None = None
    """[chunk, width], in the dataset's units."""
    values: torch.Tensor | None = None
    """The seconds that are left at each frame."""
    read: torch.Tensor | None = None
    """[tokens, n]: what the answer is computed from, where that is not `hidden`. An action expert
    reads the keys and values of every layer."""
