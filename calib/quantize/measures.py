"""How far a quantized model's answers are from the original's, in the terms of both reports."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from calib.contracts.conventions import CONVENTIONS
from calib.evaluate.deviation import dimension_names, gripper_columns
from calib.files.arrays import Array
from calib.sets.calibration_set import CalibrationSet


class MeanErrors:
    """Takes one frame at a time, since a whole holdout's logits may not fit in memory."""

    def __init__(self) -> None:
        self._errors: dict[str, list[Array]] = defaultdict(list)

    def add(self, answer: str, quantized: Array, original: Array) -> None:
        """`answer` says whether these are a frame's `actions`, `values` or `logits`."""
        errors = kl(quantized, original) if answer == "logits" else np.abs(quantized - original)
        self._errors[answer].append(errors.astype(np.float64))

    def figures(self) -> dict[str, Any]:
        """The fields that both routes report. Those that do not apply are None."""
        errors = {answer: np.concatenate(frames) for answer, frames in self._errors.items()}
        means = {answer: float(values.mean()) for answer, values in errors.items()}
        by_dimension = errors["actions"].mean(axis=0).tolist() if "actions" in errors else None
        return {
            "action_error": means.get("actions"),
            "action_error_by_dimension": by_dimension,
            "value_error": means.get("values"),
            "kl": means.get("logits"),
        }


def kl(quantized: Array, original: Array) -> Array:
    """Σ p log(p / q) in nats for each token's logits, where p is the original's distribution."""
    q, p = (torch.tensor(logits).double().log_softmax(1) for logits in (quantized, original))
    return (p.exp() * (p - q)).sum(dim=1).numpy()


def relative_error(quantized: Sequence[Array], original: Sequence[Array]) -> float:
    """|quantized - original| / |original|, in the L2 norm over all frames together."""
    pairs = zip(quantized, original, strict=True)
    error = sum(np.square(a - b, dtype=np.float64).sum() for a, b in pairs)
    energy = sum(np.square(b, dtype=np.float64).sum() for b in original)
    return float(np.sqrt(error / (energy or 1)))


def action_columns(holdout: CalibrationSet, width: int) -> tuple[list[str], list[int]]:
    """The names of the action's columns, and which of them are grippers, as `calib evaluate` has
    them. Where the datasets of a mixture disagree, the columns are only numbered."""
    found = []
    for dataset in holdout.record.provenance.datasets:
        names = dimension_names(dataset.fed_names("action"), width)
        convention = CONVENTIONS.get(dataset.convention or "")
        gripper = convention.gripper if convention and convention.action_width == width else None
        last = [width - 1] if gripper and gripper.signal == "state" else []
        found.append((names, gripper_columns(names, last)))
    names = found[0][0] if len({tuple(names) for names, _ in found}) == 1 else []
    grippers = found[0][1] if len({tuple(columns) for _, columns in found}) == 1 else []
    return dimension_names(names, width), grippers
