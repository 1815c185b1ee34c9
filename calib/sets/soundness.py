"""What every sample must satisfy, whichever model made it and whichever format takes it."""

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError
from calib.contracts.sample import Sample, sequence_length
from calib.files.arrays import BFLOAT16, Array


def require_sound(sample: Sample, origin: str) -> None:
    """`origin` says which sample it is."""
    rows = max(sequence_length(sample), len(sample.get("inputs_embeds", ())))
    if rows > limits.ROWS:
        raise CalibError(
            f"The sample of {origin} has {rows:,} rows, and the limit is {limits.ROWS:,}. "
            "Shorten its instruction, or give the model fewer frames or a shorter chunk."
        )
    for key, array in sample.items():
        if not _is_finite(array):
            raise CalibError(
                f"{key} is NaN or infinite for {origin}. "
                "Check the checkpoint's weights and statistics, and the data."
            )


def _is_finite(array: Array) -> bool:
    if array.dtype == BFLOAT16:  # An exponent of all ones is infinity or NaN.
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7F80)
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())
