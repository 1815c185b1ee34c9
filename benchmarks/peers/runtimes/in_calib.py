"""calib's own `load_policy`. It is imported late, since the yardstick takes another release's."""

import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers.worker import Loaded


def load(checkpoint: Path, threads: int, steps: int | None = None) -> Loaded:
    import calib

    policy = calib.load_policy(checkpoint, device="cpu", threads=threads, num_steps=steps)
    library = "onnxruntime" if "onnxruntime" in sys.modules else "torch"
    return policy.act, f"{library} {version(library)}"


def load_released(source: Path, checkpoint: Path, threads: int) -> Loaded:
    sys.path.insert(0, str(source))
    import torch

    import calib

    assert Path(calib.__file__).is_relative_to(source), "Another calib was imported first."
    torch.set_num_threads(threads)
    policy = calib.load_policy(checkpoint, device="cpu")
    return policy.act, f"torch {torch.__version__}"
