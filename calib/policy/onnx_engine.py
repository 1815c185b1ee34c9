"""The ONNX Runtime engine, which runs an ONNX policy's graphs and imports no torch."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError, first_line
from calib.base.notices import warn
from calib.base.runtime import DType, Runtime
from calib.contracts.engine import Engine, Loop
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.policy.onnx_kernels import why_slow

# ONNX Runtime sends its first event while it is imported, so its own switch would come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

OUTPUT = "out."
"""The start of each output's name in a graph, since a step gives tensors of its inputs' names."""

_ONLY_FATAL = 4


def onnx_runtime(device: str, dtype: DType | str, threads: int | None) -> Runtime:
    """Where an ONNX policy runs. What its graphs cannot do is refused."""
    if device not in ("auto", "cpu"):
        raise CalibError(
            f"calib runs an ONNX policy only on the CPU, and not on device={device}. Use "
            "device=cpu. A GPU has no fast kernel for W8A8's graphs: give it the compact policy "
            "beside this one, or give TensorRT an export of type=F32."
        )
    if dtype == "bfloat16":
        raise CalibError("An ONNX policy computes in the types of its graphs. Leave out dtype.")
    # torch obeys this variable and ONNX Runtime does not, so a baseline would get other threads.
    usual = os.environ.get("OMP_NUM_THREADS", "")
    return Runtime(threads=threads or (int(usual) if usual.isdecimal() else 0) or None)


class OnnxEngine(Engine[Array]):
    most_together = 1

    def __init__(
        self,
        label: str,
        graphs: Mapping[str, Path],
        weights: Path,
        loop: Callable[[Sample], Loop],
        threads: int | None = None,
    ) -> None:
        self.label, self._loop, self._weights = label, loop, weights
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or 0, _ONLY_FATAL
        # Each graph has threads of its own, which would otherwise spin while the next one runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # The runtime would otherwise round the inputs of any matrix that a graph expands to floats.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        # The kernel that joins a sum and a norm takes several times as long as the two apart.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "SkipLayerNormFusion"
        )
        self._sessions = {
            stage: onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            for stage, path in graphs.items()
        }

    @classmethod
    def open(
        cls, checkpoint: Checkpoint, loop: Callable[[Sample], Loop], threads: int | None
    ) -> Self:
        """Asking a checkpoint for a file's path verifies the file's checksum."""
        assert checkpoint.compact is not None and checkpoint.compact.onnx is not None
        onnx = checkpoint.compact.onnx
        matrices = (kind for name, kind in onnx.types.items() if name != onnx.table)
        if reason := why_slow(set(matrices)):
            warn(reason)
        graphs = {stage: checkpoint.path(file) for stage, file in onnx.graphs.items()}
        return cls(checkpoint.label, graphs, checkpoint.path(onnx.weights), loop, threads)

    @property
    def nbytes(self) -> int:
        return self._weights.stat().st_size

    def loop(self, sample: Sample) -> Loop:
        return self._loop(sample)

    def tensors(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: a.astype(np.float32) if a.dtype == float else a for name, a in arrays.items()}

    def array(self, tensor: Array) -> Array:
        return tensor

    def acting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def embed(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._run("embed", inputs)

    def prefill(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._run("prefill", inputs)

    def step(self, context: Mapping[str, Array]) -> dict[str, Array]:
        return self._run("step", context)

    def _run(self, stage: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
        session: Any = self._sessions[stage]
        taken = {one.name: tensors[one.name] for one in session.get_inputs() if one.name in tensors}
        try:
            outputs = session.run(None, taken)
        except Exception as error:  # The runtime's errors have no common class.
            raise CalibError(
                f"The {stage} graph of {self.label} does not take this observation: "
                f"{first_line(error)} Run it with the model's keys that it was made with."
            ) from None
        names = (one.name.removeprefix(OUTPUT) for one in session.get_outputs())
        return dict(zip(names, outputs, strict=True))
