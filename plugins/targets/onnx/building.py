"""Adds nodes to a graph, with their tensors in the one file that all the graphs share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.files.arrays import Array

RUNTIME = "com.microsoft"
"""The domain of the operators that only ONNX Runtime has."""

_ALIGNMENT = 2**16  # bytes. Every system can map a file from a multiple of this.


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._written: dict[str, ir.ExternalTensor] = {}
        path.touch()

    def tensor(self, name: str, compute: Callable[[], Array]) -> ir.ExternalTensor:
        """A tensor that two graphs share is computed and written only once."""
        if name not in self._written:
            array = np.ascontiguousarray(compute())
            with self.path.open("ab") as file:
                file.write(bytes(-file.tell() % (_ALIGNMENT if array.nbytes > _ALIGNMENT else 64)))
                offset = file.tell()
                file.write(array.data)
            kind, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
            self._written[name] = ir.ExternalTensor(
                self.path.name, offset, array.nbytes, kind, shape=shape, name=name
            )
        return self._written[name]


class Builder:
    """Collects the nodes that are to take the place of one node of a graph."""

    def __init__(self, graph: ir.Graph, file: WeightsFile) -> None:
        self._graph, self._file = graph, file
        self._nodes: list[ir.Node] = []

    def op(self, kind: str, *inputs: ir.Value | None, domain: str = "", **keys: Any) -> ir.Value:
        return self.ops(kind, *inputs, domain=domain, outputs=1, **keys)[0]

    def ops(
        self, kind: str, *inputs: ir.Value | None, domain: str = "", outputs: int, **keys: Any
    ) -> list[ir.Value]:
        self._nodes.append(node := ir.node(kind, inputs, keys, domain=domain, num_outputs=outputs))
        return list(node.outputs)

    def stored(self, name: str, compute: Callable[[], Array]) -> ir.Value:
        """A tensor in the weights file."""
        graph = self._graph
        if name not in graph.initializers:
            tensor = self._file.tensor(name, compute)
            graph.register_initializer(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        return graph.initializers[name]

    @staticmethod
    def values(constant: ir.Value | None) -> Array:
        assert constant is not None and constant.const_value is not None
        return constant.const_value.numpy()

    def small(self, values: Any, dtype: type = np.int64) -> ir.Value:
        """A tensor in the graph itself."""
        return self.op("Constant", value=ir.tensor(np.array(values, dtype)))

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        nodes, self._nodes = self._nodes, []
        ir.convenience.replace_nodes_and_values(
            self._graph, node, [node], nodes, node.outputs, [result]
        )
