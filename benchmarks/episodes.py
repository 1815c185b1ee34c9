"""What an episode costs: python -m benchmarks.episodes CHECKPOINT [KEY=VALUE…]."""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import calib


def episode_cost(checkpoint: Path, *overrides: str) -> str:
    """Processor time of a whole command on one thread, imports and loading included."""
    start = time.process_time()
    import torch

    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        os.environ["CALIB_CACHE"] = scratch
        evaluation = calib.evaluate_policy(
            *("simulator=metaworld", "device=cpu", "wandb.mode=disabled", *overrides),
            model={"checkpoint": checkpoint},
            output_dir=scratch,
        )
    seconds, score = time.process_time() - start, evaluation.policy.score
    return (
        f"{seconds / score.episodes:.2f} core-seconds an episode in "
        f"{evaluation.policy.policy['dtype']}; {score.successes} of {score.episodes} succeeded"
    )


if __name__ == "__main__":
    print(episode_cost(Path(sys.argv[1]), *sys.argv[2:]))
