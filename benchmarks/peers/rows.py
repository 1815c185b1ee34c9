"""The rows of the table: what each one is, and how it is made and loaded."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.keeping import RELEASE, made
from benchmarks.peers.materials import Materials
from benchmarks.peers.worker import Call, NotRunError

YARDSTICK = "original"


@dataclass(frozen=True)
class Row:
    label: str
    prepare: Callable[[Materials], Call]
    """It makes the row's files, and returns the call that loads them."""


def onnx_policy(label: str, folder: Path) -> Row:
    return Row(
        f"calib, {label}", lambda m: _loading("in_calib", m, checkpoint=folder, steps=m.steps)
    )


def _released(m: Materials) -> Call:
    return Call("in_calib:load_released", {"source": m.release, "checkpoint": m.acting})


def _lerobot(m: Materials, float32: bool) -> Call:
    return _loading("in_lerobot", m, _program("LEROBOT_PYTHON"), float32=float32)


def _onnxruntime(m: Materials, quantizer: str | None = None) -> Call:
    graphs = _by_tool(m, "onnxruntime_tools:optimize", graphs=m.graphs)
    if quantizer:
        calibration = _calibration(m) if quantizer == "quantize_static" else {}
        graphs = _by_tool(m, f"onnxruntime_tools:{quantizer}", graphs=graphs, **calibration)
    return _loading("in_onnxruntime", m, graphs=graphs)


def _openvino(m: Materials, quantizer: str | None = None, float32: bool = False) -> Call:
    python = _program("OPENVINO_PYTHON")
    graphs = _by_tool(m, "openvino_tools:convert", python, graphs=m.graphs)
    if quantizer:
        calibration = _calibration(m) if quantizer == "quantize" else {}
        graphs = _by_tool(m, f"openvino_tools:{quantizer}", python, graphs=graphs, **calibration)
    return _loading("in_openvino", m, python, graphs=graphs, float32=float32)


def _vla_cpp(m: Materials) -> Call:
    _setting("VLA_LIBRARY")
    return _loading("in_vla_cpp", m, file=m.gguf)


ROWS = {
    YARDSTICK: Row("The original, in load_policy", lambda m: _loading("in_calib", m)),
    "release": Row(f"The original, at {RELEASE}", _released),
    "lerobot": Row("LeRobot, as it loads", partial(_lerobot, float32=False)),
    "lerobot-f32": Row("LeRobot, float32", partial(_lerobot, float32=True)),
    "ort-f32": Row("ONNX Runtime, float32", _onnxruntime),
    "ort-dynamic": Row(
        "ONNX Runtime, dynamic int8", partial(_onnxruntime, quantizer="quantize_dynamic")
    ),
    "ort-static": Row(
        "ONNX Runtime, static int8", partial(_onnxruntime, quantizer="quantize_static")
    ),
    "openvino": Row("OpenVINO, default precision", _openvino),
    "openvino-f32": Row("OpenVINO, float32", partial(_openvino, float32=True)),
    "openvino-int8": Row("OpenVINO, NNCF's int8", partial(_openvino, quantizer="quantize")),
    "openvino-weights": Row(
        "OpenVINO, NNCF's int8 weights", partial(_openvino, quantizer="compress_weights")
    ),
    "vla-cpp": Row("vla.cpp, BF16", _vla_cpp),
}


def _loading(module: str, m: Materials, python: str = sys.executable, **arguments: Any) -> Call:
    return Call(f"{module}:load", {"checkpoint": m.acting} | arguments, python)


def _by_tool(m: Materials, function: str, python: str = sys.executable, **arguments: Any) -> Path:
    """The folder that a peer's own tool makes."""
    name = function.replace("_tools:", "-")
    name += f"-{arguments['frames'].name}" if "frames" in arguments else ""
    call = Call(function, arguments, python)
    return made(m.folder / name, lambda folder: call.run(folder=folder))


def _calibration(m: Materials) -> dict[str, Path]:
    return {"checkpoint": m.checkpoint, "frames": m.calibration.path}


def _setting(variable: str) -> str:
    if not (value := os.environ.get(variable)):
        raise NotRunError(f"{variable} is not set.")
    return value


def _program(variable: str) -> str:
    if not (path := shutil.which(_setting(variable))):
        raise NotRunError(f"{variable} names no program: {os.environ[variable]}")
    return str(Path(path).absolute())
