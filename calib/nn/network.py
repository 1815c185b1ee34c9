"""The network contract: a model's one forward pass, in three stages that can each be exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.base.errors import CalibError
from calib.contracts.engine import Loop
from calib.contracts.sample import Inputs, Sample, Segment
from calib.contracts.tensor_index import PARTS, Part, TensorIndex, Use
from calib.nn.decoder import Decoder, kv_cache
from calib.nn.tensors import Tensors, spread

M = TypeVar("M", bound=nn.Module)
Stage = Literal["embed", "prefill", "step"]

SIGNAL_ROWS = 5
"""How many tokens after the images a report's `signal_error` is measured on."""
OUTDATED = (
    "was written for an earlier calib. A Network now has `embed`, `prefill` and `step`, on "
    "tensors. Follow 'For the authors of plugins' in CHANGELOG.md."
)


class TokenTable(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class Network(nn.Module, ABC):
    """Its parameters have the checkpoint's names, and no values until they are loaded.

    A subclass mounts the modules that its `use` needs, in the order in which they run. Each stage
    takes and gives tensors by name, for a batch of samples with equal shapes. So that a stage can
    be exported, it uses no NumPy, does not branch on a tensor's values, and keeps no state.
    """

    table: TokenTable
    language: Decoder
    lm_head: nn.Linear
    loop: Callable[[Sample], Loop]
    """The model's loop for this use. The model sets it."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "read_out"):
            raise CalibError(f"{cls.__name__} has `read_out`, so it {OUTDATED}")

    def __init__(self, tensors: TensorIndex, use: Use) -> None:
        super().__init__()
        self.tensors, self.use = tensors, use
        self.device, self.dtype = "cpu", torch.float32
        self.paths: dict[str, str] = {}
        """Where each mounted module lies in the checkpoint."""
        self.in_float32: set[str] = set()
        """The paths of the modules that upstream keeps in float32, whatever the rest is."""

    @abstractmethod
    def embed(self, inputs: Tensors) -> Tensors:
        """From a sample's arrays and its pixels to `inputs_embeds`, the language model's input."""

    def prefill(self, inputs: Tensors) -> Tensors:
        """The context: all that is the same in every step. By default that is `hidden`, the final
        states of the language model. A stored set starts here, so the pixels may not be read."""
        return self.read(inputs)

    @abstractmethod
    def step(self, context: Tensors) -> Tensors:
        """Normalised `actions`, `values` or `logits`, or whatever else the model's loop takes.

        The context also has `step`, this step's number as a tensor of one value, and `actions` if
        the policy takes noise. An output replaces the context's tensor of the same name.
        """

    def compared_tokens(self, sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        """Where a report compares hidden states: the tokens that the answer is read from, and a
        few after the images that are the same in every frame of an instruction."""
        end = len(sample["inputs_embeds"])
        return last_rows(1, end), last_rows(SIGNAL_ROWS, end - 1)

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        """The kind of the tokens in a linear layer's input `x`: one for all of them, a tensor that
        broadcasts to `x.shape[:-1]`, or None if that is not known. `segments` are the batch's."""
        if self.lies_in(layer, "state_proj"):
            return Segment.STATE
        if self.tensors.part(f"{layer}.") in ("vision", "connector"):
            return Segment.IMAGE
        if self.lies_in(layer, "language") and stage == "prefill":
            return segments[:, : x.shape[1]]
        if self.lies_in(layer, "lm_head"):
            return Segment.TEXT
        return Segment.ACTION if stage == "step" else None

    def lies_in(self, name: str, *aliases: str) -> bool:
        """Whether a module is one of these mounted ones, or inside one."""
        paths = (self.paths[alias] for alias in aliases if alias in self.paths)
        return f"{name}.".startswith(tuple(f"{path}." for path in paths))

    def of_equal_length(self, batch: Sequence[Inputs]) -> Sequence[Inputs]:
        """The samples padded so that they run together, if the network can ignore padding. That
        pays where its weights are read from disk again for each run."""
        return batch

    def read(self, inputs: Tensors, *, cache: bool = False, end: int | None = None) -> Tensors:
        """Run the language model on the tokens before `end`, as `Decoder.forward` does."""
        x = inputs["inputs_embeds"][:, :end].to(self.dtype)
        return self.language(x, self.language_context(inputs, end), cache=cache)  # type: ignore[no-any-return]

    def language_context(self, inputs: Tensors, end: int | None = None) -> dict[str, Tensor]:
        """What the language model's layers need to know of a sample besides its embeddings."""
        x = inputs["inputs_embeds"]
        positions = inputs.get("position_ids", torch.arange(x.shape[1], device=x.device)[None])
        if (allowed := inputs.get("attention_allowed")) is None:
            keys = inputs["attention_blocks"][:, None]
            queries = keys.abs().mT
            allowed = (keys.abs() == queries) | ((keys > 0) & (keys < queries))
        context = self.language.rotation(positions[..., :end], self.dtype)
        context["mask"] = allowed[:, None, :end, :end]
        if "deepstack" in inputs:
            is_image = inputs["segments"][:, :end] == Segment.IMAGE
            for n, level in enumerate(inputs["deepstack"].to(self.dtype).unbind(1)):
                context[f"added.{n}"] = spread(level, is_image) * is_image[..., None]
        return context

    def is_token(self, segments: Tensor) -> Tensor:
        """Which tokens take their embeddings from the token table."""
        return (segments == Segment.TEXT) | (segments == Segment.VALUE)

    def text_embeddings(self, inputs: Tensors) -> Tensor:
        """[batch, tokens, width], of which only the tokens that `is_token` names are used. Override
        it unless `input_ids` has an id for every token."""
        return self.look_up(inputs["input_ids"] * self.is_token(inputs["segments"]))

    def look_up(self, ids: Tensor) -> Tensor:
        return self.table(ids).to(self.dtype)  # type: ignore[no-any-return]

    def embed_state(self, layer: nn.Module, state: Tensor) -> Tensor:
        """A product of so few rows takes another kernel for each batch size. For a set, each sample
        therefore goes alone, so that its bytes do not depend on its batch."""
        parts = state.split(1) if self.use == "embed" else [state]
        return torch.cat([layer(part) for part in parts])

    def assemble(self, inputs: Tensors, others: Mapping[Segment, Tensor]) -> Tensor:
        """Build the language model's input. Text comes from the token table, and the tokens of each
        other kind take its [batch, ..., width] embeddings in order. Any other token is zero."""
        segments = inputs["segments"]
        x = self.text_embeddings(inputs).where(self.is_token(segments)[..., None], 0)
        for kind, values in others.items():
            own, is_kind = values.reshape(x.shape[0], -1, x.shape[2]), segments == kind
            x = spread(own.to(x.dtype), is_kind).where(is_kind[..., None], x)
        return x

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
        """Call this after mounting the language model, whose child the token table may be."""
        path = self.tensors.table.removesuffix(".weight")
        self.mount("table", path, TokenTable(*self.tensors.shape(self.tensors.table)))

    def mount_lm_head(self) -> None:
        """If only one of a tied pair was saved, the output matrix takes the other name."""
        tensors = self.tensors
        name = min({tensors.lm_head, tensors.embed_tokens} - {tensors.table})
        ids, width = tensors.shape(name)
        self.mount("lm_head", name.removesuffix(".weight"), nn.Linear(width, ids, bias=False))

    def __getattr__(self, name: str) -> Any:
        # An alias is looked up by its path, so that it still holds when a module is swapped.
        if (path := self.__dict__.get("paths", {}).get(name)) and name not in self._modules:
            return self.get_submodule(path)
        return super().__getattr__(name)

    @cached_property
    def blocks(self) -> list[str]:
        """The modules that are loaded and rounded one at a time. Each linear layer is in one."""
        return [n for path in self.paths.values() for n in _blocks(path, self.get_submodule(path))]

    @property
    def parts(self) -> dict[Part, list[str]]:
        """The names of each part's blocks."""
        return {p: [n for n in self.blocks if self.tensors.part(f"{n}.") == p] for p in PARTS}

    def block_of(self, name: str) -> str | None:
        """The innermost block that holds a module or a parameter."""
        while name and name not in self.blocks:
            name = name.rpartition(".")[0]
        return name or None


def _blocks(name: str, module: nn.Module) -> Iterator[str]:
    """Each layer of a stack, and each largest module beside the stacks that has a matrix.

    A module inside a layer can list children in `called_apart`, if `prefill` calls them once for
    all steps. Each of those is a block of its own.
    """
    inside = list(module.modules())
    if isinstance(module, nn.ModuleList):
        for index, layer in enumerate(module):
            yield f"{name}.{index}"
            for path, owner in layer.named_modules(prefix=f"{name}.{index}"):
                yield from (f"{path}.{child}" for child in getattr(owner, "called_apart", ()))
    elif any(isinstance(child, nn.ModuleList) for child in inside):
        for child_name, child in module.named_children():
            yield from _blocks(f"{name}.{child_name}", child)
    elif any(isinstance(child, nn.Linear) for child in inside):
        yield name


def last_rows(count: int, end: int) -> range:
    return range(max(0, end - count), end)


def first_token(inputs: Tensors, prompt: Tensors, logits: Tensor) -> dict[str, Tensor]:
    """Start greedy decoding from the prompt's KV cache and its last token's logits [batch, ids].

    In the context that this gives, `tokens` also has a place for each step's token, and `is_real`
    is false for padding.
    """
    tokens = functional.pad(logits.argmax(dim=1, keepdim=True), (0, inputs["times"].shape[0]))
    is_real = torch.ones_like(prompt["keys.0"][:, 0, :, 0], dtype=torch.bool)
    if "attention_blocks" in inputs:
        is_real = inputs["attention_blocks"][:, : is_real.shape[1]] != 0
    return kv_cache(prompt) | {"tokens": tokens, "is_real": is_real}


def next_token(network: Network, context: Tensors) -> dict[str, Tensor]:
    """The context with one more of `tokens` filled in, and the KV cache one token longer."""
    tokens, step, language = context["tokens"], context["step"], network.language
    is_real = functional.pad(context["is_real"], (0, 1), value=True)
    place = language.rotation(context["is_real"].sum(1, keepdim=True), network.dtype)
    latest = network.look_up(tokens.index_select(1, step))
    read = language(latest, {**context, **place, "mask": is_real[:, None, None]}, cache=True)
    tokens = tokens.index_copy(1, step + 1, network.lm_head(read["hidden"]).argmax(dim=2))
    return kv_cache(read) | {"tokens": tokens, "is_real": is_real}
