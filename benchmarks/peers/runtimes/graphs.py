"""calib's processor and loop around three graphs that another runtime runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import calib
from calib.contracts.engine import Engine, Loop
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.policy.recognition import open_model

Feed = dict[str, Array]


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: Callable[[Feed], Sequence[Array]]


def stages_in(folder: Path, ending: str = "onnx") -> list[str]:
    """A model that answers at once has no graph for a step."""
    return [name for name in ("embed", "prefill", "step") if (folder / f"{name}.{ending}").exists()]


def policy_of(checkpoint: Path, graphs: Mapping[str, Graph]) -> Policy:
    model = open_model({"plugin": "auto", "checkpoint": str(checkpoint)})
    return Policy(model.deployed_processor(), _GraphEngine(model, graphs))


def calibration_feeds(
    checkpoint: Path, graphs: Mapping[str, Graph], frames: Path
) -> dict[str, list[Feed]]:
    """What each stage is given while the policy acts on a set, at every step of its loop."""
    feeds: dict[str, list[Feed]] = {stage: [] for stage in graphs}

    def recording(stage: str, graph: Graph) -> Graph:
        def run(feed: Feed) -> Sequence[Array]:
            feeds[stage].append(feed)
            return graph.run(feed)

        return Graph(graph.inputs, graph.outputs, run)

    policy = policy_of(checkpoint, {stage: recording(stage, one) for stage, one in graphs.items()})
    samples = calib.load(frames)
    for index in range(len(samples)):
        policy.act_on([samples.observation(index)], [samples[index].get("noise")])
    return feeds


class _GraphEngine(Engine[Array]):
    most_together = 1

    def __init__(self, model: PolicyModel, graphs: Mapping[str, Graph]) -> None:
        self.label, self._model, self._graphs = model.checkpoint.label, model, graphs

    @property
    def nbytes(self) -> int:
        raise NotImplementedError("A peer's memory is measured on its whole process.")

    def loop(self, sample: Sample) -> Loop:
        return self._model.loop("act", sample)

    def tensors(self, arrays: Mapping[str, Array]) -> Feed:
        return {name: a.astype(np.float32) if a.dtype == float else a for name, a in arrays.items()}

    def array(self, tensor: Array) -> Array:
        return tensor

    def acting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def embed(self, inputs: Mapping[str, Array]) -> Feed:
        return self._run("embed", inputs)

    def prefill(self, inputs: Mapping[str, Array]) -> Feed:
        return self._run("prefill", inputs)

    def step(self, context: Mapping[str, Array]) -> Feed:
        return self._run("step", context)

    def _run(self, stage: str, tensors: Mapping[str, Array]) -> Feed:
        graph = self._graphs[stage]
        outputs = graph.run({name: tensors[name] for name in graph.inputs})
        # calib's own name for this prefix is in a module that would load ONNX Runtime.
        return dict(zip((n.removeprefix("out.") for n in graph.outputs), outputs, strict=True))
