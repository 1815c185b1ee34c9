"""The least processor time that matrix products, decoding and copying take on this machine."""

import io
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import av
import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.features.timing import Way, Work, prepared, processor_seconds
from benchmarks.fixtures import scene
from benchmarks.keeping import WORK
from tests.support import datasets

_FIRST_FACTOR = dict.fromkeys(("mm", "bmm", "matmul", "linear", "_linear_pointwise"), 0)
_FIRST_FACTOR |= dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), 1)
_COPIED = 2**27  # bytes


def _best(work: Work) -> float:
    return min(processor_seconds(work) for _ in range(5))


@cache
def _multiplication(dtype: torch.dtype) -> float:
    """In a large product, by the faster of torch's default and oneDNN's prepacked one."""
    x, weight = (torch.randn(rows, 1024).mul(20).to(dtype) for rows in (1024, 4096))
    if dtype == torch.int8:
        ways = [partial(torch._int_mm, x, weight.T)]
    else:
        ways = [partial(torch.mm, x, weight.T)]
    if dtype in (torch.float32, torch.bfloat16):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        ways.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
    return min(map(_best, ways)) / (x.numel() * len(weight))


@cache
def _byte_from_memory() -> float:
    return _best(np.ones(_COPIED * 4, np.uint8).max) / (_COPIED * 4)


class _Products(TorchDispatchMode):
    """Notes each product's multiplications, the values of its second factor, and its type."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[int, int, torch.dtype]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if torch.compiler.is_exporting() or isinstance(result, FakeTensor):  # Nothing is computed.
            return result
        if name in _FIRST_FACTOR:
            first, second = args[_FIRST_FACTOR[name] :][:2]
            self.seen.append((result.numel() * first.shape[-1], second.numel(), first.dtype))
        elif name in ("conv2d", "conv3d", "convolution"):
            self.seen.append((result.numel() * args[1][0].numel(), 0, result.dtype))
        elif "scaled_dot_product" in name:
            is_backward = name.endswith("backward")
            queries, keys = args[is_backward:][:2]
            count = (4 if is_backward else 2) * queries.numel() * keys.shape[-2]
            self.seen.append((count, 0, queries.dtype))
        return result


def products(way: Way, size: int, linears: torch.dtype | None = None) -> float:
    """What a further unit's products take. Each runs at the best rate, unless reading its weights
    from memory takes longer. `linears` replaces the type of those that have weights."""

    def seconds(units: int) -> float:
        with prepared(way, units) as work, _Products() as counted:
            work()
        total = 0.0
        for count, weights, own in counted.seen:
            dtype = linears if linears and weights else own
            reading = weights * dtype.itemsize * _byte_from_memory()
            total += max(count * _multiplication(dtype), reading)
        return total

    return (seconds(2 * size) - seconds(size)) / size


@cache
def picture(codec: str) -> float:
    """Decoding one of 256 × 256 pixels to RGB, with all others of its file."""
    frames = np.asarray(scene(0, 20)["observation/image"])
    if codec == "h264":
        with TemporaryDirectory() as folder:
            datasets.video(path := Path(folder, "video.mp4"), frames)
            return _best(partial(_decode_video, path)) / len(frames)
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], object]
    if codec == "jpeg":
        encode = partial(simplejpeg.encode_jpeg, quality=95, colorsubsampling="420")
        decode = simplejpeg.decode_jpeg
    else:
        encode, decode = datasets.png, lambda file: Image.open(io.BytesIO(file)).load()
    files = [encode(frame) for frame in frames]
    return _best(lambda: list(map(decode, files))) / len(frames)


def _decode_video(path: Path) -> None:
    with av.open(path) as container:
        for frame in container.decode(video=0):
            frame.to_ndarray(format="rgb24")


def disk(read: float = 0, written: float = 0, file_bytes: int = _COPIED) -> float:
    """Reading so many bytes from the page cache, and writing and flushing so many.

    In a virtual machine a large file costs several times as much for each byte as a small one,
    because the host must first supply its pages.
    """
    reading, writing = _disk_rates(file_bytes)
    return read * reading + written * writing


@cache
def _disk_rates(file_bytes: int) -> tuple[float, float]:
    piece, times = bytearray(os.urandom(2**22)), []
    for _ in range(3):
        with TemporaryFile(dir=WORK, buffering=0) as file:

            def write() -> None:
                for _ in range(file_bytes // len(piece)):
                    file.write(piece)
                os.fsync(file.fileno())

            def read() -> None:
                file.seek(0)
                while file.readinto(piece):
                    pass

            writing = processor_seconds(write)
            times.append((processor_seconds(read), writing))
    reading, writing = np.median(times, axis=0) / file_bytes
    return reading, writing


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
