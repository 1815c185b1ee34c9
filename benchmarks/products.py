"""The floor of a frame: the model's own matrix products, each on the kernel that is quickest."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baseline import seconds
from calib.base.runtime import using_threads
from calib.nn.kernels import in_lanes

CAMERAS = 2
Work = Callable[[], object]


class Product(NamedTuple):
    """Of one image. Only attention's have `heads`, and none of their operands is known ahead."""

    tokens: int
    inputs: int
    outputs: int
    heads: int = 0


def _tower(tokens: int, width: int, inner: int, heads: int, joins_qkv: bool) -> list[Product]:
    """One block's products."""
    projections = [3 * width, width] if joins_qkv else [width] * 4
    return [
        *(Product(tokens, width, outputs) for outputs in (*projections, inner)),
        Product(tokens, inner, width),
        Product(tokens, width // heads, tokens, heads),
        Product(tokens, tokens, width // heads, heads),
    ]


OPENVLA = Counter(
    [Product(256, 588, 1024), *23 * _tower(261, 1024, 4096, 16, True)]
    + [Product(256, 588, 1152), *26 * _tower(256, 1152, 4304, 16, True)]
    + [Product(256, *widths) for widths in ((2176, 8704), (8704, 4096), (4096, 4096))]
)
SMOLVLM = Counter(
    [Product(1024, 768, 768), *12 * _tower(1024, 768, 3072, 12, False), Product(64, 12288, 576)]
)


def gigaflop(products: Counter[Product]) -> float:
    """Of a frame."""
    each = (n * p.tokens * p.inputs * p.outputs * max(1, p.heads) for p, n in products.items())
    return 2 * CAMERAS * sum(each) / 1e9


def quickest_frame(products: Counter[Product], dtype: torch.dtype) -> Work:
    """All of a frame's products, on operands that stay in the cache. The images go together, or
    each on its share of the threads, whichever is quicker."""
    with using_threads(max(1, torch.get_num_threads() // CAMERAS)):
        apart = _chosen(products, 1, dtype)
    ways = [partial(_side_by_side, apart), partial(_run, _chosen(products, CAMERAS, dtype))]
    return min(ways, key=lambda way: seconds(partial(way, most=2), 3))


def _side_by_side(works: list[tuple[Work, int]], most: int | None = None) -> None:
    def lane(images: Tensor) -> Tensor:
        for _ in images:
            _run(works, most)
        return images

    in_lanes(lane, torch.arange(CAMERAS))


def _run(works: list[tuple[Work, int]], most: int | None = None) -> None:
    for work, count in works:
        for _ in range(count)[:most]:
            work()


def _chosen(products: Counter[Product], images: int, dtype: torch.dtype) -> list[tuple[Work, int]]:
    return [
        (min(_kernels(product, images, dtype), key=partial(seconds, repeats=3)), count)
        for product, count in products.items()
    ]


def _kernels(product: Product, images: int, dtype: torch.dtype) -> Iterator[Work]:
    tokens, inputs, outputs, heads = product
    if heads:
        a, b = (torch.randn(images * heads, n, inputs, dtype=dtype) for n in (tokens, outputs))
        for size in (1, 4, heads):
            yield partial(_in_turn, torch.bmm, a.split(size), b.mT.contiguous().split(size))
        yield partial(_in_turn, _onednn, a.unbind(), b.unbind())
        return
    x, weight = (torch.randn(n, inputs, dtype=dtype) for n in (images * tokens, outputs))
    yield partial(functional.linear, x, weight)
    yield partial(_onednn, x, torch.ops.mkldnn._reorder_linear_weight(weight, len(x)))
    if dtype == torch.float32 and torch.backends.mkl.is_available():
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
        yield partial(torch.ops.mkl._mkl_linear, x, packed, weight, None, len(x))


def _in_turn(multiply: Callable[..., object], *operands: tuple[Tensor, ...]) -> None:
    for pair in zip(*operands, strict=True):
        multiply(*pair)


def _onednn(x: Tensor, weight: Tensor) -> None:
    torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
