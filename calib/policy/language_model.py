"""A policy from its language model on, which replays a set of embeddings a layer at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, overload

import numpy as np
import torch
from torch import Tensor

from calib.base.runtime import Runtime
from calib.contracts.engine import Loop, answers
from calib.contracts.language_model import Prediction
from calib.contracts.sample import Inputs, Sample
from calib.files.arrays import Array, StoredArray
from calib.nn.engine import TorchEngine
from calib.nn.kernels import use_rough_linears
from calib.nn.network import Network
from calib.policy.weights import check_weights, leave_table_in_file, read_tensor, release, stream

WeightSource = Callable[[str], Tensor | None]

_CACHED_VALUES = 2**27  # How large a KV cache the samples that run together may have.


@dataclass
class LanguageModel:
    """Predicts in float32, and reads each weight only when it is needed.

    Tensors have transformers' names without a prefix: `embed_tokens.weight`,
    `layers.0.mlp.up_proj.weight`, `norm.weight`, `lm_head.weight`.
    """

    build: Callable[[], Network]
    tokenizer_file: Path
    in_real_units: Callable[[Array, Sample], Array]
    answer_tokens: int
    """For a model whose sets hold only the question, how long an answer it is given."""
    device: str
    replacements: WeightSource | None = None

    def __post_init__(self) -> None:
        self._empty = self.build()
        self.family = self._empty.language.family
        """`llama`, `gemma`, `qwen2` or `qwen3`."""
        self.config = self._empty.language.config
        """The transformers configuration that the policy really runs with."""
        check_weights(self._empty)

    @property
    def head_size(self) -> int:
        usual = self.config.hidden_size // self.config.num_attention_heads
        return int(getattr(self.config, "head_dim", usual))

    @cached_property
    def network(self) -> Network:
        """A network that streams the layers of the language model, and holds all of an expert."""
        return self.streamed(self._empty.parts["language"])

    def unload(self) -> None:
        """Free `network`, whose layers a GPU may have kept. It is built again if it is needed."""
        if network := vars(self).pop("network", None):
            release(network)

    def streamed(self, blocks: Sequence[str] | None = None, rough: Iterable[str] = ()) -> Network:
        """A new network that streams these blocks, by default all. The `rough` matrices multiply
        in bfloat16."""
        network, prefix = self.build(), f"{self._empty.tensors.language}."
        use_rough_linears(network, (prefix + name for name in rough))
        tensors, paths = network.tensors, network.paths
        own_names = {tensors.table: "embed_tokens.weight"}
        streamed = list(network.blocks if blocks is None else blocks)
        if "lm_head" in paths:
            own_names[f"{paths['lm_head']}.weight"] = "lm_head.weight"
            streamed = list(dict.fromkeys([*streamed, paths["lm_head"]]))

        def read(name: str) -> Tensor:
            if name in own_names or name.startswith(prefix):
                return self._held(own_names.get(name) or name.removeprefix(prefix))
            return read_tensor(tensors.stored(name), self.device)

        if not self._has_other_table:
            leave_table_in_file(network)
        return stream(network, Runtime(self.device), streamed, read)

    @cached_property
    def _has_other_table(self) -> bool:
        return bool(self.replacements and self.replacements("embed_tokens.weight") is not None)

    def with_weights(self, source: WeightSource) -> Self:
        """The same model, with each tensor that `source` gives in place of its own."""
        return replace(self, replacements=source)

    def stored(self, name: str) -> Tensor:
        """A tensor of the checkpoint, in its own type."""
        return read_tensor(self.array(name))

    def array(self, name: str) -> StoredArray:
        """The same, not yet read."""
        tensors = self._empty.tensors
        full_name = tensors.lm_head if name == "lm_head.weight" else f"{tensors.language}.{name}"
        return tensors.stored(full_name)

    def tensor(self, name: str) -> Tensor:
        return self._held(name).to(self.device, torch.float32)

    def _held(self, name: str) -> Tensor:
        replaced = self.replacements(name) if self.replacements else None
        return self.stored(name) if replaced is None else replaced

    def predict(self, samples: Sequence[Sample]) -> Iterator[Prediction]:
        names = ("hidden", "logits", "actions", "values", "read")
        for sample, found in self._answers(samples, names):
            if "actions" in found and "action_units" in sample:
                actions = self.in_real_units(found["actions"].cpu().numpy(), sample)
                found["actions"] = torch.from_numpy(actions)
            for name in found.keys() & {"hidden", "read"}:  # Any padding is at the start.
                found[name] = found[name][-len(sample["inputs_embeds"]) :]
            readout, signal = self.network.compared_tokens(sample)
            yield Prediction(readout_rows=readout, signal_rows=signal, **found)

    @torch.no_grad()
    def with_table(self, sample: Sample) -> Sample:
        """The sample with its text looked up again, if the token table was replaced."""
        if not self._has_other_table or not {"input_ids", "segments"} <= sample.keys():
            return sample
        network = self.network
        inputs = TorchEngine(network).batched([Inputs(sample)])
        is_token = network.is_token(inputs["segments"])[..., None]
        embedded = network.text_embeddings(inputs).where(is_token, inputs["inputs_embeds"])
        return sample | {"inputs_embeds": embedded[0].cpu().numpy()}

    @torch.no_grad()
    def answered(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """The samples, continued by the model's own answer if its sets hold only the question."""
        if not (count := self.answer_tokens) or "answer_ids" in samples[0]:
            return samples
        decoded = self._answers(samples, ["tokens"], Loop(range(count - 1)))
        ids, look_up = [found["tokens"] for _, found in decoded], self.network.look_up
        return _Answered(samples, [(one.cpu().numpy(), look_up(one).cpu().numpy()) for one in ids])

    def _answers(
        self, samples: Sequence[Sample], names: Sequence[str], loop: Loop | None = None
    ) -> Iterator[tuple[Sample, dict[str, Tensor]]]:
        """As many samples run together as fit a fixed budget, since each run reads every layer."""
        config, engine = self.config, TorchEngine(self.network)
        cached = 2 * config.num_hidden_layers * config.num_key_value_heads * self.head_size
        group: list[Sample] = []
        for count, sample in enumerate(samples, 1):
            group.append(sample)
            tokens = sum(len(one["inputs_embeds"]) for one in group)
            if tokens * cached > _CACHED_VALUES or count == len(samples):
                batch = self.network.of_equal_length([Inputs(one) for one in group])
                with torch.no_grad():
                    found = answers(engine, batch, names, loop)
                yield from zip(group, found, strict=True)
                group = []


class _Answered(Sequence[Sample]):
    """Joins each sample with its answer when it is read, so that the set stays on disk."""

    def __init__(self, samples: Sequence[Sample], answers: list[tuple[Array, Array]]) -> None:
        self._samples, self._answers = samples, answers

    def __len__(self) -> int:
        return len(self._answers)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        (ids, embedded), sample = self._answers[index], self._samples[index]
        joined = np.concatenate([sample["inputs_embeds"], embedded])
        answered = {
            "inputs_embeds": joined,
            "attention_allowed": np.tri(len(joined), dtype=bool),
            "answer_ids": ids,
        }
        if {"input_ids", "segments"} <= sample.keys():  # A bare .bin has only embeddings.
            answered["input_ids"] = np.append(sample["input_ids"], ids)
            answered["segments"] = np.pad(sample["segments"], (0, len(ids)))
        return answered
