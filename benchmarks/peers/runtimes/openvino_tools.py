"""OpenVINO's converter, and NNCF's two ways to 8 bits."""

from pathlib import Path

import nncf
import openvino

from benchmarks.peers.runtimes.graphs import calibration_feeds, stages_in
from benchmarks.peers.runtimes.in_openvino import open_graphs


def convert(graphs: Path, folder: Path) -> None:
    for stage in stages_in(graphs):
        _save(openvino.convert_model(graphs / f"{stage}.onnx"), folder, stage)


def quantize(checkpoint: Path, graphs: Path, frames: Path, folder: Path) -> None:
    """Weights and activations. The transformer's model type brings SmoothQuant with it."""
    for stage, feeds in calibration_feeds(checkpoint, open_graphs(graphs, True), frames).items():
        model = nncf.quantize(
            _read(graphs, stage),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER,
            target_device=nncf.TargetDevice.CPU,
        )
        _save(model, folder, stage)


def compress_weights(graphs: Path, folder: Path) -> None:
    """Weights alone. The runtime may round the activations itself, in groups, at each call."""
    for stage in stages_in(graphs, "xml"):
        _save(nncf.compress_weights(_read(graphs, stage)), folder, stage)


def _read(folder: Path, stage: str) -> openvino.Model:
    return openvino.Core().read_model(folder / f"{stage}.xml")


def _save(model: openvino.Model, folder: Path, stage: str) -> None:
    openvino.save_model(model, folder / f"{stage}.xml", compress_to_fp16=False)
