"""The language-model contract on a network: from a set's rows, one layer in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self, overload

import numpy as np
import torch
from torch import Tensor, nn

from calib.base.runtime import Runtime
from calib.contracts.language_model import LanguageModel, Prediction, WeightSource
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.nn.decoder import Batch
from calib.nn.network import Embedded, Network
from calib.nn.tensors import to_torch
from calib.policy.weights import check_weights, fill, leave_table_in_file, read_tensor, stream

_GROUP_VALUES = 2**26  # How many hidden values go through the layers together.
_CACHED_VALUES = 2**28


class Replay(LanguageModel):
    def __init__(
        self,
        build: Callable[[], Network],
        tokenizer: Path,
        device: str,
        in_real_units: Callable[[Array, Sample], Array],
        answer_tokens: int = 0,
    ) -> None:
        """`answer_tokens` is for a model whose sets hold only the question."""
        self._build, self._tokenizer, self._answer_tokens = build, tokenizer, answer_tokens
        self._empty, self._to_actions = build(), in_real_units
        self._empty.device = self.device = device
        self._empty.language.rotary.to(device)
        self.family, self.config = self._empty.language.family, self._empty.language.config
        check_weights(self._empty)

    @cached_property
    def network(self) -> Network:
        network, prefix = self._build(), f"{self._empty.tensors.language}."
        tensors, paths = network.tensors, network.paths
        own_names = {tensors.table: "embed_tokens.weight"}
        streamed = list(network.parts["language"])
        if "lm_head" in paths:
            own_names[f"{paths['lm_head']}.weight"] = "lm_head.weight"
            streamed.append(paths["lm_head"])

        def read(name: str) -> Tensor:
            if name in own_names or name.startswith(prefix):
                return self.tensor(own_names.get(name) or name.removeprefix(prefix))
            return read_tensor(tensors.stored(name))

        if not self._has_other_table:
            leave_table_in_file(network)
        return stream(network, Runtime(self.device), streamed, read)

    @cached_property
    def _has_other_table(self) -> bool:
        return bool(self._replacements and self._replacements("embed_tokens.weight") is not None)

    def with_weights(self, source: WeightSource) -> Self:
        changed = super().with_weights(source)
        for name in ("network", "_has_other_table"):
            vars(changed).pop(name, None)
        return changed

    def stored(self, name: str) -> Tensor:
        tensors = self._empty.tensors
        full_name = tensors.lm_head if name == "lm_head.weight" else f"{tensors.language}.{name}"
        return read_tensor(tensors.stored(full_name))

    def tokenizer_file(self) -> Path:
        return self._tokenizer

    def layer(self, index: int) -> nn.Module:
        layer = deepcopy(self._empty.language.layers[index])
        fill(layer, lambda name: self.tensor(f"layers.{index}.{name}"))
        return layer

    @torch.no_grad()
    def run_layer(self, layer: nn.Module, index: int, hidden: Tensor, sample: Sample) -> Tensor:
        rows = self._empty.sequence(sample, {**self._embedded(sample), "inputs_embeds": hidden})
        return torch.as_tensor(layer(hidden, Batch([rows], self._empty.language.rotary)))

    def predict(self, samples: Sequence[Sample]) -> Iterator[Prediction]:
        for group in self.groups(samples, self._empty.keeps_cache):
            with torch.no_grad():
                predictions = self.network.predict(group, list(map(self._embedded, group)))
            yield from map(self._in_real_units, predictions, group)

    def with_table(self, sample: Sample) -> Sample:
        if not self._has_other_table or not {"input_ids", "segments"} <= sample.keys():
            return sample
        rows = np.array(sample["inputs_embeds"])
        rows[self.network.is_token(sample)] = self.network.token_rows(sample).cpu().numpy()
        return sample | {"inputs_embeds": rows}

    @torch.no_grad()
    def answered(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        if not self._answer_tokens or "answer_ids" in samples[0]:
            return samples
        network, answers = self.network, []
        for group in self.groups(samples, keep_cache=True):
            sequences = [replace(network.sequence(s, self._embedded(s)), cache={}) for s in group]
            last = torch.stack([final[-1] for final in network.language(sequences)])
            prefixes = [one.before(len(one.hidden)) for one in sequences]
            answers += (
                network.generate(prefixes, last, self._answer_tokens)
                .argmax(2)
                .cpu()
                .numpy()
                .tolist()
            )
        rows = [network.look_up(np.array(ids)).cpu().numpy() for ids in answers]
        return _Answered(samples, list(zip(map(np.array, answers), rows, strict=True)))

    def groups(self, samples: Sequence[Sample], keep_cache: bool) -> Iterator[list[Sample]]:
        """As many samples at a time as fit a fixed budget, since each group reads every layer."""
        config, group = self.config, []
        cached = 2 * config.num_hidden_layers * config.num_key_value_heads * self.head_size
        most = min(
            _GROUP_VALUES // config.hidden_size, _CACHED_VALUES // (cached if keep_cache else 1)
        )
        for sample in samples:
            group.append(sample)
            if sum(len(one["inputs_embeds"]) for one in group) > most:
                yield group
                group = []
        if group:
            yield group

    def _embedded(self, sample: Sample) -> Embedded:
        keys = [key for key in ("inputs_embeds", "deepstack") if key in sample]
        return {key: to_torch(sample[key], self.device).float() for key in keys}

    def _in_real_units(self, prediction: Prediction, sample: Sample) -> Prediction:
        """A sample that has no units leaves the actions normalised."""
        if prediction.actions is None or "action_units" not in sample:
            return prediction
        actions = self._to_actions(prediction.actions.cpu().numpy(), sample)
        return replace(prediction, actions=torch.from_numpy(actions))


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
        (ids, rows), sample = self._answers[index], self._samples[index]
        joined = np.concatenate([sample["inputs_embeds"], rows])
        answered = {
            "inputs_embeds": joined,
            "attention_allowed": np.tri(len(joined), dtype=bool),
            "answer_ids": ids,
        }
        if {"input_ids", "segments"} <= sample.keys():  # A bare .bin has only rows.
            answered["input_ids"] = np.append(sample["input_ids"], ids)
            answered["segments"] = np.pad(sample["segments"], (0, len(ids)))
        return answered
