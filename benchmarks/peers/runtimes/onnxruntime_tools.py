"""ONNX Runtime's optimizer and its two quantizers, used as its guides advise for transformers."""

import platform
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.peers.runtimes.graphs import Feed, calibration_feeds, stages_in
from benchmarks.peers.runtimes.in_onnxruntime import open_graphs

_PRODUCTS = ["MatMul", "Gemm"]


def optimize(graphs: Path, folder: Path) -> None:
    """The guide has this in place of `quant_pre_process` for a transformer."""
    fusions = FusionOptions("bert")
    fusions.enable_bias_gelu = False  # It would put the exact GELU in place of the tanh one.
    for file in (f"{stage}.onnx" for stage in stages_in(graphs)):
        optimized = optimize_model(str(graphs / file), optimization_options=fusions)
        optimized.save_model_to_file(str(folder / file), use_external_data_format=True)


def quantize_dynamic(graphs: Path, folder: Path) -> None:
    for file in (f"{stage}.onnx" for stage in stages_in(graphs)):
        quantization.quantize_dynamic(graphs / file, folder / file, **_settings())


def quantize_static(checkpoint: Path, graphs: Path, frames: Path, folder: Path) -> None:
    """Only the linear layers' inputs are rounded, within a percentile. The defaults round their
    outputs and the attention too, within the extremes, which leaves more error."""
    for stage, feeds in calibration_feeds(checkpoint, open_graphs(graphs), frames).items():
        file = f"{stage}.onnx"
        quantization.quantize_static(
            graphs / file,
            folder / file,
            _Reader(feeds),
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod.Percentile,
            nodes_to_quantize=_linear_layers(graphs / file),
            # Without a stride, it would hold every activation of every frame.
            **_settings(OpTypesToExcludeOutputQuantization=_PRODUCTS, CalibStridedMinMax=1),
        )


def _settings(**extra: Any) -> dict[str, Any]:
    # Without VNNI, x86 saturates on weights of 8 bits, so the guide advises 7 there.
    saturates = platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()
    return {
        "op_types_to_quantize": _PRODUCTS,
        "per_channel": True,
        "reduce_range": saturates,
        "use_external_data_format": True,
        # Shape inference finds no type for the outputs of the optimizer's fused operators.
        "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT, **extra},
    }


def _linear_layers(path: Path) -> list[str]:
    graph = onnx.load(path, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [n.name for n in graph.node if n.op_type in _PRODUCTS and n.input[1] in weights]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds, self._left = feeds, iter(feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = iter(self._feeds[start_index:end_index])

    def get_next(self) -> Feed | None:
        return next(self._left, None)
