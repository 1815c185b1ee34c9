"""Gram matrices, Cholesky factors and triangular solves, made of large matrix products.

LAPACK's own take a second copy of the matrix, and on some CPUs over twice the time.

With `roughly`, a CPU that has bfloat16 takes the large products in that, at twice the rate and with
an error of 0.3%. That suits a small change to the weights. It never suits XᵀX, XᵀD or the first of
the two solves, where the error of a large channel would swamp the small eigenvalues.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from calib.base.runtime import using_threads
from calib.nn.kernels import has_onednn, times_transposed
from calib.nn.pieces import panel_size, rows_at_once

# oneDNN first builds a kernel for each new shape, which takes as long as this many multiplications.
_WORTH_A_KERNEL = 2**25
_FEWEST_ROWS = 1024


def is_finite(values: Tensor) -> bool:
    """The extremes tell, and finding them is one pass that writes nothing."""
    return not values.numel() or bool(torch.stack(values.aminmax()).isfinite().all())


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which would copy even a single tensor."""
    return torch.cat(list(tensors)) if tensors[1:] else tensors[0]


def product(a: Tensor, b: Tensor, roughly: bool = False) -> Tensor:
    """`a @ b`."""
    if not _is_for_onednn(a, b):
        return a @ b
    return times_transposed(as_factor(a, roughly), _dense(as_factor(b, roughly)).T).to(a.dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor, times: int = 1, roughly: bool = False) -> None:
    """`total += times × a @ b`. If `a` is used many times, give it `as_factor`."""
    if not _is_for_onednn(a, b):
        total.addmm_(a.to(b.dtype), b, alpha=times)
        return
    if total.stride(1) != 1:
        total, a, b = total.T, b.T, a.T
    step = max(_FEWEST_ROWS, rows_at_once("multiply", total.shape[1], total.device))
    parts, b = -(-len(total) // step), _dense(as_factor(b, roughly))
    for own, rows in zip(total.chunk(parts), a.chunk(parts), strict=True):
        own.add_(times_transposed(as_factor(rows, roughly), b.T), alpha=times)


def as_factor(matrix: Tensor, roughly: bool) -> Tensor:
    """A matrix in the dtype that its large products are taken in."""
    is_narrowed = roughly and has_onednn(matrix.device.type, torch.bfloat16)
    return matrix.bfloat16() if is_narrowed else matrix


def _is_for_onednn(a: Tensor, b: Tensor) -> bool:
    return a.numel() * b.shape[1] >= _WORTH_A_KERNEL and has_onednn(a.device.type, a.dtype)


def _dense(matrix: Tensor) -> Tensor:
    """A matrix without gaps, whose values lie in the order that they had."""
    return matrix.T.contiguous().T if matrix.stride(0) == 1 else matrix.contiguous()


def gram_matrix(inputs: Tensor, other: Tensor | None = None) -> Tensor:
    """XᵀX for inputs X of [tokens, width], or XᵀD if `other` is D."""
    if other is not None:
        return product(inputs.T.float(), other.float())
    gram = inputs.new_zeros(inputs.shape[1], inputs.shape[1], dtype=torch.float32)
    add_lower_gram(gram, inputs.T.float())
    return mirror(gram)


def add_lower_gram(total: Tensor, columns: Tensor, times: int = 1) -> None:
    """Add XᵀX, given Xᵀ, on and below the diagonal. Call `mirror` once the sum is complete."""
    columns = columns.contiguous()
    if not (halves := _halves(total)):
        add_product(total, columns, columns.T, times)
        return
    first, second = halves
    add_product(total[second, first], columns[second], columns[first].T, times)
    for half in halves:
        add_lower_gram(total[half, half], columns[half], times)


def mirror(matrix: Tensor) -> Tensor:
    """Fill in what `add_lower_gram` left out."""
    if halves := _halves(matrix):
        first, second = halves
        below, above, size = matrix[second, first], matrix[first, second], _panel(matrix)
        for rows, columns in zip(below.split(size), above.split(size, 1), strict=True):
            columns.copy_(rows.T)  # A narrow strip stays in the cache.
        for half in halves:
            mirror(matrix[half, half])
    return matrix


def cholesky(matrix: Tensor) -> bool:
    """Replace a matrix by its lower Cholesky factor, and tell whether it has one. Only the lower
    half is read."""
    if not (halves := _halves(matrix)):
        with using_threads(1):  # LAPACK's last bits, and so the codes, depend on the threads.
            lower, failed = torch.linalg.cholesky_ex(matrix)
        matrix.copy_(lower)
        return not failed
    first, second = halves
    if not cholesky(matrix[first, first]):
        return False
    matrix[first, second] = 0
    solve(matrix[first, first], matrix[second, first].T)
    add_lower_gram(matrix[second, second], matrix[second, first], -1)
    return cholesky(matrix[second, second])


def solve(triangle: Tensor, sides: Tensor, *, upper: bool = False, roughly: bool = False) -> Tensor:
    """Replace `sides` by `triangle⁻¹ @ sides`."""
    if halves := _halves(triangle):
        first, second = halves[::-1] if upper else halves
        solve(triangle[first, first], sides[first], upper=upper, roughly=roughly)
        add_product(sides[second], triangle[second, first], sides[first], -1, roughly)
        solve(triangle[second, second], sides[second], upper=upper, roughly=roughly)
    elif not sides.is_cpu or sides.shape[1] < 2 * len(sides):
        sides.copy_(torch.linalg.solve_triangular(triangle, sides, upper=upper))
    else:  # For many sides, LAPACK takes several times as long as a product.
        inverse = solve(triangle, sides.new_ones(len(sides)).diag(), upper=upper)
        is_by_rows = sides.stride(1) == 1
        sides.copy_(product(inverse, sides) if is_by_rows else product(sides.T, inverse.T).T)
    return sides


def _halves(square: Tensor) -> tuple[slice, ...]:
    """The two halves of a matrix's rows, unless it is small enough to be taken whole."""
    middle = -(-len(square) // 32) * 16  # The kernels work on 16 values at a time.
    return (slice(middle), slice(middle, None)) if len(square) > _panel(square) else ()


def _panel(square: Tensor) -> int:
    return panel_size(len(square), square.device)
