"""Makes one row's policy. A peer's weights are saved as a compact policy, so that all run alike."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import calib
from benchmarks.processes import resident_bytes
from calib.base.runtime import Runtime
from calib.cli.composition import compose_request
from calib.cli.quantize import read_settings
from calib.nn.blocks import TYPES
from calib.policy.weights import read_tensor, streamed
from calib.quantize.ggml import library
from calib.quantize.inputs import Frames
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.plan import PolicyPlan
from calib.quantize.policy.recipe import Recipe, by_block
from calib.quantize.policy.rounding import add_nearest
from calib.quantize.stacks import find_stacks
from calib.quantize.streams import Stream


def by_ggml(plan: PolicyPlan, name: str, importance: Tensor | None) -> Tensor:
    kind, weight = str(plan.settings.type), read_tensor(plan.model.tensors.stored(name)).float()
    padding = (0, -weight.shape[1] % TYPES[kind].block_size)
    importance = None if importance is None else functional.pad(importance, padding) + 1e-12
    return library.encode(functional.pad(weight, padding), kind, importance)


def with_importance(
    plan: PolicyPlan, frames: Frames, scratch: Path
) -> Iterator[Mapping[str, Tensor]]:
    """Each input's mean square in the original, which is what llama-imatrix collects."""
    stream = Stream(
        streamed(plan.model.network("calibrate"), Runtime()), frames, scratch / "stream"
    )
    waiting = blocks_of(plan)
    for stack in find_stacks(stream.network, frames.inputs(0)):
        if waiting:
            stream.enter(stack)
            for block in stack.blocks:
                stream.advance(block, keeping=(names := waiting.pop(block, [])))
                energies = {n: torch.cat(list(stream.kept(n))).square().mean(0) for n in names}
                yield {name: by_ggml(plan, name, energy) for name, energy in energies.items()}


def blocks_of(plan: PolicyPlan) -> dict[str, list[str]]:
    return by_block(plan.matrices.blocks, plan.matrices.names)


@torch.no_grad()
def make_peer(folder: Path, tool: str, job: list[str], keys: list[str]) -> dict[str, Any]:
    # AutoRound's values are kept in float16, and counted as it would pack them.
    kind = "F16" if tool == "autoround" else keys[0]
    asked = [*job, f"type={kind}", f"output_dir={folder}"]
    plan = PolicyPlan(
        read_settings(compose_request("quantize", asked, {})), Runtime(), in_sweep=False
    )
    assert isinstance(plan.asked, Recipe)
    types, frames, matrices = plan.asked.types, plan.calibration, plan.matrices
    writer = CompactWriter(plan.policy, plan.model.tensors, types)
    add_nearest([matrices.table], writer, "cpu")
    bits = stored_bits = matrices.bits_per_weight(types)
    with TemporaryDirectory() as scratch:
        if tool == "autoround":
            from benchmarks.quantizers.autoround import tuned

            blocks = tuned(plan, frames, blocks_of(plan), Path(scratch), *map(int, keys))
            bits = int(keys[0]) + 16 / int(keys[1])
        elif tool == "imatrix":
            blocks = with_importance(plan, frames, Path(scratch))
        else:
            blocks = ({n: by_ggml(plan, n, None) for n in own} for own in blocks_of(plan).values())
        for tensors in filter(None, blocks):
            writer.add(tensors)
    provenance = plan.described(plan.asked) | {"checkpoint": plan.original, "method": tool}
    writer.finish(plan.files, matrices.read | plan.always_read, plan.options, provenance)
    size = sum(path.stat().st_size for path in plan.policy.rglob("*") if path.is_file())
    size -= (stored_bits - bits) * sum(map(matrices.weights, matrices.names)) / 8
    return {"bits": bits, "bytes": size}


def by_onnxruntime(folder: Path, job: list[str]) -> dict[str, Any]:
    """Its stock dynamic quantizer, on the graphs of type=F32. The result goes to `graphs`."""
    from benchmarks.peers.runtimes.onnxruntime_tools import optimize, quantize_dynamic

    keys = ("type=F32", "table=F32", "method=plain", "target=onnx")
    graphs = calib.quantize_policy(*job, *keys, output_dir=folder).files["onnx"]
    for tool, name in ((optimize, "optimized"), (quantize_dynamic, "graphs")):
        (folder / name).mkdir()
        tool(graphs, graphs := folder / name)
    return {"bits": 8, "bytes": sum(path.stat().st_size for path in graphs.iterdir())}


def main(folder: Path, tool: str, job: list[str], keys: list[str]) -> None:
    if tool == "calib":
        quality = calib.quantize_policy(*job, *keys, output_dir=folder).quality
        assert quality is not None
        made = {"bits": quality["bits_per_weight"], "bytes": quality["bytes"]}
    elif tool == "onnxruntime":
        made = by_onnxruntime(folder, job)
    else:
        made = make_peer(folder, tool, job, keys)
    made |= {"seconds": time.process_time(), "peak_bytes": resident_bytes("VmHWM")}
    made["answer"] = calib.load_policy(folder / "policy").processor.answer
    (folder / "spent.json").write_text(json.dumps(made))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *json.loads(sys.argv[3]))
