"""A W8A8 layer as nodes. `calib/nn/input_forms.py` has the formula."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from torch import Tensor

from calib.files.arrays import Array
from calib.files.compact import PackedArray
from calib.nn.blocks import decode, unpack_integers
from calib.nn.input_forms import SMALLEST_SCALE, TOKEN_LEVELS, InputForm
from calib.nn.tensors import to_torch
from calib.plugins.targets.onnx.building import RUNTIME, Builder

_ZERO = 128  # Inputs are unsigned, since the runtime's fast kernels on x86 take no others.


@dataclass(frozen=True)
class _Input:
    """A layer's input in its form. A rotated one has lost its leading axes: [tokens, width]."""

    form: InputForm
    values: ir.Value
    levels: ir.Value
    scale: ir.Value
    zero: ir.Value


class IntegerLayers:
    def __init__(self, build: Builder, rounds_inputs: bool) -> None:
        """Without `rounds_inputs` the products are in floats, for checking the rest of a graph."""
        self._build, self._rounds_inputs = build, rounds_inputs
        self._inputs: dict[ir.Value, list[_Input]] = {}

    def linear(
        self, x: ir.Value, name: str, stored: PackedArray, bias: Callable[[], Array | float]
    ) -> ir.Value:
        build, form = self._build, InputForm.of(stored)
        assert form is not None

        def unpacked() -> tuple[Tensor, Tensor]:
            return unpack_integers(to_torch(stored.blocks()))

        def shifted_bias() -> Array:
            shifted = decode(to_torch(stored.blocks()), stored.kind) @ form.formed(form.shift)
            return np.asarray(shifted.numpy() + bias(), np.float32)

        weights = build.stored(f"{name}.levels", lambda: unpacked()[1].T.contiguous().numpy())
        scales = build.stored(f"{name}.scales", lambda: unpacked()[0].flatten().numpy())
        added, given = build.stored(f"{name}.bias", shifted_bias), self._input(x, name, form)
        if not self._rounds_inputs:
            expanded = build.op("DequantizeLinear", weights, scales, axis=1)
            y = build.op("Add", build.op("MatMul", given.values, expanded), added)
        elif form.is_rotated:  # The product itself takes only one scale for all tokens.
            product = self._product(given, build.small(1, np.float32), weights, scales)
            y = build.op("Add", build.op("Mul", product, given.scale), added)
        else:
            y = self._product(given, given.scale, weights, scales, added)
        if not form.is_rotated:
            return y
        leading, width = build.op("Shape", x, end=-1), build.small([stored.shape[0]])
        return build.op("Reshape", y, build.op("Concat", leading, width, axis=0))

    def _product(
        self,
        given: _Input,
        scale: ir.Value,
        weights: ir.Value,
        scales: ir.Value,
        bias: ir.Value | None = None,
    ) -> ir.Value:
        inputs = given.levels, weights, scale, scales, given.zero, None, bias
        return self._build.op("MatMulIntegerToFloat", *inputs, domain=RUNTIME)

    def _input(self, x: ir.Value, name: str, form: InputForm) -> _Input:
        """Layers that take one input in one form, such as q, k and v, have it rounded once."""
        known = self._inputs.setdefault(x, [])
        if same := next((one for one in known if form.equals(one.form)), None):
            return same
        build, x = self._build, self._smoothed(x, name, form)
        if form.is_rotated:
            known.append(self._by_tokens(self._rotated(x, form), form))
        else:
            known.append(_Input(form, x, *build.ops("DynamicQuantizeLinear", x, outputs=3)))
        return known[-1]

    def _smoothed(self, x: ir.Value, name: str, form: InputForm) -> ir.Value:
        """x × factors - shift × factors. A norm before the layer takes the factors into its weight,
        and a LayerNorm the shift into its bias, at no cost."""
        build, factors = self._build, form.factors.numpy()
        added = -form.shift.numpy() * factors
        if (norm := x.producer()) and _is_plain_norm(norm, factors.shape):
            source, weight, bias = (*norm.inputs, None)[:3]
            folded = [build.stored(f"{name}.norm", lambda: build.values(weight) * factors)]
            if norm.op_type == "LayerNormalization":
                whole = added + (build.values(bias) * factors if bias else 0)
                folded.append(build.stored(f"{name}.norm_bias", lambda: whole))
                added = np.zeros_like(added)
            x = build.op(norm.op_type, source, *folded, domain=norm.domain, **norm.attributes)
        elif (factors != 1).any():
            x = build.op("Mul", x, build.stored(f"{name}.factors", lambda: factors))
        return (
            build.op("Add", x, build.stored(f"{name}.shift", lambda: added)) if added.any() else x
        )

    def _rotated(self, x: ir.Value, form: InputForm) -> ir.Value:
        build, size = self._build, len(form.rotation)
        runs = build.op("Reshape", x, build.small([-1, size]))
        rotated = build.op("MatMul", runs, build.stored(f"hadamard.{size}", form.rotation.numpy))
        return build.op("Reshape", rotated, build.small([-1, len(form.shift)]))

    def _by_tokens(self, x: ir.Value, form: InputForm) -> _Input:
        build = self._build
        largest = build.op("ReduceMax", build.op("Abs", x), build.small([1]))
        step = build.op("Div", largest, build.small(TOKEN_LEVELS, np.float32))
        scale = build.op("Max", step, build.small(SMALLEST_SCALE, np.float32))
        scales, zero = build.op("Squeeze", scale, build.small([1])), build.small(_ZERO, np.uint8)
        zeros = build.op("Expand", zero, build.op("Shape", scales))
        return _Input(form, x, build.op("QuantizeLinear", x, scales, zeros, axis=0), scale, zero)


def _is_plain_norm(node: ir.Node, shape: tuple[int, ...]) -> bool:
    """Whether it is a norm with a constant weight for each channel."""
    constants = (value.const_value for value in node.inputs[1:] if value is not None)
    is_norm = node.op_type in ("LayerNormalization", "SimplifiedLayerNormalization")
    return is_norm and all(one is not None and one.shape == ir.Shape(shape) for one in constants)
