"""The language-model contract on transformers' own decoder layers, with one in memory at a time."""

import importlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calib.base.runtime import Runtime
from calib.contracts.language_model import LanguageModel, Prediction
from calib.contracts.sample import Sample, Segment, attention_allowed
from calib.files.checkpoint import Checkpoint
from calib.nn.kernels import times_transposed
from calib.plugins.models.common.weights import Weights, load_module, settings_of, to_torch

SIGNAL_ROWS = 5
_GROUP_VALUES = 2**26  # How many hidden values go through the layers together.
_FAMILIES = {
    "llama": ("llama", "Llama", "LlamaRotaryEmbedding", "LlamaRMSNorm"),
    "gemma": ("gemma", "Gemma", "GemmaRotaryEmbedding", "GemmaRMSNorm"),
    "qwen2": ("qwen2_5_vl", "Qwen2_5_VL", "Qwen2_5_VLRotaryEmbedding", "Qwen2_5_VLRMSNorm"),
    "qwen3": ("qwen3_vl", "Qwen3VLText", "Qwen3VLTextRotaryEmbedding", "Qwen3VLTextRMSNorm"),
}


class KeyValues:
    """Each layer's rotated keys and values, [1, heads, rows, size]. Acts as transformers' cache."""

    def __init__(self, earlier: "KeyValues | None" = None) -> None:
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._earlier = earlier.layers if earlier else {}

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer in self._earlier:
            before = self._earlier[layer]
            keys, values = torch.cat([before[0], keys], 2), torch.cat([before[1], values], 2)
        self.layers[layer] = keys, values
        return keys, values


@dataclass
class Pass:
    """Rows on their way through the layers. `sample` gives their positions and what they see."""

    hidden: torch.Tensor
    sample: Sample
    cache: KeyValues | None = None


@dataclass(frozen=True)
class DecoderFiles:
    checkpoint: Checkpoint
    prefix: str
    head: str
    """The full name of `lm_head.weight`. Either of a tied pair may be the one that is stored."""
    tokenizer: Path


class Decoder(LanguageModel):
    keeps_cache = False

    def __init__(self, family: str, config: Any, files: DecoderFiles, device: str) -> None:
        self.family, self.config, self.device, self._files = family, config, device, files
        config._attn_implementation = "sdpa"
        package, stem, rotary, norm = _FAMILIES[family]
        module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        self._layer_class, self._norm_class = (
            getattr(module, f"{stem}DecoderLayer"),
            getattr(module, norm),
        )
        self.rotary = getattr(module, rotary)(config).to(device)
        self.weights = Weights(files.checkpoint, Runtime(device))
        for name in (f"layers.{config.num_hidden_layers - 1}.mlp.down_proj.weight", "norm.weight"):
            files.checkpoint.tensor(files.prefix + name)

    @abstractmethod
    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        """The predictions, from samples that have been through every layer and the final norm."""

    def stored(self, name: str) -> torch.Tensor:
        checkpoint, table = self._files.checkpoint, f"{self._files.prefix}embed_tokens.weight"
        names = {
            "lm_head.weight": (self._files.head, table),
            "embed_tokens.weight": (table, self._files.head),
        }.get(name, (self._files.prefix + name,))
        return to_torch(checkpoint.tensor(checkpoint.first_of(*names)).read())

    def tokenizer_file(self) -> Path:
        return self._files.tokenizer

    def layer(self, index: int) -> torch.nn.Module:
        layer: torch.nn.Module = load_module(
            lambda: self._layer_class(self.config, index),
            lambda name: self.tensor(f"layers.{index}.{name}"),
        )
        return layer

    @torch.no_grad()
    def run_layer(
        self,
        layer: torch.nn.Module,
        index: int,
        hidden: torch.Tensor,
        sample: Sample,
        cache: KeyValues | None = None,
    ) -> torch.Tensor:
        positions = torch.tensor(sample.get("position_ids", np.arange(len(hidden))))
        output: torch.Tensor = layer(
            hidden[None],
            attention_mask=torch.tensor(sample["attention_allowed"], device=self.device)[
                None, None
            ],
            position_embeddings=self.rotary(hidden, positions.to(self.device).unsqueeze(-2)),
            cache=cache,
        )[0]
        if index < len(sample.get("deepstack", ())):
            is_image = torch.tensor(sample["segments"] == Segment.IMAGE, device=self.device)
            output[is_image] += torch.tensor(sample["deepstack"][index], device=self.device)
        return output

    @torch.no_grad()
    def run(self, passes: Sequence[Pass]) -> None:
        """Take each pass through every layer and the final norm."""
        for index in range(self.config.num_hidden_layers):
            layer = self.layer(index)
            for one in passes:
                one.hidden = self.run_layer(layer, index, one.hidden, one.sample, one.cache)
        norm = load_module(
            lambda: self._norm_class(self.config.hidden_size, self.config.rms_norm_eps),
            lambda name: self.tensor(f"norm.{name}"),
        )
        for one in passes:
            one.hidden = norm(one.hidden)

    def predict(self, samples: Sequence[Sample]) -> Iterator[Prediction]:
        for passes in self.in_groups(samples, self.keeps_cache):
            self.run(passes)
            with torch.no_grad():
                predictions = self.read_out(passes)
            yield from predictions

    def in_groups(self, samples: Sequence[Sample], keep_cache: bool) -> Iterator[list[Pass]]:
        """As many samples at a time as fit a fixed budget, since each group reads every layer."""
        config, group = self.config, []
        cached = (
            2 * config.num_hidden_layers * config.num_key_value_heads / config.num_attention_heads
        )
        for sample in samples:
            group.append(Pass(self.rows(sample), sample, KeyValues() if keep_cache else None))
            if sum(one.hidden.numel() for one in group) * (1 + keep_cache * cached) > _GROUP_VALUES:
                yield group
                group = []
        if group:
            yield group

    def logits(self, rows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        every = times_transposed(torch.cat(list(rows)), self.tensor("lm_head.weight"))
        return list(every.split([len(part) for part in rows]))


def last_rows(count: int, end: int) -> range:
    return range(max(0, end - count), end)


def continuation(positions: np.ndarray, earlier: int) -> Sample:
    """Causal rows at these positions, which follow `earlier` cached rows and see them all."""
    rows = positions.shape[-1]
    allowed = attention_allowed(np.arange(1, earlier + rows + 1))[earlier:]
    return {"position_ids": positions, "attention_allowed": allowed}


def llama_config(settings: Mapping[str, Any], **changes: Any) -> Any:
    """`changes` may set `rope_theta`, however the settings spell theirs."""
    from transformers import LlamaConfig

    kept = settings_of(settings)
    if "rope_theta" in changes:
        kept.pop("rope_parameters", None)
    return LlamaConfig(**kept | changes)
