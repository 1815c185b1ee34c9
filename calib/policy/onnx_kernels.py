"""Which types ONNX Runtime runs, and on which CPUs it runs them quickly."""

from collections.abc import Collection, Mapping

import numpy as np

from calib.files.compact import ROTATED, W8A8

PACKED_BITS = {"Q4_0": 4, "Q8_0": 8}
"""The types whose codes `MatMulNBits` holds exactly."""
_INTEGER = (W8A8, ROTATED)
RUNNABLE = (*_INTEGER, *PACKED_BITS, "F32")


def why_slow(kinds: Collection[str], features: Mapping[str, bool] | None = None) -> str | None:
    """Say so if matrices of these types have no fast kernel, and name the type to use.

    `features` are a CPU's, by NumPy's names. By default they are this one's.
    """
    features = features or np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    has_integers = features.get("AVX2") or features.get("ASIMDDP")
    if not has_integers and not set(kinds).isdisjoint(_INTEGER):
        return (
            "This CPU has neither AVX2 nor Arm's dot product, so ONNX Runtime has no fast kernel "
            "for W8A8 here. The actions are right, but type=F32 may be as fast."
        )
    if has_integers and (packed := sorted(PACKED_BITS.keys() & kinds)):
        return (
            f"ONNX Runtime has no fast kernel for {' and '.join(packed)} on a CPU: it saves "
            "memory, and no time. For speed, use type=W8A8."
        )
    return None
