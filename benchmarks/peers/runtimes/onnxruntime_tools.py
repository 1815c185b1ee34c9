"""ONNX Runtime's optimizer and its two quantizers, used as its guides advise for transformers."""

import platform
from pathlib import Path
from typing import Any

from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.peers.runtimes.graphs import STAGES, Feed, calibration_feeds
from benchmarks.peers.runtimes.in_onnxruntime import open_graphs


def optimize(graphs: Path, folder: Path) -> None:
    for file in (f"{stage}.onnx" for stage in STAGES):
        optimized = optimize_model(str(graphs / file))
        optimized.save_model_to_file(str(folder / file), use_external_data_format=True)


def quantize_dynamic(graphs: Path, folder: Path) -> None:
    for file in (f"{stage}.onnx" for stage in STAGES):
        quantization.quantize_dynamic(graphs / file, folder / file, **_settings())


def quantize_static(checkpoint: Path, graphs: Path, frames: Path, folder: Path) -> None:
    for stage, feeds in calibration_feeds(checkpoint, open_graphs(graphs), frames).items():
        file = f"{stage}.onnx"
        quantization.quantize_static(
            graphs / file,
            folder / file,
            _Reader(feeds),
            activation_type=quantization.QuantType.QUInt8,
            **_settings(OpTypesToExcludeOutputQuantization=["MatMul"]),
        )


def _settings(**extra: Any) -> dict[str, Any]:
    # Without VNNI, x86 saturates on weights of 8 bits, so the guide advises 7 there.
    saturates = platform.machine() == "x86_64" and "vnni" not in Path("/proc/cpuinfo").read_text()
    return {
        "op_types_to_quantize": ["MatMul"],
        "per_channel": True,
        "reduce_range": saturates,
        "use_external_data_format": True,
        "extra_options": {"MatMulConstBOnly": True, "DefaultTensorType": 1, **extra},
    }


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)
