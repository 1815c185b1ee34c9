"""pi0, pi0.5 and GR00T at their real sizes, with random weights under the released names.

    python -m benchmarks.real_sizes [set] [quantize] [onnx] [pi0] [pi05] [groot]

A set is made from the whole model. Quantizing gets the real widths with few layers, and rounds one
block of each part by the default method. `onnx` exports the whole model with method=plain, and then
acts in a process of its own. A checkpoint takes up to 8 GB of TMPDIR, and its export 11 GB more.
"""

import json
import math
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.checkpoints import gr00t, pi0, pi05, write_random
from benchmarks.processes import watch
from calib.contracts.tensor_index import PARTS
from calib.files.compact import MANIFEST, read_manifest
from calib.nn.network import Network
from calib.policy.recognition import open_model
from calib.quantize.policy.recipe import matrix_blocks
from tests.support import datasets

_FRAMES = {"set": 2, "quantize": 1, "onnx": 1}
_ACTING = """
import sys, time, numpy as np, calib
from benchmarks.processes import resident_bytes
policy = calib.load_policy(sys.argv[1])
images = dict.fromkeys(policy.cameras, np.full((256, 256, 3), 99, np.uint8))
for _ in range(2):
    start = time.process_time()
    policy.act(images, np.zeros(8), "pick up the bowl")
print(f"{resident_bytes('VmHWM') / 1e9:.2f} GB, {time.process_time() - start:.1f} CPU s a call")
"""


def measure(name: str, job: str, scratch: Path) -> str:
    folder, output = scratch / "checkpoint", scratch / "output"
    shapes = _MODELS[name](folder, job != "quantize")
    write_random(folder / "model.safetensors", shapes)
    network = open_model({"plugin": "auto", "checkpoint": str(folder)}).network()
    data = datasets.rlds(scratch / "data", datasets.episodes(2, side=256))
    keys = [f"model.checkpoint={folder}", "dataset=libero_spatial", f"dataset.path={data}"]
    keys += [f"sampler.frames={_FRAMES[job]}", f"output_dir={output}"]
    if job == "quantize":
        (recipe := scratch / "recipe.json").write_text(json.dumps(_one_block_each(network)))
        keys = ["quantize", *keys, "holdout_frames=0", f"recipe={recipe}"]
    if job == "onnx":
        keys = ["quantize", *keys, "holdout_frames=1", "target=onnx", "method=plain"]
    run = watch(*keys, "model=auto", CALIB_CACHE=str(scratch / "cache"))
    weights = sum(map(math.prod, shapes.values()))
    figures = f"{weights:,} weights, {run.peak_bytes / 1e9:.2f} GB"
    figures += f", {run.processor_seconds:.0f} CPU s, frames: {_FRAMES[job]}"
    if job == "set":
        return figures
    if job == "onnx":
        acting = subprocess.check_output(
            [sys.executable, "-c", _ACTING, output / "onnx"], text=True
        )
        return f"{figures}; acting: {acting.strip()}"
    tensors = network.tensors
    held = read_manifest(output / "policy" / MANIFEST).tensors
    return f"{figures}, rounded {dict(Counter(tensors.part(n) for n in held if held[n].type))}"


def _one_block_each(network: Network) -> dict[str, str | None]:
    """The last stack's first block stands for the head."""
    recipe: dict[str, str | None] = {network.tensors.table: None}
    for part in PARTS:
        blocks = matrix_blocks(network, [part])
        firsts = [block for block in blocks.values() if block.endswith(".0")]
        chosen = (firsts or list(blocks.values()))[-1]
        recipe |= {name: "Q4_0" for name in blocks if name.startswith(f"{chosen}.")}
    return recipe


_MODELS = {"pi0": pi0, "pi05": pi05, "groot": gr00t}

if __name__ == "__main__":
    for job in [j for j in _FRAMES if j in sys.argv] or _FRAMES:
        for name in [n for n in _MODELS if n in sys.argv] or _MODELS:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"{name}, {job}: {measure(name, job, Path(scratch))}", flush=True)
