"""llama.cpp's importance matrix: for each matrix, Σ x² over all tokens for each of its inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from calib.base.errors import CalibError
from calib.base.terminal import progress
from calib.contracts.sample import Sample
from calib.policy.language_model import LanguageModel
from calib.quantize.gguf_writer import GgufTensor, write_gguf
from calib.quantize.language.activations import layer_stream
from calib.quantize.language.names import gguf_names

_FLOOR = 1e-12
"""A share of the largest sum. llama-quantize destroys a block whose importance is all zero."""


def write_imatrix(model: LanguageModel, samples: Sequence[Sample], label: str, path: Path) -> None:
    layers, tensors = model.config.num_hidden_layers, {}
    tokens = sum(len(sample["inputs_embeds"]) for sample in samples)
    with (
        layer_stream(model, samples, path) as stream,
        progress("Importance matrix", layers, "layer") as bar,
    ):
        for index in range(layers):
            sums = stream.sums(index, lambda x: x.square().sum(0), advance=True)
            for group, total in sums.items():
                if not total.isfinite().all():
                    raise CalibError(f"The inputs of layer {index} overflow. Check the checkpoint.")
                floored = total.clamp(min=float(total.max()) * _FLOOR or 1.0).cpu().numpy()
                for name in map(gguf_names(layers).get, group):
                    tensors[f"{name}.in_sum2"] = GgufTensor.of(floored[None])
                    tensors[f"{name}.counts"] = GgufTensor.of(np.array([[tokens]]))
            bar.update()
    header = GGUFWriter(None, arch="")
    header.add_type("imatrix")
    header.add_array("imatrix.datasets", [label])
    header.add_uint32("imatrix.chunk_count", len(samples))
    header.add_uint32("imatrix.chunk_size", max(1, tokens // len(samples)))
    write_gguf(path, header, tensors)
