"""`calib quantize`: more frames for the methods, and more layers for each target."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import calib
from benchmarks.features import floors, inputs
from benchmarks.features.timing import Feature, Way, with_keys

_SIDE = 128  # pixels
_LAYERS = 2  # vla.cpp needs one of each kind of attention.


def features() -> Iterator[Feature]:
    for number, method in enumerate(("action", "compensated", "imatrix")):
        keys = partial(_by_frames, method)
        ways = with_keys(calib.quantize_policy, keys, None if number else ["quantize"])
        floor = partial(floors.products, ways["Python"], 3)
        yield Feature(f"Quantize, {method}", 3, "frames", ways, floor)
    for target in ("none", "checkpoint", "llama_cpp", "vla_cpp", "onnx"):
        ways = with_keys(calib.quantize_policy, partial(_by_layers, target))
        floor = partial(_layer_floor, ways["Python"])
        yield Feature(f"Round plainly, target={target}", _LAYERS, "layers", ways, floor)


def _job(layers: int, frames: int, *keys: str) -> list[str]:
    path = inputs.checkpoint("smolvla", layers=layers, side=_SIDE)
    frames_keys = [f"sampler.frames={frames}", "holdout_frames=0"]
    return [f"model.checkpoint={path}", *inputs.libero_keys(), *frames_keys, *keys]


def _by_frames(method: str, frames: int, folder: Path) -> list[str]:
    return _job(_LAYERS, frames, f"method={method}")


def _by_layers(target: str, layers: int, folder: Path) -> list[str]:
    return _job(layers, 1, "method=plain", f"target={target}")


def _layer_floor(way: Way) -> float:
    """A layer of each stack is read, run for the report, and written at its stored size."""
    one, two = (inputs.checkpoint("smolvla", layers=n * _LAYERS, side=_SIDE) for n in (1, 2))
    size = (floors.size_of(two) - floors.size_of(one)) / _LAYERS
    return floors.products(way, _LAYERS) + floors.disk(size, size)
