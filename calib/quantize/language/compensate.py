"""Step 4: keep the scales that llama-quantize chose, and choose the codes again, layer by layer."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal

import torch

from calib.base.errors import DamagedDataError
from calib.base.notices import log
from calib.base.terminal import progress
from calib.contracts.sample import Sample
from calib.files.fingerprints import fingerprint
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
    *,
    resume: bool = False,
) -> None:
    """With `resume`, each finished layer's checksum is noted beside `path`. The layers that still
    match theirs are only run."""
    layers, samples = model.config.num_hidden_layers, model.answered(samples)
    result = stock.at(path)
    done = len(list(takewhile(lambda n: resume and _is_done(result, n), range(layers))))
    if done:
        log.info("Continuing after %d of %d layers.", done, layers)
        _restore(result, stock, [name for n in range(done) for name in _tensors(result, n)])
    else:
        shutil.copyfile(stock.path, path)
    with (
        layer_stream(model, samples, path) as stream,
        progress("Compensating", layers, "layer") as bar,
    ):
        for index in range(layers if done < layers else 0):
            if index >= done:
                hessians = stream.sums(index, gram_matrix, advance=feed == "original")
                for names in list(hessians):
                    with naming(" or ".join(names)):
                        inputs = InputStatistics(hessians.pop(names), damping)
                        _round_again(model, names, inputs, result)
                    del inputs
                if resume:
                    _mark_done(result, index)
            elif feed == "original":
                stream.advance(stream.block(index))
            if feed == "quantized" and index + 1 < layers:
                stream.advance_with(index, result.applied_to(model).tensor)
            bar.update()


def _mark_done(file: GgufFile, layer: int) -> None:
    _mark(file, layer).write_bytes(_checksum(file, layer))


def _is_done(file: GgufFile, layer: int) -> bool:
    with suppress(OSError, DamagedDataError):
        return _mark(file, layer).read_bytes() == _checksum(file, layer)
    return False


def _mark(file: GgufFile, layer: int) -> Path:
    return file.path.with_name(f"{file.path.name}.{layer}.done")


def _checksum(file: GgufFile, layer: int) -> bytes:
    return fingerprint([file.blocks(name).tobytes() for name in _tensors(file, layer)]).encode()


def _tensors(file: GgufFile, layer: int) -> list[str]:
    matrices = (name for name, entry in file.tensors.items() if len(entry.shape) == 2)
    return [name for name in matrices if name.startswith(f"blk.{layer}.")]


def _restore(file: GgufFile, stock: GgufFile, finished: Sequence[str]) -> None:
    """Copy every byte outside the finished tensors again, since no checksum vouches for it."""
    kept = sorted((e.offset, e.offset + e.nbytes) for e in map(file.tensors.__getitem__, finished))
    size, position = stock.path.stat().st_size, 0
    with stock.path.open("rb") as source, file.path.open("r+b") as target:
        target.truncate(size)
        for start, end in [*kept, (size, size)]:
            source.seek(position)
            target.seek(position)
            while data := source.read(min(_COPIED_AT_ONCE, start - source.tell())):
                target.write(data)
            position = end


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
