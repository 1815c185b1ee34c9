"""The published datasets that store their pictures as blue, green and red."""

import re
from collections.abc import Iterable

from calib.contracts.cameras import is_wrist

# Ports to other formats keep these words, and may join them otherwise.
_EVERY_CAMERA = re.compile(r"utaustin.?mutex|berkeley.?fanuc.?manipulation|stanford.?hydra", re.I)
_WRIST_CAMERA = re.compile(r"berkeley.?autolab.?ur5", re.I)


def published_as_bgr(names: Iterable[str], cameras: Iterable[str]) -> list[str]:
    """Those of the cameras that Open-X has in BGR, for a dataset that goes by these names."""
    text = " ".join(names)
    if _EVERY_CAMERA.search(text):
        return list(cameras)
    return list(filter(is_wrist, cameras)) if _WRIST_CAMERA.search(text) else []
