"""An episode as a small looping picture."""

from base64 import b64encode
from collections.abc import Iterable
from io import BytesIO
from itertools import pairwise

import numpy as np
from PIL import Image, ImageOps

from calib.files.arrays import Array

_SIDE = 160
_MOST_FRAMES = 60
_PLAYING_MS, _RESTING_MS = 4000, 1000


class Film:
    """All films of one step limit take equally long, so those side by side stay in step."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._frames: dict[int, Image.Image] = {}

    def add(self, step: int, images: Iterable[Array], *, last: bool = False) -> None:
        if self._frames and not last and step - max(self._frames) < self._max_steps / _MOST_FRAMES:
            return
        pictures = [Image.fromarray(image) for image in images]
        side = min(_SIDE, max(max(picture.size) for picture in pictures))
        views = [np.asarray(ImageOps.pad(picture, (side, side))) for picture in pictures]
        self._frames[step] = Image.fromarray(np.hstack(views))

    def encoded(self) -> str:
        """An animated WebP image, as a data URL."""
        starts = [step * _PLAYING_MS // self._max_steps for step in self._frames]
        durations = [end - start for start, end in pairwise([*starts, _PLAYING_MS + _RESTING_MS])]
        first, *rest = self._frames.values()
        file = BytesIO()
        first.save(file, "WEBP", save_all=True, append_images=rest, duration=durations, quality=70)
        return f"data:image/webp;base64,{b64encode(file.getvalue()).decode()}"
