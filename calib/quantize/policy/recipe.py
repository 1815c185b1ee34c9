"""Which type each matrix gets. All of it is settled before any rounding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from calib.contracts.tensor_index import Part
from calib.nn.blocks import KEPT, TYPES, BlockType, block_type
from calib.nn.layouts import LAYOUTS
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.quantize.target import Target

_LARGE_HEAD = 0.1  # of all the weights
_NARROWEST = 32  # A narrower matrix holds a state or an action, and next to no bytes.
_KEPT_BITS = 16


@dataclass(frozen=True)
class Recipe:
    parts: Sequence[Part]
    types: Mapping[str, str]
    """By the tensor's name. What is not named stays as the checkpoint stores it."""
    exceptions: Mapping[str, str]
    """The matrices that do not simply have the type asked for, and what was done instead."""

    def size(self, network: Network) -> int:
        """The bytes of all the weights that the policy reads."""
        tensors = network.tensors
        names = {tensors.stored_name(name) for name, _ in network.named_parameters()}
        kept = sum(tensors.stored(name).nbytes for name in names - self.types.keys())
        return kept + sum(_bytes(tensors.shape(n), TYPES[kind]) for n, kind in self.types.items())

    def bits_per_weight(self, network: Network) -> float:
        """Over the matrices of the quantized parts: scales, padding and kept ones included."""
        stored = {name: network.tensors.stored(name) for name in matrices(network, self.parts)}
        sizes = (
            _bytes(array.shape, TYPES[self.types[name]]) if name in self.types else array.nbytes
            for name, array in stored.items()
        )
        return 8 * sum(sizes) / max(1, sum(math.prod(array.shape) for array in stored.values()))


def make_recipe(
    model: PolicyModel,
    network: Network,
    asked: str,
    table: str,
    parts: Sequence[Part] | None,
    targets: Mapping[str, Target],
) -> Recipe:
    kind, parts = block_type(asked), _usual_parts(network) if parts is None else parts
    types, exceptions = {network.tensors.table: block_type(table).name}, {}
    for name in matrices(network, parts):
        shape = network.tensors.shape(name)
        runs = (
            other
            for other in _by_nearness(kind)
            if min(shape) >= _NARROWEST
            and (other.name in KEPT or 8 * other.row_bytes(shape[1]) < _KEPT_BITS * shape[1])
            and all(target.can_run(model, name, shape, other) for target in targets.values())
        )
        chosen = next(runs, None)
        refusing = [n for n, t in targets.items() if not t.can_run(model, name, shape, kind)]
        why = f"{' and '.join(refusing)} cannot run it as {asked}" if refusing else "too narrow"
        if chosen is not kind:
            exceptions[name] = f"{chosen.name if chosen else 'kept'}: {why}"
        elif shape[1] % kind.block_size:
            exceptions[name] = f"padded from {shape[1]} to {kind.padded(shape[1])} columns"
        if chosen:
            types[name] = chosen.name
    return Recipe(parts, types, exceptions)


def matrices(network: Network, parts: Sequence[Part]) -> dict[str, str]:
    """The weight of each linear layer in these parts, with its block.

    Left out are the few layers of the head that upstream keeps in float32, and an output matrix
    that is the token table.
    """
    tensors, precise = network.tensors, tuple(f"{path}." for path in network.in_float32)
    return {
        f"{name}.weight": block
        for part in parts
        for block in network.parts[part]
        if part != "head" or not f"{block}.".startswith(precise)
        for name, module in network.get_submodule(block).named_modules(prefix=block)
        if isinstance(module, nn.Linear) and tensors.stored_name(f"{name}.weight") != tensors.table
    }


def _usual_parts(network: Network) -> list[Part]:
    usual: list[Part] = ["vision", "connector", "language"]
    rest, head = (
        sum(math.prod(network.tensors.shape(name)) for name in matrices(network, parts))
        for parts in (usual, ["head"])
    )
    return [*usual, "head"] if head >= _LARGE_HEAD * (head + rest) else usual


def _by_nearness(kind: BlockType) -> list[BlockType]:
    """The type itself, then those that are at least as precise and need no other encoder."""
    larger = (
        TYPES[name] for name in LAYOUTS if TYPES[name].bits_per_weight >= kind.bits_per_weight
    )
    return [kind, *sorted(larger, key=lambda other: other.bits_per_weight)]


def _bytes(shape: tuple[int, ...], kind: BlockType) -> int:
    return shape[0] * kind.row_bytes(shape[1])
