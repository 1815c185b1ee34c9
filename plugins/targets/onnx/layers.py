"""Puts the real layers in place of a traced graph's placeholders, one matrix at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from calib.files.arrays import Array, StoredArray
from calib.files.compact import PackedArray
from calib.nn.blocks import block_type
from calib.nn.layouts import LAYOUTS, read_levels, read_scales
from calib.nn.network import Network
from calib.nn.tensors import to_torch
from calib.plugins.targets.onnx.attention import RUNTIME
from calib.plugins.targets.onnx.tracing import DOMAIN
from calib.policy.weights import read_tensor

PACKED_BITS = {"Q4_0": 4, "Q8_0": 8}
"""The types whose codes `MatMulNBits` holds exactly."""

_ALIGNMENT = 2**16  # bytes. Every system can map a file from a multiple of this.
_KEPT_IN_GRAPH = 2**12  # bytes. The runtime must see small constants, such as shapes, to fold them.


class WeightsFile:
    """The one file of tensors that all the graphs refer to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: dict[str, ir.ExternalTensor] = {}
        path.touch()

    def tensor(self, name: str, compute: Callable[[], Array]) -> ir.ExternalTensor:
        """A tensor that two stages share is computed and written only once."""
        if name not in self._written:
            array = np.ascontiguousarray(compute())
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % (_ALIGNMENT if array.nbytes > _ALIGNMENT else 64)))
                offset = file.tell()
                file.write(array.data)
            kind, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
            self._written[name] = ir.ExternalTensor(
                self._path.name, offset, array.nbytes, kind, shape=shape, name=name
            )
        return self._written[name]


def fill_in_layers(model: ir.Model, stage: str, network: Network, file: WeightsFile) -> None:
    """Replace the placeholders, and move the graph's own large tensors into the file too."""
    graph = model.graph
    for name, value in graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.nbytes > _KEPT_IN_GRAPH:
            value.const_value = file.tensor(f"{stage}/{name}", tensor.numpy)
    for node in [node for node in graph if node.domain == DOMAIN]:
        layer, (x,) = (
            _Layer(graph, network, file, node.attributes["layer"].as_string()),
            node.inputs,
        )
        assert x is not None
        y = layer.look_up(x) if node.op_type == "Table" else layer.linear(x)
        ir.convenience.replace_nodes_and_values(graph, node, [node], layer.nodes, node.outputs, [y])
    graph.opset_imports.pop(DOMAIN, None)
    for node in graph:
        node.metadata_props.clear()  # They hold the stack traces of tracing, with their paths.
        if node.domain == RUNTIME:
            graph.opset_imports[RUNTIME] = 1


class _Layer:
    """Makes the nodes of one linear layer, or of the token table."""

    def __init__(self, graph: ir.Graph, network: Network, file: WeightsFile, path: str) -> None:
        self._graph, self._file, self._path, self._tensors = graph, file, path, network.tensors
        self._has_bias = getattr(network.get_submodule(path), "bias", None) is not None
        self._name = network.tensors.stored_name(f"{path}.weight")
        self._stored = network.tensors.stored(self._name)
        self.nodes: list[ir.Node] = []

    def linear(self, x: ir.Value) -> ir.Value:
        product, bias = self._product(x), f"{self._path}.bias"
        if not self._has_bias:
            return product
        return self._op(
            "Add", product, self._constant(bias, lambda: _values(self._tensors.stored(bias)))
        )

    def _product(self, x: ir.Value) -> ir.Value:
        name, stored = self._name, self._stored
        if not isinstance(stored, PackedArray) or stored.kind not in PACKED_BITS:
            return self._op("MatMul", x, self._constant(f"{name}.T", lambda: _values(stored).T))
        bits, (outputs, inputs) = PACKED_BITS[stored.kind], stored.shape

        def codes() -> Array:
            unsigned = _levels(stored).view(np.uint8) + np.uint8(2 ** (bits - 1))
            return unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4

        return self._op(
            "MatMulNBits",
            x,
            self._constant(f"{name}.codes", codes),
            self._constant(f"{name}.scales", lambda: _scales(stored)[..., 0]),
            domain=RUNTIME,
            K=inputs,
            N=outputs,
            bits=bits,
            block_size=block_type(stored.kind).block_size,
        )

    def look_up(self, ids: ir.Value) -> ir.Value:
        name, stored = self._name, self._stored
        if not isinstance(stored, PackedArray) or stored.kind not in PACKED_BITS:
            return self._op("Gather", self._constant(name, lambda: _values(stored)), ids)
        levels = self._op("Gather", self._constant(f"{name}.levels", lambda: _levels(stored)), ids)
        scales = self._op("Gather", self._constant(f"{name}.factors", lambda: _scales(stored)), ids)
        blocks = self._op("Mul", self._op("Cast", levels, to=ir.DataType.FLOAT), scales)
        assert ids.shape is not None
        # A zero keeps an axis as it is. The last block of a row may be padded.
        padded = self._op("Reshape", blocks, self._integers(*[0] * ids.shape.rank(), -1))
        return self._op("Slice", padded, *map(self._integers, (0, stored.shape[1], -1)))

    def _constant(self, name: str, compute: Callable[[], Array]) -> ir.Value:
        graph = self._graph
        if name not in graph.initializers:
            tensor = self._file.tensor(name, compute)
            value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
            graph.register_initializer(value)
        return graph.initializers[name]

    def _integers(self, *values: int) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.array(values, np.int64)))

    def _op(self, kind: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        self.nodes.append(node := ir.node(kind, inputs, attributes, domain=domain))
        return node.outputs[0]


def _values(stored: StoredArray) -> Array:
    return read_tensor(stored).float().numpy()


def _blocks(stored: PackedArray) -> torch.Tensor:
    return to_torch(stored.blocks()).view(-1, block_type(stored.kind).block_bytes)


def _levels(stored: PackedArray) -> Array:
    """int8 [rows, blocks, weights in a block]."""
    levels = read_levels(_blocks(stored), LAYOUTS[stored.kind]).numpy()
    return levels.reshape(stored.shape[0], -1, levels.shape[1])


def _scales(stored: PackedArray) -> Array:
    """float32 [rows, blocks, 1]."""
    scales, _ = read_scales(_blocks(stored), LAYOUTS[stored.kind])
    return scales.numpy().reshape(stored.shape[0], -1, 1)
