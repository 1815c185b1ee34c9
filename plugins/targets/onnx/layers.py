"""Puts the real layers in place of a traced graph's placeholders, one matrix at a time."""

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calib.contracts.tensor_index import TensorIndex
from calib.files.arrays import Array, StoredArray
from calib.files.compact import PackedArray
from calib.nn.blocks import block_type
from calib.nn.layouts import LAYOUTS, read_levels, read_scales
from calib.nn.network import Network
from calib.nn.tensors import to_torch
from calib.plugins.targets.onnx.building import RUNTIME, Builder, WeightsFile
from calib.plugins.targets.onnx.integers import IntegerLayers
from calib.plugins.targets.onnx.tracing import DOMAIN
from calib.policy.onnx_kernels import PACKED_BITS
from calib.policy.weights import read_tensor

_KEPT_IN_GRAPH = 2**12  # bytes. The runtime must see small constants, such as shapes, to fold them.


def with_layers(
    traced: ir.Model, stage: str, network: Network, file: WeightsFile, rounds_inputs: bool
) -> ir.Model:
    """A copy without placeholders. The graph's own large tensors go into the file too."""
    graph = (model := traced.clone()).graph
    build = Builder(graph, file)
    integers = IntegerLayers(build, rounds_inputs)
    for node in [node for node in graph if node.domain == DOMAIN]:
        path, (x,) = node.attributes["layer"].as_string(), node.inputs
        assert x is not None
        has_bias = getattr(network.get_submodule(path), "bias", None) is not None
        layer = _Layer(build, network.tensors, path, has_bias)
        y = layer.look_up(x) if node.op_type == "Table" else layer.linear(x, integers)
        build.replace(node, y)
    graph.opset_imports.pop(DOMAIN, None)
    RemoveUnusedNodesPass()(model)
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if name in traced.graph.initializers and tensor and tensor.nbytes > _KEPT_IN_GRAPH:
            value.const_value = file.tensor(f"{stage}/{name}", tensor.numpy)
    for node in graph:
        node.metadata_props.clear()  # They hold the stack traces of tracing, with their paths.
        if node.domain == RUNTIME:
            graph.opset_imports[RUNTIME] = 1
    return model


class _Layer:
    """Makes the nodes of one linear layer, or of the token table."""

    def __init__(self, build: Builder, tensors: TensorIndex, path: str, has_bias: bool) -> None:
        self._build, self._path = build, path
        self._name = tensors.stored_name(f"{path}.weight")
        self._stored = tensors.stored(self._name)
        self._bias = tensors.stored(f"{path}.bias") if has_bias else None

    def linear(self, x: ir.Value, integers: IntegerLayers) -> ir.Value:
        build, stored, bias = self._build, self._stored, self._bias
        if isinstance(stored, PackedArray) and stored.input_form:
            return integers.linear(x, self._name, stored, lambda: _values(bias) if bias else 0.0)
        product = self._product(x)
        if bias is None:
            return product
        return build.op("Add", product, build.stored(f"{self._path}.bias", lambda: _values(bias)))

    def _product(self, x: ir.Value) -> ir.Value:
        build, name, stored = self._build, self._name, self._stored
        if not isinstance(stored, PackedArray) or stored.kind not in PACKED_BITS:
            return build.op("MatMul", x, build.stored(f"{name}.T", lambda: _values(stored).T))
        bits, (outputs, inputs) = PACKED_BITS[stored.kind], stored.shape

        def codes() -> Array:
            unsigned = _levels(stored).view(np.uint8) + np.uint8(2 ** (bits - 1))
            return unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4

        return build.op(
            "MatMulNBits",
            x,
            build.stored(f"{name}.codes", codes),
            build.stored(f"{name}.scales", lambda: _scales(stored)[..., 0]),
            domain=RUNTIME,
            K=inputs,
            N=outputs,
            bits=bits,
            block_size=block_type(stored.kind).block_size,
        )

    def look_up(self, ids: ir.Value) -> ir.Value:
        build, name, stored = self._build, self._name, self._stored
        if not isinstance(stored, PackedArray) or stored.kind not in PACKED_BITS:
            return build.op("Gather", build.stored(name, lambda: _values(stored)), ids)
        levels = build.op("Gather", build.stored(f"{name}.levels", lambda: _levels(stored)), ids)
        scales = build.op("Gather", build.stored(f"{name}.factors", lambda: _scales(stored)), ids)
        blocks = build.op("Mul", build.op("Cast", levels, to=ir.DataType.FLOAT), scales)
        assert ids.shape is not None
        # A zero keeps an axis as it is. The last block of a row may be padded.
        padded = build.op("Reshape", blocks, build.small([*[0] * ids.shape.rank(), -1]))
        return build.op("Slice", padded, *(build.small([n]) for n in (0, stored.shape[1], -1)))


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
