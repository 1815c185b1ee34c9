"""What is done with a stored set of OpenVLA's embeddings, in each format."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import calib
from benchmarks.features import floors
from benchmarks.features.timing import Feature, Work
from benchmarks.fixtures import WIDTH
from benchmarks.processes import watch
from calib.contracts.sample import token_rows
from calib.sets.calibration_set import CalibrationSet
from tests.support.hub import serving
from tests.support.sets import bfloat16, write_set
from tests.support.wandb_server import ENTITY, WandB

_TOKENS, _FRAMES = 600, 16
_BYTES = {"bin": 4 * _TOKENS * WIDTH, "safetensors": 2 * _TOKENS * WIDTH}
"""Of one frame."""


def features() -> Iterator[Feature]:
    def feature(
        name: str, interface: str, way: Callable[..., Work], read: int, written: int
    ) -> Feature:
        floor = partial(floors.disk, read, written, 10 * _FRAMES * (written or read))
        return Feature(name, _FRAMES, "frames", {interface: way}, floor)

    for (name, size), other in zip(_BYTES.items(), reversed(_BYTES), strict=True):
        yield feature(f"Write, {name}", "Python", partial(_writing, name), 0, size)
        yield feature(f"Load, {name}", "Python", partial(_loading, name), _BYTES["bin"], 0)
        yield feature(f"Verify, {name}", "command", partial(_command, ["verify"], name), size, 0)
        # A source is read twice, since it is verified first. Nothing is narrowed, so both
        # directions write float32.
        convert = partial(_command, ["convert", "--format", other], name, to=[])
        yield feature(f"Convert, {name}", "command", convert, 2 * size, _BYTES["bin"])
    name, size = "safetensors", _BYTES["safetensors"]
    yield feature("Inspect", "command", partial(_command, ["inspect"], name), size, 0)
    yield feature("Merge", "command", _merging, 2 * size, size)
    yield feature("Push and pull", "command", _sharing, 2 * size, 2 * size)


def _writing(name: str, frames: int, folder: Path, seed: int = 0) -> Callable[[], CalibrationSet]:
    rows = bfloat16(np.random.default_rng(seed).normal(size=(_TOKENS, WIDTH)))
    sample = token_rows(np.arange(_TOKENS), np.zeros(_TOKENS), "bidirectional")
    return partial(write_set, folder, [sample | {"inputs_embeds": rows}] * frames, name)


def _loading(name: str, frames: int, folder: Path) -> Work:
    """Either format gives float32. Every value is touched, since a set is mapped and not read."""
    path = _writing(name, frames, folder)().path
    return lambda: [sample["inputs_embeds"].view(np.uint8).max() for sample in calib.load(path)]


def _command(
    words: list[str], name: str, frames: int, folder: Path, to: list[str] | None = None
) -> Work:
    path = _writing(name, frames, folder / "set")().path
    return partial(watch, *words, path, *([] if to is None else [folder / "output"]))


def _merging(frames: int, folder: Path) -> Work:
    halves = (_writing("safetensors", frames // 2, folder / str(n), n)().path for n in range(2))
    return partial(watch, "merge", *halves, "--output", folder / "output")


def _sharing(frames: int, folder: Path) -> Work:
    """With the real client. The time of the stand-in server, on loopback, is counted too."""
    path = _writing("safetensors", frames, folder / "set")().path

    def work() -> None:
        with serving(WandB, artifacts=[], blobs={}, refuses_uploads=False) as server:
            login = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40, "HOME": str(folder)}
            watch("push", path, **login, WANDB_MODE="online")
            address = f"{ENTITY}/calib/{server.artifacts[0]['artifactCollectionName']}"
            watch("pull", address, folder / "output", **login, WANDB_MODE="online")

    return work
