"""A policy under test: what exactly it is, and what it costs to run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.files.arrays import Array
from calib.files.cache import cached, file_stamp
from calib.files.checkpoint import Checkpoint
from calib.files.fingerprints import checksum, fingerprint
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy

_FEWEST_TIMINGS, _MOST_TIMINGS, _TIMING_SECONDS = 3, 9, 1.0


@dataclass(frozen=True)
class Cost:
    latency_ms: float
    """The median time from one observation to its chunk, outside any batch."""
    weight_bytes: int
    device_peak_bytes: int | None
    """The most that a GPU held during those calls."""


class Contender:
    def __init__(
        self, model: PolicyModel, processor: Processor, runtime: Runtime, unpack: bool = False
    ) -> None:
        if processor.answer != "actions":
            raise CalibError(
                f"{model.checkpoint.label} answers with {processor.answer}, and only actions can "
                "be evaluated. Give the checkpoint of a policy that moves a robot."
            )
        self.model, self.runtime, self.processor = model, runtime, processor
        self.location = model.checkpoint.label
        self.unpack = unpack and model.checkpoint.compact is not None
        self.identity: dict[str, Any] = {
            "model": model.family,
            "options": model.options.identity(),
            "fingerprint": fingerprint([_contents(c) for c in (model.checkpoint, model.base) if c]),
            "device": runtime.device,
            "dtype": runtime.dtype,
            "unpacked": self.unpack,
            "torch": str(torch.__version__),
        }
        """All that decides its actions, up to rounding."""

    def describe(self) -> dict[str, Any]:
        commit = self.model.checkpoint.source.commit
        return {"checkpoint": self.location, "commit": commit, **self.identity}

    @contextmanager
    def loaded(self) -> Iterator[Policy]:
        try:
            yield self.model.policy(self.runtime, self.processor, unpack=self.unpack)
        except torch.OutOfMemoryError:
            raise CalibError(
                f"The device ran out of memory with batch_size={self.runtime.batch_size}. "
                "Lower it, or set dtype=bfloat16. What is finished is kept."
            ) from None

    def cost(self, policy: Policy, observation: Observation, noise: Array | None) -> Cost:
        device = torch.device(self.runtime.device)
        if on_gpu := device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        policy.act_on([observation], [noise])  # The first call of a shape also picks kernels.
        seconds: list[float] = []
        while len(seconds) < (_MOST_TIMINGS if sum(seconds) < _TIMING_SECONDS else _FEWEST_TIMINGS):
            start = time.perf_counter()
            policy.act_on([observation], [noise])
            seconds.append(time.perf_counter() - start)
        peak = torch.cuda.max_memory_allocated(device) if on_gpu else None
        return Cost(1000 * median(seconds), policy.nbytes, peak)


def _contents(checkpoint: Checkpoint) -> str:
    """Of every byte: a checkpoint's own fingerprint only samples large files."""
    if commit := checkpoint.source.commit:
        return f"{checkpoint.label}@{commit}"  # A repository may hold several, in folders.
    names = checkpoint.describe()["files"]
    paths = [checkpoint.source.path(name) for name in names]

    def read() -> str:
        return fingerprint(dict(zip(names, map(checksum, paths), strict=True)))

    return cached("checkpoints", list(map(str, paths)), str, read, file_stamp(paths))
