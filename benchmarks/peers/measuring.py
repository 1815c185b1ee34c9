"""A row's error and success, which are kept, and its latency and memory, which are not."""

import json
import random
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from benchmarks.peers.materials import Materials
from benchmarks.peers.worker import Answer, Call, NotRunError, Worker
from calib.base import registry
from calib.base.terminal import progress
from calib.evaluate.playing import play
from calib.evaluate.rollout import Protocol, list_starts
from calib.evaluate.success import Outcome, Success, count_success
from calib.files.arrays import Array
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
from calib.quantize.measures import relative_error
from calib.sets.calibration_set import CalibrationSet

AS_THE_ORIGINAL = 1e-4
"""A row with less error than this differs only by the order of its sums, and is not played."""

_WARMING_CALLS = 2
_SPINNING = 0.25  # seconds. After a call, a row's idle threads hold a core for up to this long.


@dataclass
class Figures:
    label: str
    runtime: str
    actions: list[Array]
    error: float
    success: Success | None = None
    seconds: dict[int, list[float]] = field(default_factory=dict)
    """For each number of threads, the call of each round."""
    peak_bytes: int = 0


def metaworld(materials: Materials, episodes: int, first_seed: int) -> Protocol:
    """The episodes and the noise of `calib evaluate simulator=metaworld`."""
    options = {"plugin": "metaworld", "episodes": episodes, "first_seed": first_seed}
    model = open_model({"plugin": "auto", "checkpoint": str(materials.checkpoint)})
    simulator = registry.build("simulator", options)
    return Protocol(simulator, model.deployed_processor(), 0, model.actions_per_chunk)


def judge(
    label: str,
    call: Call,
    materials: Materials,
    yardstick: Figures | None,
    protocol: Protocol | None,
) -> Figures:
    """The error and the success. Without a `yardstick`, this row is it."""
    print(f"Judging: {label}", file=sys.stderr)
    holdout = materials.holdout
    with call.loaded(threads=1) as worker:
        # Any change to the files, the code or a library shows in the bits of an answer.
        probe = _act(worker, holdout, 0).actions.tobytes()
        kept = materials.folder / "judged" / fingerprint(probe, holdout.fingerprint())
        actions = _actions(worker, holdout, kept / "actions.npy")
        error = relative_error(actions, yardstick.actions if yardstick else actions)
        if not np.isfinite(error):
            raise NotRunError("Its actions are NaN or infinite.")
        figures = Figures(label, worker.runtime, actions, error)
        if protocol and (not yardstick or error >= AS_THE_ORIGINAL):
            figures.success = _success(worker, protocol, kept / fingerprint(protocol.describe()))
    return figures


def take_turns(
    calls: Mapping[str, Call], holdout: CalibrationSet, threads: int, rounds: int
) -> dict[str, list[Answer]]:
    """In a round each row answers the first frame once. The order changes from round to round."""
    answers: dict[str, list[Answer]] = {name: [] for name in calls}
    with ExitStack() as stack, progress(f"Timing, threads={threads}", rounds, "round") as bar:
        workers = {}
        for name, call in calls.items():
            workers[name] = stack.enter_context(call.loaded(threads))
            for _ in range(_WARMING_CALLS):
                _act(workers[name], holdout, 0)
        for _ in range(rounds):
            for name in random.sample(list(workers), len(workers)):
                time.sleep(_SPINNING if threads > 1 else 0)
                answers[name].append(_act(workers[name], holdout, 0))
            bar.update()
    return answers


def _act(worker: Worker, samples: CalibrationSet, index: int) -> Answer:
    return worker.act(samples.observation(index), samples[index].get("noise"))


def _actions(worker: Worker, samples: CalibrationSet, file: Path) -> list[Array]:
    if not file.exists():
        actions = [_act(worker, samples, index).actions for index in range(len(samples))]
        with written_whole(file) as draft, draft.open("wb") as opened:
            np.save(opened, actions)
    return list(np.load(file))


def _success(worker: Worker, protocol: Protocol, folder: Path) -> Success:
    """Each episode is kept as it ends, so a run with more of them plays only the new ones."""
    files = {one: folder / f"{one.task}-{one.seed}.json" for one in list_starts(protocol.simulator)}
    if left := [start for start, file in files.items() if not file.exists()]:
        with (
            progress("Playing", len(left), "episode") as bar,
            closing(play(cast(Policy, worker), protocol, left, 1)) as ended,
        ):
            for rollout, outcome in ended:
                with written_whole(files[rollout.start]) as draft:
                    draft.write_text(json.dumps(asdict(outcome)))
                bar.update()
    return count_success([Outcome(**json.loads(file.read_text())) for file in files.values()])
