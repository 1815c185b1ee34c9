"""A network's three stages as ONNX graphs, with a placeholder for each matrix.

The matrices are never loaded, so tracing a policy takes little memory whatever its size. What the
network computes in place of their products is meaningless, and only its shapes are used.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.rewriter.ort_fusions.rms_normalization import fuse_rms_normalization
from torch import Tensor, nn
from torch.export import Dim

from calib.base.errors import CalibError, first_line
from calib.base.runtime import Runtime
from calib.contracts.engine import Loop, run
from calib.contracts.processor import Processor
from calib.contracts.sample import Inputs
from calib.nn.blocks import KEPT
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.nn.tensors import Tensors
from calib.plugins.targets.onnx.examples import made_up_inputs
from calib.plugins.targets.onnx.fusing import Fusing
from calib.policy.model import PolicyModel
from calib.policy.onnx_engine import OUTPUT
from calib.policy.weights import load

DOMAIN = "calib"
OPSET = 21


class _Placeholder(nn.Module):
    """Stands for a linear layer or the token table, as one node that names the layer."""

    def __init__(self, path: str, width: int, is_table: bool) -> None:
        super().__init__()
        self._path, self._width, self._is_table = path, width, is_table

    def forward(self, x: Tensor) -> Tensor:
        kind, leading = ("Table", x.shape) if self._is_table else ("Linear", x.shape[:-1])
        result: Tensor = torch.onnx.ops.symbolic(
            f"{DOMAIN}::{kind}",
            (x,),
            {"layer": self._path},
            dtype=torch.float32,
            shape=(*leading, self._width),
            version=1,
        )
        return result


class _Stage(nn.Module):
    """The exporter names its inputs and outputs by their places."""

    def __init__(self, network: Network, stage: str, takes: Sequence[str], fuses: bool) -> None:
        super().__init__()
        self.network, self.name, self.takes, self._fuses = network, stage, takes, fuses

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.takes, tensors, strict=True))
        with Fusing() if self._fuses else contextlib.nullcontext():
            given = getattr(self.network, self.name)(inputs).values()
        # torch 2.10 would rename an input that is given back as it is.
        return tuple(one.clone() if any(one is t for t in tensors) else one for one in given)


class _Examples(TorchEngine):
    """Notes what each stage takes and gives at each call."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.calls: dict[str, list[tuple[Tensors, list[str]]]] = {}

    def embed(self, inputs: Tensors) -> dict[str, Tensor]:
        return self._note("embed", inputs, super().embed(inputs))

    def prefill(self, inputs: Tensors) -> dict[str, Tensor]:
        return self._note("prefill", inputs, super().prefill(inputs))

    def step(self, context: Tensors) -> dict[str, Tensor]:
        return self._note("step", context, super().step(context))

    def _note(self, stage: str, inputs: Tensors, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        self.calls.setdefault(stage, []).append((inputs, list(outputs)))
        return outputs


def trace(model: PolicyModel) -> Iterator[tuple[str, ir.Model]]:
    """Each stage that the policy runs, with its graph.

    A policy that is all in floats gets standard operators only, so that any runtime can take it.
    """
    assert model.checkpoint.compact is not None
    fuses = not KEPT.keys() >= set(model.checkpoint.compact.types.values())
    network = _with_placeholders(model.network("act"))
    examples = _Examples(network)
    for inputs, steps in zip(_varied_inputs(model.processor()), (3, 2), strict=True):
        # A flow's number of steps is free too. Any other loop has the number that it needs.
        loop = Loop([0.0] * steps) if model.num_steps else network.loop(inputs.sample)
        with torch.no_grad():
            run(examples, loop, examples.batched([inputs]))
    for stage, calls in examples.calls.items():
        (first, gives), *others = calls
        free = [_free_axes(first[name], *(other[name] for other, _ in others)) for name in first]
        graph = _exported(_Stage(network, stage, list(first), fuses), first, free, gives)
        if fuses:
            fuse_rms_normalization(graph)
        yield stage, graph


def _free_axes(first: Tensor, *others: Tensor) -> dict[int, Any]:
    axes = range(first.ndim)
    return {n: Dim.AUTO for n in axes if any(one.shape[n] != first.shape[n] for one in others)}


def _with_placeholders(network: Network) -> Network:
    table = network.paths["table"]
    _ = network.blocks  # They are found by their linear layers, so before those are replaced.
    for path, layer in list(network.named_modules()):
        if path == table or isinstance(layer, nn.Linear):
            width = network.tensors.shape(f"{path}.weight")[path == table]
            network.set_submodule(path, _Placeholder(path, width, path == table))
    return load(network, Runtime(), fast=False)


def _varied_inputs(processor: Processor) -> Iterator[Inputs]:
    """A large observation and a small one. The axes on which they differ are left free.

    Tracing takes an axis of length 1 to be fixed, so the large one has more than one of everything.
    """
    processor.leave_out([])  # Even the slots that were empty in training, which a user may fill.
    yield made_up_inputs(processor, (336, 448), "pick up the cup and put it in the drawer", 3)
    if not processor.needs_every_camera:
        processor.leave_out(processor.cameras[1:])
    yield made_up_inputs(processor, (56, 28), "go", 1)


def _exported(
    stage: _Stage, inputs: Tensors, free: Sequence[Mapping[int, Any]], gives: Sequence[str]
) -> ir.Model:
    # Export would take two names of one tensor for a single input.
    tensors = tuple(tensor.clone() for tensor in inputs.values())
    try:
        with _quiet():
            program = torch.onnx.export(
                stage.eval(),
                tensors,
                input_names=list(inputs),
                output_names=[OUTPUT + name for name in gives],
                dynamic_shapes=(tuple(free),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CalibError(
            f"The `{stage.name}` of this policy cannot be exported to ONNX: "
            f"{first_line(error.__cause__ or error)} docs/plugins.md says what a stage may do."
        ) from error
    assert program is not None
    model: ir.Model = program.model
    for unused in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(unused)
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of libraries that calib does not use."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
