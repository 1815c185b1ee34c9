"""Decodes image files to uint8 RGB, within the size limit."""

import io
import warnings
from collections.abc import Iterable

import numpy as np
import simplejpeg
from PIL import Image

from calib.base import limits
from calib.base.errors import DamagedDataError
from calib.contracts.cameras import find_camera, is_mask_or_goal, is_named_as_depth
from calib.files.arrays import Array

_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "GIF")
UNREAD_CAMERAS = "Left out, since they are not uint8 [height, width, 3] pictures: {}."


def is_camera_view(name: str, channels: int, named: Iterable[str] = ()) -> bool:
    """Whether 8-bit pictures are a camera's view. A mask or goal is one only if the user names
    it."""
    is_depth = "depth" in name.lower() if channels == 1 else is_named_as_depth(name)
    is_named = any(find_camera(given, [name]) for given in named)
    return not is_depth and (is_named or not is_mask_or_goal(name))


def decode_image(data: bytes) -> Array:
    """The pixels in the file's own channels and type."""
    return np.asarray(_open(data))


def decode_rgb(data: bytes) -> Array:
    """Decode to uint8 RGB. As in the models' own loaders, grey is repeated and alpha dropped."""
    image = _open(data)
    if image.mode.startswith(("I", "F")):
        raise DamagedDataError("the image has more than 8 bits a channel, as depth does.")
    return np.asarray(image.convert("RGB"))


def decode_rgb_as_tensorflow(data: bytes) -> Array:
    """Decode JPEG with the fast DCT, as TensorFlow does. Pillow differs by up to 20 grey levels."""
    if not data.startswith(b"\xff\xd8"):
        return decode_rgb(data)
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        require_image_size(height, width)
        pixels: Array = simplejpeg.decode_jpeg(data, fastdct=True, fastupsample=False)
    except (ValueError, KeyError) as error:
        raise DamagedDataError(f"the image cannot be decoded ({error}).") from None
    return pixels


def require_image_size(height: int, width: int) -> None:
    limits.require_within(height * width, limits.IMAGE_PIXELS, "The image's pixel count")


def _open(data: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        require_image_size(image.height, image.width)
        image.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DamagedDataError(f"the image cannot be decoded ({error}).") from None
    return image
