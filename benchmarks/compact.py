"""Compact policies beside their original, in PyTorch. Times are processor time, taken in turn.

    OMP_NUM_THREADS=1 python -m benchmarks.compact ORIGINAL COMPACT
    OMP_NUM_THREADS=1 python -m benchmarks.compact ORIGINAL --types [TYPE ...]
    OMP_NUM_THREADS=1 python -m benchmarks.compact --tokens N [N ...] --types [TYPE ...]

The first measures a real compact policy. The second gives the original's matrices random blocks of
each type, which saves rounding them, and counts as memory only the weights that are held. The third
does that for the seven matrices of a Llama-2-7B layer.
"""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

import calib
from benchmarks.features.timing import processor_seconds
from benchmarks.processes import resident_bytes
from calib.base.runtime import DType, Runtime
from calib.contracts.observation import Observation
from calib.nn.blocks import INTEGER_TYPES, KEPT, TYPES, decode, pack_integers
from calib.nn.input_forms import InputForm
from calib.nn.kernels import use_fast_linears
from calib.nn.network import Network
from calib.nn.packed import PackedLinear, PackedTable, saves_memory
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
from calib.policy.weights import may_widen
from calib.quantize.policy.recipe import matrix_blocks, usual_parts

_LAYER = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]
_LARGEST_WEIGHT = 0.1


def observation(policy: Policy) -> Observation:
    images = dict.fromkeys(policy.cameras, np.full((224, 224, 3), 128, np.uint8))
    width = policy.processor.state_width
    return Observation(
        images, np.zeros(width, np.float32) if width else None, "Pull the drawer open"
    )


def memory(checkpoint: str, dtype: DType) -> int:
    """The peak, above that of the same process with its libraries imported and no weights."""
    _empty_network(checkpoint)
    idle, policy = resident_bytes(), calib.load_policy(checkpoint, dtype=dtype)
    for _ in range(3):
        _act(policy)
    return resident_bytes("VmHWM") - idle


def real_policy(original: str, compact: str, dtype: DType, calls: int) -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        sizes = list(pool.map(memory, [original, compact], [dtype] * 2))
    policies = [calib.load_policy(path, dtype=dtype) for path in (original, compact)]
    _row(compact, sizes, [partial(_act, policy) for policy in policies], calls)


def policy_in_types(checkpoint: str, types: Sequence[str], dtype: DType, calls: int) -> None:
    policies = [calib.load_policy(checkpoint, dtype=dtype) for _ in range(2)]
    network = policies[1].engine.network  # Asking the policy would give up its faster layers.
    empty = _empty_network(checkpoint)
    paths = [name.removesuffix(".weight") for name in matrix_blocks(empty, usual_parts(empty))]
    rows, width = network.table.weight.shape
    table = PackedTable(_random_blocks("Q8_0", rows, width), "Q8_0", width)
    network.set_submodule(network.paths["table"], table)
    wide = may_widen(empty, Runtime(dtype=dtype))
    for type in types:
        for path in paths:
            shape, bias = empty.get_submodule(path).weight.shape, network.get_submodule(path).bias
            network.set_submodule(path, _random_layer(type, *shape, wide, bias))
        sizes = [policy.nbytes for policy in policies]
        _row(type, sizes, [partial(_act, policy) for policy in policies], calls)


@torch.inference_mode()
def layer_in_types(
    tokens: Sequence[int], wide: bool, types: Sequence[str], dtype: DType, calls: int
) -> None:
    kind = getattr(torch, dtype)
    original = nn.ModuleList(nn.Linear(width, rows, False, dtype=kind) for rows, width in _LAYER)
    use_fast_linears(original)

    def run(layers: nn.ModuleList, inputs: list[Tensor]) -> None:
        for layer, x in zip(layers, inputs, strict=True):
            layer(x)

    for type in types:
        sides = original, nn.ModuleList(_random_layer(type, *shape, wide) for shape in _LAYER)
        held = ([*side.parameters(), *side.buffers()] for side in sides)
        sizes = [sum(one.numel() * one.itemsize for one in tensors) for tensors in held]
        for count in tokens:
            inputs = [torch.randn(1, count, width, dtype=kind) for _, width in _LAYER]
            works = [partial(run, side, inputs) for side in sides]
            _row(f"{type}, {count} tokens", sizes, works, calls)


def _empty_network(checkpoint: str) -> Network:
    return open_model({"plugin": "auto", "checkpoint": checkpoint}).network()


def _act(policy: Policy) -> None:
    policy.act_on([observation(policy)])


def _row(name: str, sizes: list[int], works: Sequence[Callable[[], None]], calls: int) -> None:
    """The first round is not counted, since it also picks kernels. The latency's ratio is the
    median of each round's own, whose two calls meet the same load."""
    rounds = [[processor_seconds(work) for work in works] for _ in range(1 + calls)][1:]
    before, after = (1e3 * median(own) for own in zip(*rounds, strict=True))
    ratio = median(compact / original for original, compact in rounds)
    size = f"{sizes[0] / 1e6:.0f} MB, {sizes[1] / 1e6:.0f} MB | {sizes[1] / sizes[0]:.2f}"
    print(f"| {name} | {size} | {before:.0f} ms, {after:.0f} ms | {ratio:.2f} |", flush=True)


def _random_layer(
    type: str, rows: int, width: int, wide: bool, bias: Tensor | None = None
) -> PackedLinear:
    form = InputForm.unchanged(width, type) if type in INTEGER_TYPES else None
    return PackedLinear(_random_blocks(type, rows, width), type, width, bias, form=form, wide=wide)


def _random_blocks(type: str, rows: int, width: int) -> Tensor:
    if type in INTEGER_TYPES:
        levels = torch.randint(-64, 65, (rows, width), dtype=torch.int8)
        return pack_integers(torch.full((rows, 1), _LARGEST_WEIGHT / 64), levels)
    if type in KEPT:
        return (_LARGEST_WEIGHT / 4 * torch.randn(rows, width)).to(KEPT[type]).view(torch.uint8)
    pool, count = _small_blocks(type), rows * TYPES[type].padded(width) // TYPES[type].block_size
    return pool.index_select(0, torch.randint(len(pool), [count])).view(rows, -1)


@cache
def _small_blocks(type: str) -> Tensor:
    """Random blocks whose weights are as small as a trained network's."""
    blocks = torch.randint(256, (2**16, TYPES[type].block_bytes), dtype=torch.uint8)
    return blocks[decode(blocks, type).abs().amax(1) < _LARGEST_WEIGHT]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("original", nargs="?")
    parser.add_argument("compact", nargs="?")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--types", nargs="*", choices=TYPES, metavar="TYPE", help="default: all")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--wide", action="store_true", help="hold the layer as a small policy's")
    parser.add_argument("--calls", type=int, default=15)
    given = parser.parse_args()
    if bool(given.original) == bool(given.tokens):
        parser.error("give either a policy or --tokens")
    print("| | Memory: original, compact | Ratio | Latency: original, compact | Ratio |")
    print("|---|---|---|---|---|")
    packed = [type for type in TYPES if saves_memory(type, getattr(torch, given.dtype))]
    types, how = given.types or packed, (given.dtype, given.calls)
    if given.compact:
        real_policy(given.original, given.compact, *how)
    elif given.original:
        policy_in_types(given.original, types, *how)
    else:
        layer_in_types(given.tokens, given.wide, types, *how)


if __name__ == "__main__":
    main()
