"""Frames as small pictures that a page holds in itself."""

import base64
import io
from collections.abc import Sequence

from PIL import Image

from calib.base.spacing import evenly_spaced
from calib.files.arrays import Array

_SIDE = 192
_MOST = 3


def thumbnails(pictures: Sequence[Array]) -> list[str]:
    """Base64 JPEGs of at most three of the pictures: the first, the last and one between."""
    encoded = []
    for picture in evenly_spaced(pictures, _MOST):
        image, buffer = Image.fromarray(picture), io.BytesIO()
        image.thumbnail((_SIDE, _SIDE))
        image.save(buffer, "JPEG", quality=85)
        encoded.append(base64.b64encode(buffer.getvalue()).decode())
    return encoded
