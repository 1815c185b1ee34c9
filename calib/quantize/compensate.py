"""Step 4: keep the scales that llama-quantize chose, and choose the codes again, layer by layer."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from calib.base.terminal import progress
from calib.contracts.language_model import LanguageModel
from calib.contracts.sample import Sample
from calib.files.cache import written_whole
from calib.quantize.activations import Group, activations
from calib.quantize.gguf_file import GgufFile
from calib.quantize.names import layer_names
from calib.quantize.packing import LAYOUTS, grid, pack
from calib.quantize.rounding import Compensator, gram_matrix
from calib.quantize.settings import Feed


def compensate(
    model: LanguageModel,
    samples: Sequence[Sample],
    stock: GgufFile,
    path: Path,
    feed: Feed = "quantized",
    damping: float = 0.02,
) -> None:
    layers, samples = model.config.num_hidden_layers, model.answered(samples)
    with (
        written_whole(path) as draft,
        activations(model, samples, path) as stream,
        progress("Compensating", layers, "layer") as bar,
    ):
        shutil.copyfile(stock.path, draft)
        result = stock.at(draft)
        for index in range(layers):
            grams = stream.run(model.layer(index), index, gram_matrix, advance=feed == "original")
            for group in list(grams):
                _round_again(model, result, index, group, Compensator(grams.pop(group), damping))
            if feed == "quantized" and index + 1 < layers:
                stream.run(result.applied_to(model).layer(index), index, None, advance=True)
            bar.update()


def _round_again(
    model: LanguageModel, file: GgufFile, layer: int, group: Group, compensator: Compensator
) -> None:
    for name, gguf_name in (layer_names(layer, module) for module in group):
        kind = file.tensors[gguf_name].type
        if kind not in LAYOUTS:
            continue
        blocks = file.blocks(gguf_name)
        scale, offset = (torch.from_numpy(part).to(model.device) for part in grid(blocks, kind))
        weight = file.reordered(model.tensor(name), gguf_name, model, to_gguf=True)
        codes = compensator.codes(weight, scale, offset, LAYOUTS[kind].levels)
        file.overwrite(gguf_name, pack(blocks, codes.cpu().numpy(), kind))
