"""Step 4: keep the scales that llama-quantize chose, and choose the codes again, layer by layer."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from calib.base.notices import log
from calib.base.terminal import progress
from calib.contracts.language_model import LanguageModel
from calib.contracts.sample import Sample
from calib.nn.layouts import LAYOUTS
from calib.quantize.ggml import InputStatistics, choose_codes_again, gram_matrix
from calib.quantize.language.activations import activations
from calib.quantize.language.gguf_file import GgufFile
from calib.quantize.language.names import gguf_names, weight_name


def compensate(
    model: LanguageModel,
    samples: Sequence[Sample],
    stock: GgufFile,
    path: Path,
    feed: Literal["quantized", "original"] = "quantized",
    damping: float = 0.02,
    *,
    resume: bool = False,
) -> None:
    """With `resume`, finished layers are noted beside `path`, and those noted are only run."""
    layers, samples = model.config.num_hidden_layers, model.answered(samples)
    marks = [path.with_name(f"{path.name}.{index}.done") for index in range(layers)]
    done = sum(mark.exists() for mark in marks) if resume else 0
    if done:
        log.info("Continuing after %d of %d layers.", done, layers)
    else:
        shutil.copyfile(stock.path, path)
    result = stock.at(path)
    with (
        activations(model, samples, path) as stream,
        progress("Compensating", layers, "layer") as bar,
    ):
        for index in range(layers if done < layers else 0):
            if index >= done:
                layer = model.layer(index)
                grams = stream.run(layer, index, gram_matrix, advance=feed == "original")
                del layer
                for group in list(grams):
                    names = [weight_name(index, module) for module in group]
                    _round_again(model, names, InputStatistics(grams.pop(group), damping), result)
                if resume:
                    _mark_done(path, marks[index])
            elif feed == "original":
                stream.run(model.layer(index), index, None, advance=True)
            if feed == "quantized" and index + 1 < layers:
                stream.run(result.applied_to(model).layer(index), index, None, advance=True)
            bar.update()


def _mark_done(path: Path, mark: Path) -> None:
    with path.open("r+b") as file:  # A mark must not reach the disk before its layer does.
        os.fsync(file.fileno())
    mark.touch()


def _round_again(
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
