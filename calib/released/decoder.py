"""The `Decoder` that plugins subclass for their language model, as an adapter on `Replay`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.sample import Sample, attention_allowed
from calib.contracts.tensor_index import TensorIndex
from calib.files.checkpoint import Checkpoint
from calib.nn import decoder
from calib.nn.building import without_weights
from calib.nn.decoder import llama_config
from calib.nn.network import SIGNAL_ROWS, Network, last_rows
from calib.policy.replay import Replay
from calib.policy.weights import fill
from calib.released.weights import Weights

__all__ = [
    "SIGNAL_ROWS",
    "Decoder",
    "DecoderFiles",
    "KeyValues",
    "Pass",
    "continuation",
    "last_rows",
    "llama_config",
]


class KeyValues:
    def __init__(self, earlier: "KeyValues | None" = None) -> None:
        self.layers: decoder.KeyValues = {}
        self.earlier = earlier.layers if earlier else {}

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if before := self.earlier.get(layer):
            keys, values = torch.cat([before[0], keys], 2), torch.cat([before[1], values], 2)
        self.layers[layer] = keys, values
        return keys, values


@dataclass
class Pass:
    hidden: Tensor
    sample: Sample
    cache: KeyValues | None = None


@dataclass(frozen=True)
class DecoderFiles:
    checkpoint: Checkpoint
    prefix: str
    head: str
    tokenizer: Path


class _LanguageOnly(Network):
    def embed(self, batch: Any) -> Any:
        raise TypeError("The plugin's own embedder makes its rows.")

    def read_out(self, samples: Any, sequences: Any) -> Any:
        raise TypeError("The plugin's own Decoder reads its answers out.")


class Decoder(Replay):
    keeps_cache = False

    def __init__(self, family: str, config: Any, files: DecoderFiles, device: str) -> None:
        def build() -> Network:
            tensors = TensorIndex(files.checkpoint, files.prefix.rstrip("."), files.head, {})
            with without_weights():
                network = _LanguageOnly(tensors, "replay")
                network.mount("language", tensors.language, decoder.Decoder(family, config))
                network.mount_table()
            return network

        super().__init__(build, files.tokenizer, device, lambda actions, sample: actions)
        self.weights = Weights(files.checkpoint, Runtime(device))
        self.rotary = self._empty.language.rotary

    @abstractmethod
    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        """The predictions, from samples that have been through every layer and the final norm."""

    def predict(self, samples: Sequence[Sample]) -> Iterator[Prediction]:
        for passes in self.in_groups(samples, self.keeps_cache):
            self.run(passes)
            with torch.no_grad():
                predictions = self.read_out(passes)
            yield from predictions

    @torch.no_grad()
    def run(self, passes: Sequence[Pass]) -> None:
        """Through `layer` and `run_layer`, which a subclass may override."""
        for index in range(self.config.num_hidden_layers):
            layer = self.layer(index)
            for one in passes:
                one.hidden = self.run_layer(layer, index, one.hidden, one.sample, one.cache)
        norm = deepcopy(self._empty.language.norm)
        fill(norm, lambda name: self.tensor(f"norm.{name}"))
        for one in passes:
            one.hidden = norm(one.hidden)

    @torch.no_grad()
    def run_layer(
        self,
        layer: torch.nn.Module,
        index: int,
        hidden: Tensor,
        sample: Sample,
        cache: KeyValues | None = None,
    ) -> Tensor:
        rows = self._empty.sequence(sample, {**self._embedded(sample), "inputs_embeds": hidden})
        if cache:
            rows = replace(rows, earlier=cache.earlier, cache=cache.layers)
        return torch.as_tensor(layer(hidden, decoder.Batch([rows], self.rotary)))

    def in_groups(self, samples: Sequence[Sample], keep_cache: bool) -> Iterator[list[Pass]]:
        for group in self.groups(samples, keep_cache):
            yield [Pass(self.rows(s), s, KeyValues() if keep_cache else None) for s in group]

    def logits(self, rows: Sequence[Tensor]) -> list[Tensor]:
        every = torch.cat(list(rows)) @ self.tensor("lm_head.weight").T
        return list(every.split([len(part) for part in rows]))

    def with_table(self, sample: Sample) -> Sample:
        return sample  # Only the plugin knows how its rows come from the table.


def continuation(positions: np.ndarray, earlier: int) -> Sample:
    allowed = attention_allowed(np.arange(1, earlier + positions.shape[-1] + 1))[earlier:]
    return {"position_ids": positions, "attention_allowed": allowed}
