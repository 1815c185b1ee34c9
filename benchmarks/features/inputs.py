"""The checkpoints and datasets of the rows. Each is built once, under outputs/benchmarks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoints
from benchmarks.fixtures import scene
from benchmarks.keeping import WORK, made
from calib.files.recording import EpisodeWriter, Header
from tests.support import datasets, policies

STEPS = 20
PICTURE = 256 * 256 * 3  # bytes

FAMILIES: dict[str, Callable[[Path], checkpoints.Shapes]] = {
    "smolvla": checkpoints.smolvla,
    "openvla": checkpoints.openvla,
    "pi0": partial(checkpoints.pi0, is_whole=False),
    "pi05": partial(checkpoints.pi05, is_whole=False),
    "groot": partial(checkpoints.gr00t, is_whole=False),
    "eo1": checkpoints.eo1,
    "rynnvalue": checkpoints.rynnvalue,
}


def checkpoint(family: str, **sizes: Any) -> Path:
    def write(folder: Path) -> None:
        checkpoints.write_random(folder / "model.safetensors", FAMILIES[family](folder, **sizes))

    return made(WORK / "-".join([family, *map(str, sizes.values())]), write)


def tiny_policy(cameras: tuple[str, ...], state: int, action: int) -> Path:
    """For the rows that are not about a network."""
    write = partial(policies.smolvla, cameras=cameras, state=state, action=action)
    return made(WORK / f"tiny-{'-'.join(cameras)}-{state}-{action}", write)


def _recording(folder: Path, episodes: list[Any]) -> None:
    cameras = {key.removeprefix("observation/"): key for key in datasets.CAMERAS}
    sizes = dict.fromkeys(cameras, (256, 256))
    for number, steps in enumerate(episodes):
        task = steps["language_instruction"][0]
        header = Header(task=task, cameras=sizes, state_width=8, checkpoint="none")
        writer = EpisodeWriter(folder, header, started := 1e9 + 100 * number)
        for step, state in enumerate(steps["observation/state"]):
            frames = {camera: steps[key][step] for camera, key in cameras.items()}
            writer.add(started + step / 10, frames, state, np.asarray(steps["action"][step][None]))
        writer.finish()


DATASETS: dict[str, tuple[Callable[..., object], str | None]] = {
    "rlds": (datasets.rlds, "jpeg"),
    "lerobot v2.1": (datasets.lerobot, "h264"),
    "lerobot v3.0": (partial(datasets.lerobot, version="v3.0"), "h264"),
    "lerobot with images": (partial(datasets.lerobot, image_mode="RGB"), "png"),
    "irasim": (datasets.irasim, "h264"),
    "hdf5": (datasets.raw_libero, None),
    "rlbench": (datasets.rlbench, "png"),
    "recording": (_recording, "png"),
}
"""Each format's writer, and the codec of its pictures."""


def dataset(kind: str, episodes: int) -> Path:
    def write(folder: Path) -> None:
        scenes = [scene(seed, STEPS) for seed in range(min(episodes, 4))]
        DATASETS[kind][0](folder, [scenes[n % len(scenes)] for n in range(episodes)])

    return made(WORK / f"{kind.replace(' ', '-')}-{episodes}", write)


def libero_keys(episodes: int = 4) -> list[str]:
    return ["dataset=libero_spatial", f"dataset.path={dataset('rlds', episodes)}"]
