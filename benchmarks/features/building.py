"""Building a set: with each family, from each dataset format, and by each sampler."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import calib
from benchmarks.features import floors, inputs
from benchmarks.features.timing import Feature, with_keys
from benchmarks.keeping import WORK, made
from tests.support import checkpoints

_SAMPLED = 20  # episodes of the small input


def features() -> Iterator[Feature]:
    for number, family in enumerate([*inputs.FAMILIES, "smolvlm"]):
        ways = with_keys(calib.collect, partial(_embedding, family), None if number else [])
        frames = 1 if family in ("smolvlm", "rynnvalue") else 3
        floor = partial(floors.products, ways["Python"], 1)
        yield Feature(f"Embed, {family}", frames, "frames", ways, floor)
    for number, kind in enumerate(inputs.DATASETS):
        ways = with_keys(calib.collect, partial(_reading, kind), None if number else [])
        frames = 2 * inputs.STEPS
        yield Feature(f"Observations, {kind}", frames, "frames", ways, partial(_read_floor, kind))
    for name, keys, floor in (
        ("Clips, video_clip", _clips, lambda: 8 * _picture_floor("h264", 256 * 320 * 3)),
        (
            "Transitions, bc_lang",
            _transitions,
            lambda: 4 * _picture_floor("png", 2.5 * inputs.PICTURE),
        ),
        ("Inputs, actquant", _actquant, lambda: 2 * _picture_floor("jpeg", 224 * 224 * 6 * 4)),
    ):
        yield Feature(name, 10, "samples", with_keys(calib.collect, keys), floor)
    for number, sampler in enumerate(("stratified", "uniform", "keyframe", "window", "replay")):
        ways = with_keys(calib.collect, partial(_sampling, sampler), None if number else [])
        yield Feature(f"Index and sample, {sampler}", _SAMPLED, "episodes", ways, _episode_floor)


def _embedding(family: str, frames: int, folder: Path) -> list[str]:
    own = [] if family == "smolvlm" else [f"model.checkpoint={inputs.checkpoint(family)}"]
    keys = ["sampler=uniform", f"sampler.frames={frames}", "format=safetensors"]
    return [f"model={family}", *own, *inputs.libero_keys(), *keys]


def _reading(kind: str, frames: int, folder: Path) -> list[str]:
    """One camera of every frame, for a policy that has the dataset's widths."""
    opened = calib.open_dataset(path := inputs.dataset(kind, frames // inputs.STEPS))
    signals = opened.signals(0)
    assert signals.state is not None
    action = 1 if signals.action is None else signals.action.shape[1]
    policy = inputs.tiny_policy(("image",), signals.state.shape[1], action)
    return [
        *("model=auto", f"model.checkpoint={policy}", "dataset=auto", f"dataset.path={path}"),
        *(f"dataset.cameras={{image:'{opened.cameras[0]}'}}", "content=observations"),
        *("sampler=uniform", "sampler.frames=-1", "format=safetensors"),
    ]


def _read_floor(kind: str) -> float:
    return _picture_floor(inputs.DATASETS[kind][1], inputs.PICTURE)


def _picture_floor(codec: str | None, written: float) -> float:
    reading = floors.picture(codec) if codec else floors.disk(read=inputs.PICTURE)
    return reading + floors.disk(written=written)


def _clips(clips: int, folder: Path) -> list[str]:
    """Two of an episode, which share no frame."""
    data = ["dataset=irasim", f"dataset.path={inputs.dataset('irasim', clips // 2)}"]
    return ["model=video_clip", *data, "sampler.episodes=-1", "sampler.frames_per_episode=2"]


def _transitions(count: int, folder: Path) -> list[str]:
    """Each has two moments, with a picture and a depth map that becomes a point cloud."""
    data = ["dataset=rlbench", f"dataset.path={inputs.dataset('rlbench', count // 2)}"]
    keys = ["sampler.episodes=-1", "sampler.frames_per_episode=2", "model.text_encoder=null"]
    return ["model=bc_lang", *data, *keys]


def _tiny_openvla() -> list[str]:
    folder = made(WORK / "tiny-openvla", lambda folder: checkpoints.openvla(folder / "model"))
    return ["model=openvla_oft", f"model.checkpoint={folder}/model"]


def _actquant(frames: int, folder: Path) -> list[str]:
    keys = ["format=actquant", "sampler=uniform", f"sampler.frames={frames}"]
    return [*_tiny_openvla(), *inputs.libero_keys(20), *keys]


def _sampling(sampler: str, episodes: int, folder: Path) -> list[str]:
    """Two picks of every episode, with a cold index and no pictures."""
    job = [*_tiny_openvla(), *inputs.libero_keys(episodes), "targets_only=true"]
    every = ["sampler.episodes=-1", "sampler.frames_per_episode=2"]
    if sampler == "replay":
        every = [f"sampler.source={calib.collect(*job, *every, output_dir=folder).path}"]
    elif sampler == "uniform":
        every = [f"sampler.frames={2 * episodes}"]
    return [*job, f"sampler={sampler}", *every]


def _episode_floor() -> float:
    return floors.disk(read=floors.size_of(inputs.dataset("rlds", _SAMPLED)) / _SAMPLED)
