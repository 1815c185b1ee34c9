"""ONNX Runtime, as it runs any graphs."""

from functools import partial
from pathlib import Path

import onnxruntime

from benchmarks.peers.runtimes.graphs import Graph, policy_of, stages_in
from benchmarks.peers.worker import Loaded


def load(checkpoint: Path, graphs: Path, threads: int) -> Loaded:
    policy = policy_of(checkpoint, open_graphs(graphs, threads))
    return policy.act, f"onnxruntime {onnxruntime.__version__}"


def open_graphs(folder: Path, threads: int = 0) -> dict[str, Graph]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Each graph has threads of its own, which would otherwise spin while the next one runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def opened(path: Path) -> Graph:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        inputs, outputs = session.get_inputs(), session.get_outputs()
        return Graph(
            [x.name for x in inputs], [y.name for y in outputs], partial(session.run, None)
        )

    return {stage: opened(folder / f"{stage}.onnx") for stage in stages_in(folder)}
