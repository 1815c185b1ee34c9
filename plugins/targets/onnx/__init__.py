"""An ONNX policy: the network's own stages as graphs, which calib runs without torch."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.files.compact import MANIFEST, ONNX_FORMAT, OnnxFiles, write_manifest
from calib.files.sealed import FileRecord
from calib.nn.blocks import BlockType
from calib.nn.engine import TorchEngine
from calib.nn.tensors import to_torch
from calib.plugins.targets.onnx.examples import made_up_inputs
from calib.plugins.targets.onnx.lerobot import lerobot_commands, open_to_lerobot
from calib.policy.model import PolicyModel
from calib.policy.onnx_kernels import RUNNABLE
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
from calib.policy.weights import release, streamed
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.target import Target

_WEIGHTS = "weights.onnx_data"
_TOLERANCE = 1e-3  # relative. Two engines add in different orders, which gives about 1e-6.
_CHECKED_STEPS = 4  # A long diffusion magnifies that difference at every step.


class Onnx(Target):
    takes_own_types = is_policy = True

    def can_run(
        self, model: PolicyModel, name: str, shape: tuple[int, ...], kind: BlockType
    ) -> bool:
        return kind.name in RUNNABLE

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        import onnx_ir

        from calib.plugins.targets.onnx.building import WeightsFile
        from calib.plugins.targets.onnx.layers import with_layers
        from calib.plugins.targets.onnx.tracing import trace

        # Some checkpoints keep their statistics among the weights, and the processor reads those.
        statistics = sorted(compact.checkpoint.consulted)
        weights, network, traced = WeightsFile(folder / _WEIGHTS), compact.network(), {}
        with progress("Exporting", 3, "stage") as bar:
            for stage, graph in trace(compact):
                traced[stage] = graph
                bar.update()
        graphs = {stage: folder / f"{stage}.onnx" for stage in traced}

        def save(rounds_inputs: bool) -> None:
            for stage, path in graphs.items():
                onnx_ir.save(
                    with_layers(traced[stage], stage, network, weights, rounds_inputs), path
                )

        # Rounded inputs turn the last bits in which two engines differ into whole levels, and that
        # noise would hide a fault. So the graphs are checked before they round their inputs.
        save(rounds_inputs=False)
        _require_same_answer(compact, graphs, weights.path)
        save(rounds_inputs=True)
        _describe(compact, folder, {stage: path.name for stage, path in graphs.items()}, statistics)
        return [
            *lerobot_commands(compact),
            "To serve your robot's client without torch, install from calib's repository.",
            "pip install ./packages/robot",
            "calib serve model.checkpoint={folder}",
        ]


def _describe(
    compact: PolicyModel, folder: Path, graphs: dict[str, str], statistics: list[str]
) -> None:
    """Add the processor's files, and a manifest like the compact policy's. It gives only the shapes
    of the tensors that went into the graphs."""
    checkpoint, manifest = compact.checkpoint, compact.checkpoint.compact
    assert manifest is not None
    for name in manifest.files.keys() - checkpoint.weight_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.path(name), folder / name)
    open_to_lerobot(compact, folder)
    writer = CompactWriter(folder, compact.tensors, {})
    if statistics:
        writer.add({name: to_torch(checkpoint.tensor(name).read()) for name in statistics})
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    shapes = {name: one.shape for name, one in manifest.tensors.items() if name not in writer}
    changes = {
        "format": ONNX_FORMAT,
        "onnx": OnnxFiles(
            graphs=graphs, weights=_WEIGHTS, types=manifest.types, table=compact.tensors.table
        ),
        "tensors": {name: writer.record(name) for name in statistics},
        "unread": manifest.unread | shapes,
        "files": {path.relative_to(folder).as_posix(): FileRecord.of(path) for path in files},
    }
    write_manifest(folder / MANIFEST, manifest.model_copy(update=changes))


@torch.no_grad()
def _require_same_answer(compact: PolicyModel, graphs: dict[str, Path], weights: Path) -> None:
    """Tracing follows one path through the code, so a stage that branches on its data exports
    without complaint. This observation has other sizes than those that were traced."""
    from calib.policy.onnx_engine import OnnxEngine

    steps = {"num_steps": min(compact.num_steps, _CHECKED_STEPS)} if compact.num_steps else {}
    location = compact.checkpoint.path(MANIFEST).parent
    compact = open_model({"plugin": "auto", "checkpoint": str(location)} | steps)
    processor = compact.deployed_processor()
    inputs = made_up_inputs(processor, (120, 160), "move the block to the left", frames=2)
    network = streamed(compact.network(), Runtime(), rounds_inputs=False)
    (expected,) = Policy(processor, TorchEngine(network)).answer([inputs])
    release(network)
    engine = OnnxEngine("the export", graphs, weights, partial(compact.loop, "act"))
    (found,) = Policy(processor, engine).answer([inputs])
    error = np.linalg.norm(found - expected)
    if not error <= _TOLERANCE * np.linalg.norm(expected):  # That refuses NaN too.
        raise CalibError(
            f"The ONNX graphs' answer is {error / np.linalg.norm(expected):.1%} from the "
            "network's, so they were not kept. If the model is a plugin, docs/plugins.md says what "
            "a stage may do."
        )
