"""Runs a set of embeddings through the layers, for llama.cpp's importance matrix and for GPTQ."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from gguf import GGUFWriter
from torch import Tensor

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.runtime import DType, Runtime
from calib.base.terminal import progress
from calib.contracts.engine import Loop
from calib.contracts.sample import Sample
from calib.files.drafts import Draft
from calib.nn.engine import TorchEngine
from calib.nn.layouts import LAYOUTS
from calib.nn.tensors import Tensors
from calib.policy.language_model import LanguageModel
from calib.policy.weights import release
from calib.quantize.ggml.algebra import add_lower_gram, mirror
from calib.quantize.ggml.hessian import InputStatistics
from calib.quantize.ggml.rounding import choose_codes_again, may_be_rough, naming
from calib.quantize.gguf_writer import GgufTensor, write_gguf
from calib.quantize.inputs import Embeddings
from calib.quantize.language.gguf_file import (
    SHARING_AN_INPUT,
    GgufFile,
    gguf_names,
    matrix_names,
    weight_name,
)
from calib.quantize.method import Statistics
from calib.quantize.rounder import Rounder
from calib.quantize.stacks import Stack
from calib.quantize.streams import Stream

_FLOOR = 1e-12
"""A share of the largest sum. llama-quantize destroys a block whose importance is all zero."""
_COPIED_AT_ONCE = 2**24  # bytes


class _LayerStream(Stream):
    """A `Stream` that takes a layer by its number, and a matrix by its `LanguageModel` name."""

    def forward(self, engine: TorchEngine, loop: Loop, inputs: Tensors) -> None:
        """A stored set passes through the language model once, and never reaches the head."""
        engine.network.read(inputs)

    def block(self, layer: int) -> str:
        return self._full_name(f"layers.{layer}")

    def sums(
        self, layer: int, added: Callable[[Tensor | None, Tensor], Tensor], *, advance: bool
    ) -> dict[tuple[str, ...], Tensor]:
        """A statistic of the inputs of each group of matrices that share theirs. `added` takes the
        sum so far and a batch's tokens."""
        groups = [tuple(weight_name(layer, name) for name in group) for group in SHARING_AN_INPUT]
        firsts = [self._full_name(group[0]) for group in groups]
        totals: dict[tuple[str, ...], Tensor] = {}
        for seen in self.through(self.block(layer), firsts, advance=advance):
            for group, first in zip(groups, firsts, strict=True):
                totals[group] = added(totals.get(group), seen[first])
        return totals

    def advance_with(self, layer: int, weight: Callable[[str], Tensor]) -> None:
        """Pass a layer with the matrices that `weight` gives, in place of the checkpoint's."""
        self.sharing_an_input(self.block(layer), ())  # This loads the layer.
        for name in (weight_name(layer, name) for group in SHARING_AN_INPUT for name in group):
            self.layer(self._full_name(name)).weight.copy_(weight(name))
        self.advance(self.block(layer))

    def _full_name(self, name: str) -> str:
        return f"{self.network.tensors.language}.{name}"


def _with_energy(total: Tensor | None, x: Tensor) -> Tensor:
    return x.square().sum(0).add_(0 if total is None else total)


def _with_gram(total: Tensor | None, x: Tensor) -> Tensor:
    total = x.new_zeros(x.shape[1], x.shape[1]) if total is None else total
    add_lower_gram(total, x.T)
    return total


@contextmanager
def _layer_stream(
    model: LanguageModel, samples: Sequence[Sample], near: Path, rough: Iterable[str] = ()
) -> Iterator[_LayerStream]:
    """The stream's files lie beside `near`, since the temporary folder is often too small."""
    folder, layers = near.with_name(f"{near.name}.activations"), model.config.num_hidden_layers
    stream = _LayerStream(model.streamed(rough=rough), Embeddings(samples), folder)
    try:
        with torch.no_grad():
            stream.enter(Stack(tuple(map(stream.block, range(layers))), in_a_loop=False))
            yield stream
    finally:
        release(stream.network)
        shutil.rmtree(folder)


def write_imatrix(model: LanguageModel, samples: Sequence[Sample], label: str, path: Path) -> None:
    """For each input column of each matrix, the importance is Σ x² over all the tokens."""
    layers, tensors = model.config.num_hidden_layers, {}
    tokens = sum(len(sample["inputs_embeds"]) for sample in samples)
    with (
        _layer_stream(model, samples, path) as stream,
        progress("Importance matrix", layers, "layer") as bar,
    ):
        for index in range(layers):
            sums = stream.sums(index, _with_energy, advance=True)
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


def compensate(
    model: LanguageModel,
    samples: Sequence[Sample],
    stock: GgufFile,
    path: Path,
    feed: Literal["quantized", "original"] = "quantized",
    damping: float = 0.02,
    draft: Draft | None = None,
    rounder: Rounder | None = None,
    dtype: DType = "float32",
) -> None:
    """Copy `stock` to `path` a layer at a time, keeping its scales and choosing codes by GPTQ.

    A `rounder` chooses both the scales and the codes instead.
    Each finished layer is committed to the `draft`. The layers that it already holds are only run.
    """
    layers, samples = model.config.num_hidden_layers, model.answered(samples)
    model.unload()
    result, done = stock.at(path), draft.done if draft else 0
    types = {name: stock.tensors[own].type for name, own in matrix_names(layers).items()}
    coarse = {kind for kind in LAYOUTS if may_be_rough(kind, Runtime(model.device, dtype), damping)}
    rough = {name for name, kind in types.items() if kind in coarse}
    if done:
        log.info("Continuing after %d of %d layers.", done, layers)
    else:
        path.write_bytes(b"")
    with (
        _layer_stream(model, samples, path, rough) as stream,
        progress("Compensating", layers, "layer") as bar,
    ):
        for index in range(layers if done < layers else 0):
            if index >= done:
                _copy_up_to(stock.end_of_layer(index), stock.path, path)
                hessians = stream.sums(index, _with_gram, advance=feed == "original")
                for names in list(hessians):  # Each is freed after its use, as they are large.
                    roughly = rough.issuperset(names)
                    with naming(" or ".join(names)):
                        inputs = InputStatistics(mirror(hessians.pop(names)), damping, roughly)
                    _round(model, names, inputs, result, rounder)
                    del inputs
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
    model: LanguageModel,
    names: Sequence[str],
    inputs: InputStatistics,
    file: GgufFile,
    rounder: Rounder | None,
) -> None:
    for name in names:
        gguf_name = gguf_names(model.config.num_hidden_layers)[name]
        kind = file.tensors[gguf_name].type
        if kind not in LAYOUTS:
            continue
        weight = file.reordered(model.tensor(name), gguf_name, model, to_gguf=True)
        if rounder:
            known = {"energy": inputs.hessian.diagonal(), "hessian": inputs}
            found: dict[str, object] = {
                need: known[need] for need in rounder.needs_for(weight.shape[1])
            }
            packed = rounder.round(weight, kind, Statistics(name, found))
        else:
            blocks = torch.tensor(file.blocks(gguf_name), device=model.device)
            with naming(name):
                packed = choose_codes_again(blocks, weight, kind, inputs)
        file.overwrite(gguf_name, packed.cpu().numpy())
