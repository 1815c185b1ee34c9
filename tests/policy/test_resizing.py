"""The processors' resizing in NumPy against torch's own, on pictures of any size."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from calib.processing.resizing import letterbox, resize

sizes = st.tuples(st.integers(1, 300), st.integers(1, 300))


def picture_of(size):
    return np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)


@given(sizes, sizes, st.sampled_from(["bilinear", "bicubic"]))
def test_antialiased_filters_give_torchs_bytes(size, wanted, mode):
    picture = picture_of(size)
    planes = torch.tensor(picture).permute(2, 0, 1)[None]
    expected = functional.interpolate(planes, wanted, mode=mode, antialias=True)
    assert np.array_equal(resize(picture, wanted, mode), expected[0].permute(1, 2, 0))


@given(sizes, sizes, st.booleans())
def test_letterbox_is_torchs_interpolation_between_black_bars(size, wanted, centred):
    picture, ratio = picture_of(size), max(size[0] / wanted[0], size[1] / wanted[1])
    inner = [max(1, int(side / ratio)) for side in size]
    planes = torch.tensor(picture).permute(2, 0, 1)[None] / 255
    rows, columns = np.subtract(wanted, inner).tolist()
    top, left = (rows // 2, columns // 2) if centred else (rows, columns)
    expected = functional.pad(
        functional.interpolate(planes, inner, mode="bilinear"),
        (left, columns - left, top, rows - top),
    )
    found = letterbox(picture, wanted, centred=centred)
    np.testing.assert_allclose(found, expected[0] * 2 - 1, rtol=0, atol=1e-6)
