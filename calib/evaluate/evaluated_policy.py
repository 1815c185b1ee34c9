"""A policy under test: what exactly it is, what it costs to run, and its cached results."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.base.exhaustion import FullDiskError
from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.files.arrays import Array
from calib.files.cache import cached, recall, store
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint
from calib.nn.changes import has_global_hooks
from calib.nn.network import Network
from calib.policy.latency import latencies
from calib.policy.memory import require_memory, running
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy

T = TypeVar("T")


@dataclass(frozen=True)
class Cost:
    latency_ms: float
    """The median time from one observation to its chunk, outside any batch."""
    weight_bytes: int
    device_peak_bytes: int | None
    """The most memory that a GPU held during those calls."""


class EvaluatedPolicy:
    def __init__(
        self, model: PolicyModel, processor: Processor, runtime: Runtime, unpack: bool = False
    ) -> None:
        if processor.answer != "actions":
            raise CalibError(
                f"{model.checkpoint.label} answers with {processor.answer}, and only actions can "
                "be evaluated. Give the checkpoint of a policy that moves a robot."
            )
        if model.checkpoint.is_onnx:  # Its baseline may still run on a GPU, or in bfloat16.
            runtime = replace(runtime, device="cpu", dtype="float32")
        self.model, self.runtime, self.processor = model, runtime, processor
        self.unpack = unpack and bool(model.checkpoint.compact) and not model.checkpoint.is_onnx

    @cached_property
    def network(self) -> Network:
        """The network without its weights. Building it may download them, so it is built late."""
        return self.model.network()

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the policy's actions, up to rounding."""
        model, plugin = self.model, type(self.model)
        # A fingerprint covers the files read so far, and the network reads the last of them.
        own = model.checkpoint if model.checkpoint.is_onnx else self.network.tensors.checkpoint
        checkpoints = filter(None, (own, model.base))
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
        source = self.model.checkpoint.source
        engine = "ONNX Runtime" if self.model.checkpoint.is_onnx else "PyTorch"
        where = {"checkpoint": source.label, "commit": source.commit, "engine": engine}
        return where | self.identity

    @contextmanager
    def loaded(self) -> Iterator[Policy]:
        with running(self.runtime, self.unpack, self.runtime.batch_size):
            yield self.model.policy(self.runtime, self.processor, unpack=self.unpack)

    def acting_thread(self) -> AbstractContextManager[Executor | None]:
        """Where it acts during episodes. The simulator stays, since OpenGL is tied to a thread."""
        if self.runtime.device != "cuda":
            return ThreadPoolExecutor(1)
        gpu = torch.cuda.current_device()  # Each thread has its own.
        return ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(gpu,))

    def cache(self, policy: Policy, conditions: object, example: Observation) -> "Results":
        return ResultCache(policy, (self.identity, conditions), example)

    def cost(self, policy: Policy, observation: Observation, noise: Array | None) -> Cost:
        device = torch.device(self.runtime.device)
        if on_gpu := device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        (seconds,) = latencies([policy], observation, noise)
        peak = torch.cuda.max_memory_allocated(device) if on_gpu else None
        return Cost(1000 * seconds, policy.nbytes, peak)


class LoadedPolicy(EvaluatedPolicy):
    """A policy that the user holds. No hash can tell what was done to it, so nothing that it
    answers is reused, and no two of its evaluations count as the same."""

    def __init__(
        self, policy: Policy, model: PolicyModel, runtime: Runtime, unpack: bool = False
    ) -> None:
        super().__init__(model, policy.processor, runtime, unpack)
        self._policy = policy

    @cached_property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"in_memory": uuid.uuid4().hex}

    @contextmanager
    def loaded(self) -> Iterator[Policy]:
        with running(self.runtime, self.unpack, self.runtime.batch_size):
            yield self._policy

    def acting_thread(self) -> AbstractContextManager[Executor | None]:
        """None, because the user's autocast and torch modes hold only in the user's thread."""
        return nullcontext()

    def cache(self, policy: Policy, conditions: object, example: Observation) -> "Results":
        return Results()


def check_before_running(policies: Sequence[EvaluatedPolicy]) -> None:
    """Check both first, since the policy's turn may come hours after the baseline's."""
    if len(policies) > 1 and isinstance(policies[0], LoadedPolicy) and has_global_hooks():
        raise CalibError(
            "A hook is registered for every module of this process, so it would change the "
            "baseline too. Register it on the modules of policy.network."
        )
    waiting = (one for one in policies if not isinstance(one, LoadedPolicy))
    for evaluated in (one for one in waiting if not one.model.checkpoint.is_onnx):
        require_memory(evaluated.network, evaluated.runtime, evaluated.unpack)
    if len({fingerprint(evaluated.identity) for evaluated in policies}) < len(policies):
        warn(
            "The policy and its baseline have the same weights, plugin and options, so the policy "
            "is compared with itself. Give another baseline, or open it another way with "
            "baseline_model or baseline_options."
        )


class Results:
    """A policy's finished work, kept for this run alone."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def get(self, kind: str, key: object, shape: type[T]) -> T | None:
        return self._held.get(fingerprint(kind, key))

    def put(self, kind: str, key: object, value: object) -> None:
        self._held[fingerprint(kind, key)] = value


class ResultCache(Results):
    """A policy's finished work, kept in the cache under everything that decided it.

    `conditions` is all that is known to decide the policy's answers, and `example` is any
    observation under those conditions.
    """

    def __init__(self, policy: Policy, conditions: object, example: Observation) -> None:
        self._conditions = fingerprint(conditions, _probe_actions(policy, conditions, example))

    def get(self, kind: str, key: object, shape: type[T]) -> T | None:
        return recall(kind, (self._conditions, key), shape)

    def put(self, kind: str, key: object, value: object) -> None:
        """A full disk stops the run, which would otherwise go on for hours and then have nowhere
        to write its result. A cache that cannot be written for another reason only costs time."""
        try:
            store(kind, (self._conditions, key), value)
        except FullDiskError:
            raise
        except OSError:
            return


def _probe_actions(policy: Policy, conditions: object, example: Observation) -> bytes:
    """The policy's actions for one fixed observation.

    They show changes that no file does, such as a variable that was set in a notebook or in the
    environment, or another version of a library.
    """
    random, shape = np.random.default_rng(0), policy.processor.noise_shape
    images = {
        name: random.integers(0, 256, image.shape, np.uint8)
        for name, image in example.images.items()
    }
    state = example.state
    if state is not None:
        # A made-up state could lie outside the policy's range, so the first real one is kept.
        state = np.array(cached("probes", conditions, list[float], state.tolist), np.float32)
    noise = random.standard_normal(shape, np.float32) if shape else None
    return policy.act(images, state, "pick it up", noise).tobytes()
