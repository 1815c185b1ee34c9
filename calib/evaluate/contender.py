"""A policy under test: what exactly it is, and what it costs to run."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import torch

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.files.arrays import Array
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint
from calib.nn.network import Network
from calib.policy.memory import require_memory, running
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

    @cached_property
    def _network(self) -> Network:
        """Without weights. Building it may download them, so it waits for the other checks."""
        return self.model.network()

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides its actions, up to rounding."""
        model, plugin = self.model, type(self.model)
        # A fingerprint covers the files read so far, and the network reads the last of them.
        checkpoints = filter(None, (self._network.tensors.checkpoint, model.base))
        return {
            "model": model.family,
            "plugin": f"{plugin.__module__}:{plugin.__qualname__}",
            "code": fingerprint_code(plugin),
            "options": model.options.identity(),
            "fingerprint": fingerprint([c.describe()["fingerprint"] for c in checkpoints]),
            "device": self.runtime.device,
            "dtype": self.runtime.dtype,
            "unpacked": self.unpack,
            "torch": str(torch.__version__),
        }

    def describe(self) -> dict[str, Any]:
        commit = self.model.checkpoint.source.commit
        return {"checkpoint": self.location, "commit": commit, **self.identity}

    def require_room(self) -> None:
        require_memory(self._network, self.runtime, self.unpack)

    @contextmanager
    def loaded(self) -> Iterator[Policy]:
        with running(self.runtime, self.unpack, self.runtime.batch_size):
            yield self.model.policy(self.runtime, self.processor, unpack=self.unpack)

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


def check_contest(contenders: Sequence[Contender]) -> None:
    """Run before either plays, since the policy's turn may come only hours after the baseline's."""
    for contender in contenders:
        contender.require_room()
    if len({fingerprint(contender.identity) for contender in contenders}) < len(contenders):
        warn(
            "The policy and its baseline have the same weights, plugin and options, so the policy "
            "is compared with itself. Give another baseline, or open it another way with "
            "baseline_model or baseline_options."
        )
