"""Keeps the scales that llama-quantize chose, and chooses the codes again by GPTQ."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from calib.base.notices import log
from calib.base.terminal import progress
from calib.contracts.sample import Sample
from calib.files.drafts import Draft
from calib.nn.layouts import LAYOUTS
from calib.policy.language_model import LanguageModel
from calib.quantize.ggml import InputStatistics, choose_codes_again, gram_matrix, naming
from calib.quantize.language.activations import layer_stream
from calib.quantize.language.gguf_file import GgufFile
from calib.quantize.language.names import gguf_names

_COPIED_AT_ONCE = 2**24  # bytes


def compensate(
    model: LanguageModel,
    samples: Sequence[Sample],
    stock: GgufFile,
    path: Path,
    feed: Literal["quantized", "original"] = "quantized",
    damping: float = 0.02,
    draft: Draft | None = None,
) -> None:
    """Copy `stock` to `path` a layer at a time, with new codes for that layer's matrices.

    Each finished layer is committed to the `draft`. The layers that it already holds are only run.
    """
    layers, samples = model.config.num_hidden_layers, model.answered(samples)
    result, done = stock.at(path), draft.done if draft else 0
    if done:
        log.info("Continuing after %d of %d layers.", done, layers)
    else:
        path.write_bytes(b"")
    with (
        layer_stream(model, samples, path) as stream,
        progress("Compensating", layers, "layer") as bar,
    ):
        for index in range(layers if done < layers else 0):
            if index >= done:
                _copy_up_to(stock.end_of_layer(index), stock.path, path)
                hessians = stream.sums(index, gram_matrix, advance=feed == "original")
                for names in list(hessians):  # Each is freed after its use, as they are large.
                    with naming(" or ".join(names)):
                        _round(model, names, InputStatistics(hessians.pop(names), damping), result)
                if draft:
                    draft.commit(index + 1, [path])
            elif feed == "original":
                stream.advance(stream.block(index))
            if feed == "quantized" and index + 1 < layers:
                stream.advance_with(index, result.applied_to(model).tensor)
            bar.update()
    _copy_up_to(stock.path.stat().st_size, stock.path, path)


def _copy_up_to(end: int, source: Path, copy: Path) -> None:
    with source.open("rb") as reader, copy.open("ab") as writer:
        reader.seek(writer.tell())
        while data := reader.read(max(0, min(_COPIED_AT_ONCE, end - reader.tell()))):
            writer.write(data)


def _round(
    model: LanguageModel, names: Sequence[str], inputs: InputStatistics, file: GgufFile
) -> None:
    for name in names:
        gguf_name = gguf_names(model.config.num_hidden_layers)[name]
        kind = file.tensors[gguf_name].type
        if kind not in LAYOUTS:
            continue
        blocks = torch.tensor(file.blocks(gguf_name), device=model.device)
        weight = file.reordered(model.tensor(name), gguf_name, model, to_gguf=True)
        file.overwrite(gguf_name, choose_codes_again(blocks, weight, kind, inputs).cpu().numpy())
