"""The network contract: a model's one forward pass, for sets, for acting and for gradients."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment, attention_allowed
from calib.contracts.tensor_index import PARTS, Part, TensorIndex, Use
from calib.files.arrays import Array
from calib.nn.decoder import Decoder, KeyValues, Rows, following
from calib.nn.tensors import to_torch

M = TypeVar("M", bound=nn.Module)
Embedded = Mapping[str, Tensor]
"""`inputs_embeds`, and whatever else a language model receives."""

SIGNAL_ROWS = 5


class TokenTable(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class Network(nn.Module, ABC):
    """Its parameters have the checkpoint's names, and no values until they are loaded.

    A subclass mounts the modules that its `use` needs, in the order in which they run, and
    implements `embed` and `read_out`.
    """

    table: TokenTable
    language: Decoder
    lm_head: nn.Linear
    keeps_cache = False
    """Whether `read_out` needs the keys and values of the rows."""

    def __init__(self, tensors: TensorIndex, use: Use) -> None:
        super().__init__()
        self.tensors, self.use = tensors, use
        self.device, self.dtype = "cpu", torch.float32
        self.paths: dict[str, str] = {}
        """Where each mounted module lies in the checkpoint."""
        self.in_float32: set[str] = set()
        """The paths of the modules that upstream keeps in float32, whatever the rest is."""

    @abstractmethod
    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]: ...

    @abstractmethod
    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        """The answers, normalised, from rows that have been through the language model."""

    def act(self, batch: Sequence[Inputs]) -> list[Tensor]:
        """Normalised actions [chunk, padded width]; else values [frames, 1]; else logits."""
        predictions = self.predict([inputs.sample for inputs in batch], self.embed(batch))
        answers = (
            next(a for a in (p.actions, p.values, p.logits) if a is not None) for p in predictions
        )
        return [answer.reshape(len(answer), -1) for answer in answers]

    def predict(self, samples: Sequence[Sample], embedded: Sequence[Embedded]) -> list[Prediction]:
        sequences = [self.sequence(*pair) for pair in zip(samples, embedded, strict=True)]
        for one, final in zip(sequences, self.language(sequences), strict=True):
            one.hidden = final
        return self.read_out(samples, sequences)

    def sequence(self, sample: Sample, embedded: Embedded) -> Rows:
        """A sample as the language model takes it."""
        hidden, additions = embedded["inputs_embeds"], []
        for level in embedded.get("deepstack", ()):
            additions.append(torch.zeros_like(hidden))
            additions[-1][sample["segments"] == Segment.IMAGE] = level
        positions = self.on_device(sample.get("position_ids", np.arange(len(hidden))))
        allowed = sample.get("attention_allowed")
        allowed = attention_allowed(sample["attention_blocks"]) if allowed is None else allowed
        mask = None if allowed.all() else self.on_device(allowed)
        return Rows(hidden, positions, mask, {}, {} if self.keeps_cache else None, additions)

    def generate(self, prefixes: Sequence[KeyValues], hidden: Tensor, count: int) -> Tensor:
        """Greedy decoding from each prefix's last state. Gives logits [prefixes, count, ids]."""
        logits = [self.lm_head(hidden)]
        while len(logits) < count:
            rows = self.table(logits[-1].argmax(dim=1)).to(self.dtype).split(1)
            steps = [following(p, row, causal=False) for p, row in zip(prefixes, rows, strict=True)]
            for step in steps:
                step.cache = step.earlier  # Grown in place, so that there is one copy.
            logits.append(self.lm_head(torch.cat(self.language(steps))))
        return torch.stack(logits, dim=1)

    def is_token(self, sample: Sample) -> Array:
        """Which of a sample's rows come from the token table."""
        return np.isin(sample["segments"], (Segment.TEXT, Segment.VALUE))

    def token_rows(self, sample: Sample) -> Tensor:
        """Those rows. This serves where `input_ids` has an id for every row."""
        return self.look_up(sample["input_ids"][self.is_token(sample)])

    def look_up(self, ids: Array) -> Tensor:
        known = self.tensors.shape(f"{self.paths['table']}.weight")[0]
        if ids.max(initial=0) >= known:
            raise CalibError(
                f"The tokenizer gave id {ids.max()}, and the token table has {known} rows. "
                "They belong to different models; check model.checkpoint and model.base."
            )
        return torch.as_tensor(self.table(self.on_device(ids))).to(self.dtype)

    def assemble(self, sample: Sample, others: Mapping[Segment, Tensor]) -> Tensor:
        """A sample's rows: tokens from the table, these by their kind, and zeros for the rest."""
        tokens = self.token_rows(sample)
        rows = tokens.new_zeros(len(sample["segments"]), tokens.shape[1])
        rows[self.is_token(sample)] = tokens
        for kind, values in others.items():
            rows[sample["segments"] == kind] = values.reshape(-1, rows.shape[1]).to(rows.dtype)
        return rows

    def on_device(self, array: Array) -> Tensor:
        return to_torch(array, self.device)

    def mount(self, alias: str, path: str, module: M, *, float32: bool = False) -> M:
        """Put a module under its name in the checkpoint. It is then the attribute `alias` too."""
        *parents, last = path.split(".")
        parent: nn.Module = self
        for name in parents:
            parent = parent._modules.get(name) or parent._modules.setdefault(name, nn.Module())  # type: ignore[assignment]
        parent._modules[last], self.paths[alias] = module, path
        self.in_float32 |= {path} if float32 else set()
        return module

    def mount_linear(self, alias: str, path: str, *, float32: bool = False) -> None:
        outputs, inputs = self.tensors.shape(f"{path}.weight")
        self.mount(alias, path, nn.Linear(inputs, outputs), float32=float32)

    def mount_table(self) -> None:
        """After the language model, whose child it may be."""
        path = self.tensors.table.removesuffix(".weight")
        self.mount("table", path, TokenTable(*self.tensors.shape(self.tensors.table)))

    def mount_lm_head(self) -> None:
        """If it is tied, and only one of the pair was saved, it takes the other name."""
        tensors = self.tensors
        name = min({tensors.lm_head, tensors.embed_tokens} - {tensors.table})
        ids, width = tensors.shape(name)
        self.mount("lm_head", name.removesuffix(".weight"), nn.Linear(width, ids, bias=False))

    def __getattr__(self, name: str) -> Any:
        # By path, so that an alias still holds when a fast or a packed module is swapped in.
        if (path := self.__dict__.get("paths", {}).get(name)) and name not in self._modules:
            return self.get_submodule(path)
        return super().__getattr__(name)

    @property
    def blocks(self) -> list[str]:
        return [block for blocks in self.parts.values() for block in blocks]

    @cached_property
    def parts(self) -> dict[Part, list[str]]:
        """The names of each part's blocks, in order. Every linear layer is in one block."""
        names = [n for path in self.paths.values() for n in _blocks(path, self.get_submodule(path))]
        return {part: [n for n in names if self.tensors.part(f"{n}.") == part] for part in PARTS}


def _blocks(name: str, module: nn.Module) -> Iterator[str]:
    """Each layer of a stack, and each largest module beside the stacks that has a matrix."""
    inside = list(module.modules())
    if isinstance(module, nn.ModuleList):
        yield from (f"{name}.{index}" for index in range(len(module)))
    elif any(isinstance(child, nn.ModuleList) for child in inside):
        for child_name, child in module.named_children():
            yield from _blocks(f"{name}.{child_name}", child)
    elif any(isinstance(child, nn.Linear) for child in inside):
        yield name


def last_rows(count: int, end: int) -> range:
    return range(max(0, end - count), end)


def by_sample(images: Tensor, batch: Sequence[Inputs]) -> Iterator[tuple[Sample, Tensor]]:
    """Each sample of a batch, with its share of what was made from all the pictures."""
    shares = images.split([len(inputs.pictures) for inputs in batch])
    return zip((inputs.sample for inputs in batch), shares, strict=True)
