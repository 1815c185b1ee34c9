"""The figures of docs/robot.md.

python -m benchmarks.robot start PYTHON CHECKPOINT [PYTHON CHECKPOINT]...
python -m benchmarks.robot loop ONNX_POLICY     (in LeRobot's environment)
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

_STARTS, _CHUNKS, _TASK = 5, 40, "Pull the drawer open"
_FIRST_ACTION = f"""
import os, sys, calib, numpy as np
policy = calib.load_policy(sys.argv[1])
images = dict.fromkeys(policy.cameras, np.full((128, 128, 3), 128, np.uint8))
policy.act(images, np.zeros(policy.processor.state_width), {_TASK!r})
os._exit(0)
"""


def start(*words: str) -> None:
    """From starting Python to the first action, for each install in turn, outside the checkout."""
    times: dict[tuple[str, str], list[float]] = {}
    paths = [str(Path(word).absolute()) for word in words]
    for pair in list(zip(paths[::2], paths[1::2], strict=True)) * (1 + _STARTS):
        began = time.perf_counter()
        command = [pair[0], "-I", "-c", _FIRST_ACTION, pair[1]]
        subprocess.run(command, cwd=tempfile.gettempdir(), check=True)
        times.setdefault(pair, []).append(time.perf_counter() - began)
    medians = [median(own[1:]) for own in times.values()]  # The first run fills the file cache.
    for (_, checkpoint), seconds in zip(times, medians, strict=True):
        print(f"| {checkpoint} | {seconds:.2f} s | {seconds / medians[0]:.2f} |")


def loop(folder: str) -> None:
    """The processor time of a chunk in `lerobot-rollout`'s plain engine, and in calib alone."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.inference import SyncInferenceEngine
    from lerobot.policies import get_policy_class, make_pre_post_processors
    from lerobot.utils.import_utils import register_third_party_plugins

    register_third_party_plugins()
    config = PreTrainedConfig.from_pretrained(folder, cli_overrides=["--threads=1"])
    plugin = get_policy_class(config.type).from_pretrained(folder, config=config)
    processors = make_pre_post_processors(config, folder)
    engine = SyncInferenceEngine(plugin, *processors, {}, [], _TASK, "cpu", "stand_in")
    policy, image = plugin.adapter.policy, np.full((128, 128, 3), 128, np.uint8)
    images = dict.fromkeys(policy.cameras, image)
    state = np.zeros(policy.processor.state_width, np.float32)
    frame, rows = images | {"observation.state": state}, []
    for _ in range(_CHUNKS):
        marks = [time.process_time()]
        policy.act(images, state, _TASK)
        marks.append(time.process_time())
        for _ in range(config.n_action_steps):
            engine.get_action(frame)
            marks.append(time.process_time())
        alone, first, *others = 1e3 * np.diff(marks)
        rows.append((alone, first, sum(others), (first + sum(others)) / alone))
    alone, first, others, ratio = np.median(rows, axis=0)
    print(f"| {alone:.1f} ms | {first:.1f} ms | {others:.1f} ms | {ratio:.3f} |")


if __name__ == "__main__":
    {"start": start, "loop": loop}[sys.argv[1]](*sys.argv[2:])
