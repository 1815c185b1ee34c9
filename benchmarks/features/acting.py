"""Running a policy: each family, each form of a quantized one, and in a simulator."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

import calib
from benchmarks.features import floors, inputs
from benchmarks.features.timing import Feature, Way, Work, processor_seconds, with_keys
from benchmarks.fixtures import scene
from benchmarks.keeping import WORK, made, todays_code
from benchmarks.serving import ask
from calib.base import registry

Checkpoint = Callable[[], Path]
_EPISODE = 80  # steps


def features() -> Iterator[Feature]:
    for family in inputs.FAMILIES:
        acting = partial(_acting, partial(inputs.checkpoint, family))
        floor = partial(floors.products, acting, 1)
        yield Feature(f"Act, {family}", 1, "calls", {"Python": acting}, floor)
    original = partial(inputs.checkpoint, "smolvla")
    floor = partial(floors.products, partial(_acting, original), 1)
    yield Feature("Act, Q4_0", 1, "calls", {"Python": partial(_acting, _compact)}, floor)
    yield Feature("Activations", 1, "frames", {"Python": _watching}, floor)
    floor = partial(floor, linears=torch.int8)
    yield Feature("Act, ONNX", 3, "calls", {"Python": partial(_acting, _onnx)}, floor)
    for protocol in ("openpi", "openvla"):
        ways: dict[str, Way] = {"server": partial(_serving, protocol)}
        yield Feature(f"Serve ONNX, {protocol}", 3, "requests", ways, floor)
    ways = with_keys(calib.evaluate_policy, _on_a_dataset, ["evaluate"])
    yield Feature("Evaluate ONNX on a dataset", 3, "frames", ways, floor)
    ways = with_keys(calib.evaluate_policy, _in_a_simulator, ["evaluate"])
    yield Feature("Evaluate in Meta-World", 2, "episodes", ways, _episode_floor)


def _quantized(name: str, *keys: str) -> Path:
    job = [f"model.checkpoint={inputs.checkpoint('smolvla')}", *inputs.libero_keys(), *keys]
    job += ["method=plain", "sampler.frames=1", "holdout_frames=0"]
    return made(
        WORK / f"{name}-{todays_code()}",
        lambda folder: calib.quantize_policy(*job, output_dir=folder),
    )


def _compact() -> Path:
    return _quantized("smolvla-q4", "type=Q4_0") / "policy"


def _onnx() -> Path:
    return _quantized("smolvla-w8a8", "target=onnx") / "onnx"


def _acting(checkpoint: Checkpoint, calls: int, folder: Path) -> Work:
    path, frame = checkpoint(), np.asarray(scene(0, 1)["observation/image"])[0]

    def work() -> None:
        policy = calib.load_policy(path, threads=1)
        width = policy.processor.state_width
        seen = np.stack([frame] * 8) if policy.processor.takes_history else frame
        for _ in range(calls):
            state = np.zeros(width) if width else None
            policy.act(dict.fromkeys(policy.cameras, seen), state, "pick up the bowl")

    return work


def _serving(protocol: str, requests: int, folder: Path) -> Work:
    """The client's time is counted too."""
    keys = [f"model.checkpoint={_onnx()}", f"protocol={protocol}", "port=0", "threads=1"]
    command = [sys.executable, "-m", "calib", "serve", *keys]

    def work() -> None:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                found = (re.match(r"Listening at \S+:(\d+)", line) for line in server.stdout or ())
                ask(protocol, int(next(filter(None, found))[1]), requests)
            finally:
                server.terminate()
                server.communicate()

    return work


def _on_a_dataset(frames: int, folder: Path) -> list[str]:
    keys = ["sampler=uniform", f"sampler.frames={frames}", "baseline=null", "threads=1"]
    return [f"model.checkpoint={_onnx()}", *inputs.libero_keys(), *keys]


def _in_a_simulator(episodes: int, folder: Path) -> list[str]:
    """A tiny policy, which asks for a picture at every fourth step and never succeeds."""
    keys = [f"simulator.episodes={episodes}", f"simulator.max_steps={_EPISODE}"]
    policy = f"model.checkpoint={inputs.tiny_policy(('top',), 4, 4)}"
    return [policy, "simulator=metaworld", "simulator.tasks=push-v3", *keys]


def _episode_floor() -> float:
    """The simulator alone."""
    with closing(registry.build("simulator", {"plugin": "metaworld"}).open("push-v3")) as world:

        def episode() -> None:
            world.reset(0)
            for step in range(_EPISODE):
                world.step(np.zeros(4))
                if step % 4 == 0:
                    world.image("top")

        return min(processor_seconds(episode) for _ in range(3))


def _watching(frames: int, folder: Path) -> Work:
    path = inputs.checkpoint("smolvla")
    keys = ["content=observations", "format=safetensors", f"sampler.frames={frames}"]
    samples = calib.collect(f"model={path}", *inputs.libero_keys(), *keys, output_dir=folder)
    return lambda: sum(1 for _ in calib.activations(path, samples))
