"""OpenVINO on the CPU, set for the lowest latency."""

from pathlib import Path

import openvino

from benchmarks.peers.runtimes.graphs import Graph, policy_of, stages_in
from benchmarks.peers.worker import Loaded


def load(checkpoint: Path, graphs: Path, float32: bool, threads: int) -> Loaded:
    policy = policy_of(checkpoint, open_graphs(graphs, float32, threads))
    usual = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    release = openvino.__version__.partition("-")[0]
    return policy.act, f"openvino {release}, floats in {'f32' if float32 else usual}"


def open_graphs(folder: Path, float32: bool, threads: int = 0) -> dict[str, Graph]:
    core = openvino.Core()
    # No other row is pinned to cores, and a pinned one could not avoid a busy core.
    settings = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    settings |= {"INFERENCE_NUM_THREADS": threads}
    settings |= {"EXECUTION_MODE_HINT": "ACCURACY"} if float32 else {}

    def opened(path: Path) -> Graph:
        model = core.compile_model(path, "CPU", settings)
        request = model.create_infer_request()
        return Graph(
            [x.any_name for x in model.inputs],
            [next(name for name in y.names if name.startswith("out.")) for y in model.outputs],
            lambda feed: request.infer(feed, share_inputs=True).to_tuple(),
        )

    return {stage: opened(folder / f"{stage}.xml") for stage in stages_in(folder, "xml")}
