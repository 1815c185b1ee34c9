"""Step 2: llama.cpp's importance matrix, the summed squares of each weight matrix's inputs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from calib.base.errors import CalibError
from calib.base.terminal import progress
from calib.contracts.sample import Sample
from calib.policy.language_model import LanguageModel
from calib.quantize.drafts import drafting
from calib.quantize.language.activations import layer_stream
from calib.quantize.language.names import gguf_names

_FLOOR = 1e-12  # of the largest value: llama-quantize destroys a block whose importance is all zero


def write_imatrix(model: LanguageModel, samples: Sequence[Sample], label: str, path: Path) -> None:
    layers = model.config.num_hidden_layers
    tokens = sum(len(sample["inputs_embeds"]) for sample in samples)
    with (
        drafting(path) as draft,
        layer_stream(model, samples, draft) as stream,
        progress("Importance matrix", layers, "layer") as bar,
    ):
        writer = GGUFWriter(draft, arch="")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", [label])
        writer.add_uint32("imatrix.chunk_count", len(samples))
        writer.add_uint32("imatrix.chunk_size", max(1, tokens // len(samples)))
        for index in range(layers):
            sums = stream.sums(index, lambda x: x.square().sum(0), advance=True)
            for group, total in sums.items():
                if not total.isfinite().all():
                    raise CalibError(f"The inputs of layer {index} overflow. Check the checkpoint.")
                floored = total.clamp(min=float(total.max()) * _FLOOR or 1.0).cpu().numpy()
                for name in map(gguf_names(layers).get, group):
                    writer.add_tensor(f"{name}.in_sum2", floored[None].astype(np.float32))
                    writer.add_tensor(f"{name}.counts", np.array([[tokens]], np.float32))
            bar.update()
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
