"""Layers for inference whose weights stay packed, and are expanded only while in use."""

import torch
from torch import Tensor
from torch.nn import functional

from calib.base.errors import DamagedDataError
from calib.nn.blocks import KEPT, block_type, decode
from calib.nn.expansions import Expansion, IntegerRows, Parts, quickest_expansion
from calib.nn.input_forms import InputForm
from calib.nn.kernels import has_integer_product, linear
from calib.nn.pieces import rows_at_once

_FEWEST_ROWS = 64  # The products' kernels work on this many outputs at a time.


class PackedLinear(torch.nn.Module):
    """Multiplies by the decoded weights, cast to the input's dtype.

    With `fast`, a CPU holds the blocks in a layout that it expands more quickly to the same values,
    and takes its quickest product, which adds in another order. Gradients reach the input either
    way.
    """

    bias: Tensor | None

    def __init__(
        self,
        blocks: Tensor,
        type: str,
        in_features: int,
        bias: Tensor | None = None,
        fast: bool = True,
        form: InputForm | None = None,
        wide: bool = False,
    ) -> None:
        """With a `form`, the input is rounded too, and the product is one of integers or imitates
        that. `wide` lets the CPU's layout take up to 12 bits a weight, which is quicker still."""
        super().__init__()
        _require_shape(blocks, type, in_features)
        self.block_type, self.in_features, self.out_features = type, in_features, len(blocks)
        self.fast, self.form = fast, form
        self.expansion = quickest_expansion(blocks, type, wide) if fast else Expansion(type)
        parts = _regrouped(blocks, self.expansion, in_features)
        self._part_names = [f"part{number}" for number in range(len(parts))]
        for name, part in zip(self._part_names, parts, strict=True):
            # They stay out of the state dict, since their layout is not the stored one.
            self.register_buffer(name, part, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach())
        self._integers = None
        if form and isinstance(self.expansion, IntegerRows) and has_integer_product():
            self._integers = _IntegerProduct(form, *parts)

    @property
    def parts(self) -> Parts:
        return tuple(getattr(self, name) for name in self._part_names)

    def forward(self, x: Tensor) -> Tensor:
        if self._integers and x.device.type == "cpu" and not x.requires_grad:
            return self._integers(x, self.parts, self.bias)
        x = self.form.rounded(x) if self.form else x
        tokens = x.reshape(-1, self.in_features)
        if padding := -self.in_features % block_type(self.block_type).block_size:
            tokens = functional.pad(tokens, (0, padding))  # Cutting the weights would copy them.
        bias, parts = None if self.bias is None else self.bias.to(x.dtype), self.parts
        step = rows_at_once("multiply", self.in_features, x.device)
        step += -step % _FEWEST_ROWS
        pieces = [
            self._product(tokens, parts, bias, slice(start, start + step))
            for start in range(0, self.out_features, step)
        ]
        whole = torch.cat(pieces, 1) if pieces[1:] else pieces[0]
        return whole.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.block_type}"

    def _product(self, tokens: Tensor, parts: Parts, bias: Tensor | None, rows: slice) -> Tensor:
        """The weights are freed on return, so the next piece's take memory that is in the cache."""
        weight = self.expansion.expand(*(part[rows] for part in parts)).to(tokens.dtype)
        multiply = linear if self.fast else functional.linear
        return multiply(tokens, weight, None if bias is None else bias[rows])


class _IntegerProduct:
    """W8A8's formula (`input_forms.py`), with the levels multiplied as integers."""

    def __init__(self, form: InputForm, levels: Tensor, scales: Tensor) -> None:
        inputs = torch.stack([torch.ones_like(form.shift), form.formed(form.shift)])
        pieces = levels.split(rows_at_once("multiply", levels.shape[1], levels.device))
        products = torch.cat([piece.float() @ inputs.T for piece in pieces])
        self._sums, self._shifts = (products * scales.view(torch.float32)).T.contiguous()
        self._form = form

    def __call__(self, x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        (weights, scales), (levels, middle, scale) = parts, self._form.as_integers(x)
        product = torch._int_mm(levels.view(-1, weights.shape[1]), weights.T)
        y = product.view(*x.shape[:-1], len(weights)).float().mul_(scales.view(torch.float32)[:, 0])
        if middle is not None:
            y += middle * self._sums
        return y.mul_(scale).add_(self._shifts if bias is None else self._shifts + bias).to(x.dtype)


class PackedTable(torch.nn.Module):
    """An embedding table that decodes only the rows that are looked up."""

    blocks: Tensor
    _like: Tensor

    def __init__(
        self, blocks: Tensor, type: str, width: int, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        _require_shape(blocks, type, width)
        self.block_type, self.num_embeddings, self.embedding_dim = type, len(blocks), width
        self.register_buffer("blocks", blocks, persistent=False)
        # This empty buffer follows `to(dtype)` as a weight would, and gives the output's dtype.
        self.register_buffer("_like", blocks.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = decode(self.blocks.index_select(0, ids.flatten()), self.block_type)
        return rows[:, : self.embedding_dim].to(self._like).reshape(*ids.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.block_type}"


def saves_memory(type: str, dtype: torch.dtype) -> bool:
    """Whether a matrix of this type is smaller packed than in an ordinary layer of `dtype`."""
    return type not in KEPT or KEPT[type].itemsize < dtype.itemsize


def _regrouped(blocks: Tensor, expansion: Expansion, width: int) -> Parts:
    """The parts are made first and filled in small pieces. Lasting tensors that were made between
    large passing ones would split the heap's free memory, and the process would keep all of it."""
    if type(expansion) is Expansion:
        return (blocks,)
    parts = tuple(
        one.new_empty(len(blocks), *one.shape[1:]) for one in expansion.regroup(blocks[:1])
    )
    step = rows_at_once("multiply", width, blocks.device)
    for start in range(0, len(blocks), step):
        for part, rows in zip(parts, expansion.regroup(blocks[start : start + step]), strict=True):
            part[start : start + step] = rows
    return parts


def _require_shape(blocks: Tensor, type: str, width: int) -> None:
    row_bytes = block_type(type).row_bytes(width)
    if blocks.dtype != torch.uint8 or blocks.shape[1:] != (row_bytes,):
        raise DamagedDataError(
            f"A row of {width} {type} weights takes {row_bytes} bytes, and this matrix is "
            f"{blocks.dtype} {list(blocks.shape)}. Quantize the policy again."
        )
