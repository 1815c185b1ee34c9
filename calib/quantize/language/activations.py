"""A set of embeddings on its way through the language model's layers."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from calib.contracts.engine import Loop
from calib.contracts.sample import Sample
from calib.nn.engine import TorchEngine
from calib.nn.tensors import Tensors
from calib.policy.language_model import LanguageModel
from calib.policy.weights import release
from calib.quantize.batches import Embeddings
from calib.quantize.language.names import SHARING_AN_INPUT, weight_name
from calib.quantize.stacks import Stack
from calib.quantize.streams import Stream


class LayerStream(Stream):
    """A `Stream` that takes a layer by its number, and a matrix by its `LanguageModel` name."""

    def forward(self, engine: TorchEngine, loop: Loop, inputs: Tensors) -> None:
        """A stored set passes through the language model once, and never reaches the head."""
        engine.network.read(inputs)

    def block(self, layer: int) -> str:
        return self._full_name(f"layers.{layer}")

    def sums(
        self, layer: int, statistic: Callable[[Tensor], Tensor], *, advance: bool
    ) -> dict[tuple[str, ...], Tensor]:
        """`statistic` summed over the inputs of each group of matrices that share theirs."""
        groups = [tuple(weight_name(layer, name) for name in group) for group in SHARING_AN_INPUT]
        firsts = [self._full_name(group[0]) for group in groups]
        totals: dict[tuple[str, ...], Tensor] = {}
        for seen in self.through(self.block(layer), firsts, advance=advance):
            for group, first in zip(groups, firsts, strict=True):
                value = statistic(seen[first])
                totals[group] = totals[group].add_(value) if group in totals else value
        return totals

    def advance_with(self, layer: int, weight: Callable[[str], Tensor]) -> None:
        """Pass a layer with the matrices that `weight` gives, in place of the checkpoint's."""
        self.sharing_an_input(self.block(layer), ())  # This loads the layer.
        for name in (weight_name(layer, name) for group in SHARING_AN_INPUT for name in group):
            self.layer(self._full_name(name)).weight.copy_(weight(name))
        self.advance(self.block(layer))

    def _full_name(self, name: str) -> str:
        return f"{self.network.tensors.language}.{name}"


@contextmanager
def layer_stream(
    model: LanguageModel, samples: Sequence[Sample], near: Path
) -> Iterator[LayerStream]:
    """The stream's files lie beside `near`, since the temporary folder is often too small."""
    folder, layers = near.with_name(f"{near.name}.activations"), model.config.num_hidden_layers
    stream = LayerStream(model.streamed(), Embeddings(samples), folder)
    try:
        with torch.no_grad():
            stream.enter(Stack(tuple(map(stream.block, range(layers))), in_a_loop=False))
            yield stream
    finally:
        release(stream.network)
        shutil.rmtree(folder)
