"""Which types each matrix can have, and which it gets. All is settled before any rounding.

A recipe is also a file that people edit: a JSON object from each tensor's name to its type.
"""

import json
import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from calib.base.errors import CalibError, suggest
from calib.contracts.tensor_index import PARTS, Part
from calib.files.documents import parse_object, read_text
from calib.nn.blocks import GGML_TYPES, INTEGER_TYPES, KEPT, TYPES, BlockType, block_type
from calib.nn.layouts import LAYOUTS
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.quantize.target import Target

Types = Mapping[str, str]
"""Each tensor's type, by its name. A tensor that is not named stays as the checkpoint has it."""

_LARGE_HEAD = 0.1  # A head with this share of all the weights is quantized by default.
_NARROWEST = 32  # A narrower matrix maps a state or an action, and takes next to no bytes.
_KEPT_BITS = 16
Asked = dict[str, str | None]
"""The types that a file asks for. None keeps a tensor as the checkpoint stores it."""


@dataclass(frozen=True)
class Recipe:
    types: Types
    exceptions: Mapping[str, str]
    """The matrices that do not simply have a type that was asked for, and what was done."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """Each tensor's predicted share of the squared error, where that chose the types."""


class Matrices:
    """The matrices of the parts to be quantized and the token table, with the types they allow."""

    def __init__(
        self,
        model: PolicyModel,
        network: Network,
        parts: Sequence[Part] | None,
        targets: Mapping[str, Target],
    ) -> None:
        self.model, self._targets, self._network = model, targets, network
        self.tensors, self.table = network.tensors, network.tensors.table
        self.parts = usual_parts(network) if parts is None else list(parts)
        self.blocks = matrix_blocks(network, self.parts)
        self.names = list(self.blocks)
        self.read = {self.tensors.stored_name(name) for name, _ in network.named_parameters()}
        """Every tensor that the policy reads."""
        output = "lm_head" in network.paths and f"{network.paths['lm_head']}.weight"
        self.table_is_output = bool(output and self.tensors.stored_name(output) == self.table)

    def refusal(self, name: str, kind: BlockType) -> str | None:
        """Why a tensor cannot have this type."""
        shape, is_own = self.tensors.shape(name), kind.name not in GGML_TYPES
        if name == self.table and kind.name in INTEGER_TYPES:
            return "the token table is looked up, and has no input to round"
        refusing = [
            label
            for label, target in self._targets.items()
            if (is_own and not target.takes_own_types)
            or (name != self.table and not target.can_run(self.model, name, shape, kind))
        ]
        if refusing:
            return f"{' and '.join(refusing)} cannot run it as {kind.name}"
        saves = kind.name in KEPT or 8 * kind.row_bytes(shape[1]) < _KEPT_BITS * shape[1]
        return None if name == self.table or (saves and min(shape) >= _NARROWEST) else "too narrow"

    def nearest_to(self, asked: str, table: str) -> Recipe:
        """One type for all matrices, or else the next larger one that each can have."""
        types, exceptions = {}, {}
        for name, kind in [(self.table, table), *((name, asked) for name in self.names)]:
            others = _by_nearness(block_type(kind))
            if chosen := next((one for one in others if not self.refusal(name, one)), None):
                types[name] = chosen.name
            if why := self.refusal(name, others[0]):
                exceptions[name] = f"{chosen.name if chosen else 'kept'}: {why}"
        return Recipe(types, self.padding(types) | exceptions)

    def padding(self, types: Types) -> dict[str, str]:
        widths = {name: self.tensors.shape(name)[1] for name in self.names if name in types}
        return {
            name: f"padded from {width} to {padded} columns"
            for name, width in widths.items()
            if (padded := TYPES[types[name]].padded(width)) != width
        }

    def weights(self, name: str) -> int:
        return math.prod(self.tensors.shape(name))

    def nbytes(self, name: str, type: str | None) -> int:
        stored = self.tensors.stored(name)
        return TYPES[type].matrix_bytes(*stored.shape) if type else stored.nbytes

    def size(self, types: Types) -> int:
        """The bytes of all the weights that the policy reads."""
        return sum(self.nbytes(name, types.get(name)) for name in self.read)

    def bits_per_weight(self, types: Types) -> float:
        """The mean over the matrices, counting scales, padding and the matrices that are kept."""
        size = sum(self.nbytes(name, types.get(name)) for name in self.names)
        return 8 * size / max(1, sum(map(self.weights, self.names)))

    def listed(self, recipe: Recipe) -> list[dict[str, Any]]:
        return [
            {
                "tensor": name,
                "part": self.tensors.part(name),
                "block": self._outer_block(name),
                "weights": self.weights(name),
                "type": recipe.types.get(name),
                "bits": 8 * self.nbytes(name, recipe.types.get(name)) / self.weights(name),
                "cost": recipe.costs.get(name),
            }
            for name in (*self.names, self.table)
        ]

    def _outer_block(self, name: str) -> str | None:
        """A matrix that `prefill` calls apart is its own block, but is listed under its layer."""
        block = self.blocks.get(name)
        return block and (self._network.block_of(block.rpartition(".")[0]) or block)


def matrix_blocks(network: Network, parts: Sequence[Part]) -> dict[str, str]:
    """The weight of each linear layer in these parts, with the innermost block that holds it.

    Left out are the few layers of the head that upstream keeps in float32, and an output matrix
    that is the token table.
    """
    tensors, precise = network.tensors, tuple(f"{path}." for path in network.in_float32)
    return {
        f"{name}.weight": network.block_of(name) or block
        for part, blocks in network.parts.items()
        if part in parts
        for block in blocks
        if part != "head" or not f"{block}.".startswith(precise)
        for name, module in network.get_submodule(block).named_modules(prefix=block)
        if isinstance(module, nn.Linear)
        if tensors.stored_name(f"{name}.weight") != tensors.table
    }


def by_block(blocks: Mapping[str, str], names: Container[str]) -> dict[str, list[str]]:
    """Those of the matrices in `blocks` that are among `names`, grouped by their block."""
    grouped: dict[str, list[str]] = {}
    for name in filter(names.__contains__, blocks):
        grouped.setdefault(blocks[name], []).append(name)
    return grouped


def usual_parts(network: Network, head_counts: float = 1) -> list[Part]:
    """All but a small head. `head_counts` is how many times each of its weights counts."""

    def weights(*parts: Part) -> int:
        return sum(math.prod(network.tensors.shape(name)) for name in matrix_blocks(network, parts))

    is_large = head_counts * weights("head") >= _LARGE_HEAD * weights(*PARTS)
    return [part for part in PARTS if part != "head" or is_large]


def _by_nearness(kind: BlockType) -> list[BlockType]:
    """The type itself, then ggml's that are at least as precise and need no other encoder."""
    encoded = (one for name, one in GGML_TYPES.items() if name in LAYOUTS)
    larger = (one for one in encoded if one.bits_per_weight >= kind.bits_per_weight)
    return [kind, *sorted(larger, key=lambda other: other.bits_per_weight)]


def recipe_text(matrices: Matrices, types: Types) -> str:
    asked = {name: types.get(name) for name in (*matrices.names, matrices.table)}
    return json.dumps(asked, indent=2) + "\n"


def read_recipe(path: Path, network: Network) -> Asked:
    if not path.is_file():
        raise CalibError(f"recipe={path} is no file. Give the _recipe.json of an earlier result.")
    text, known = read_text(path), {*matrix_blocks(network, PARTS), network.tensors.table}
    stated = parse_object(text, str(path))
    counts = Counter(name for name, _ in json.loads(text, object_pairs_hook=list))
    for name, count in counts.items():
        if count > 1:
            raise CalibError(f"{path} names {name} {count} times. Keep one.")
        if name not in known:
            raise CalibError(
                f"{path} names {name}, which is no matrix that can be quantized in this policy. "
                f"{suggest(name, known)}"
            )
    if not stated:
        raise CalibError(f"{path} names no tensor. Start from the _recipe.json of a result.")
    return {name: _type_in(path, name, value) for name, value in stated.items()}


def parts_named(asked: Asked, network: Network) -> list[Part]:
    return [part for part in PARTS if not asked.keys().isdisjoint(matrix_blocks(network, [part]))]


def as_asked(asked: Asked, matrices: Matrices, table: str | None) -> Recipe:
    """`table` is the token table's type, unless the recipe names it."""
    types = {name: kind for name, kind in ({matrices.table: table} | asked).items() if kind}
    for name, kind in types.items():
        if why := matrices.refusal(name, TYPES[kind]):
            raise CalibError(
                f"The recipe gives {name} the type {kind}: {why}. Give it another type, or null "
                "to keep it as it is."
            )
    left_out = {name: "kept: not in the recipe" for name in matrices.names if name not in asked}
    return Recipe(types, matrices.padding(types) | left_out)


def _type_in(path: Path, name: str, value: Any) -> str | None:
    kind = None if value is None else str(value).strip().upper()
    if kind is not None and kind not in TYPES:
        raise CalibError(f"{path} gives {name} the unknown type {value!r}. {suggest(kind, TYPES)}")
    return kind
