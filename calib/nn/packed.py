"""Layers for inference whose weights stay in ggml's blocks, and are expanded only while in use."""

from functools import cache

import torch
from torch.nn import functional

from calib.base.errors import DamagedDataError
from calib.nn.blocks import block_type, decode
from calib.nn.input_forms import InputForm
from calib.nn.kernels import times_transposed
from calib.nn.layouts import LAYOUTS, read_levels, read_scales
from calib.nn.pieces import rows_at_once

_KERNELS = {
    # torch's kernels for quantized embeddings: the name of each, and its scale's and offset's type.
    "Q4_0": ("4bit", torch.float16),
    "Q4_1": ("4bit", torch.float16),
    "Q8_0": ("byte", torch.float32),
}


class PackedLinear(torch.nn.Module):
    """Multiplies by the decoded weights, cast to the input's dtype.

    With `fast`, some types are laid out again for a kernel of the CPU, which expands them to the
    same values, and oneDNN takes the product, which adds in another order. Gradients reach the
    input either way.
    """

    blocks: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        blocks: torch.Tensor,
        type: str,
        in_features: int,
        bias: torch.Tensor | None = None,
        fast: bool = True,
        form: InputForm | None = None,
    ) -> None:
        """With a `form`, the input is rounded too. That imitates a product of integers."""
        super().__init__()
        _require_shape(blocks, type, in_features)
        self.block_type, self.in_features, self.out_features = type, in_features, len(blocks)
        self.fast, self.form = fast, form
        table = _as_embedding_table(blocks, type) if fast else None
        self.is_table = table is not None
        # The blocks stay out of the state dict, since the kernel's layout is not the stored one.
        self.register_buffer("blocks", blocks if table is None else table, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.form.rounded(x) if self.form else x
        tokens = x.reshape(-1, self.in_features).contiguous()
        pieces, step = [], max(rows_at_once("multiply", self.in_features, x.device), 64)
        for start in range(0, self.out_features, step):
            bias = None if self.bias is None else self.bias[start : start + step].to(x.dtype)
            weight = self._expand(self.blocks[start : start + step]).to(x.dtype)
            pieces.append(self._product(tokens, weight, bias))
            del weight  # The next piece then takes the same memory, which is in the cache.
        return torch.cat(pieces, 1).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.block_type}"

    def _product(
        self, tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        # In bfloat16 torch already calls oneDNN. Called directly, it gives no gradients.
        if not self.fast or tokens.dtype != torch.float32 or tokens.requires_grad:
            return functional.linear(tokens, weight, bias)
        # oneDNN lays out its second operand anew at each call, so that is the smaller one.
        is_few = len(tokens) < len(weight)
        product = times_transposed(weight, tokens).T if is_few else times_transposed(tokens, weight)
        return product if bias is None else product.add_(bias)

    def _expand(self, blocks: torch.Tensor) -> torch.Tensor:
        if not self.is_table:
            return decode(blocks, self.block_type, self.in_features)
        # The kernel is the CPU's: to run elsewhere, build the layer there.
        values = _kernel(self.block_type)(blocks.flatten(0, 1).cpu()).to(blocks.device)
        expanded: torch.Tensor = values.view(len(blocks), -1)[:, : self.in_features]
        return expanded


class PackedTable(torch.nn.Module):
    """An embedding table that decodes only the rows that are looked up."""

    blocks: torch.Tensor
    _like: torch.Tensor

    def __init__(
        self, blocks: torch.Tensor, type: str, width: int, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        _require_shape(blocks, type, width)
        self.block_type, self.num_embeddings, self.embedding_dim = type, len(blocks), width
        self.register_buffer("blocks", blocks, persistent=False)
        # This empty buffer follows `to(dtype)` as a weight would, and gives the output's dtype.
        self.register_buffer("_like", blocks.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = decode(self.blocks.index_select(0, ids.flatten()), self.block_type)
        return rows[:, : self.embedding_dim].to(self._like).reshape(*ids.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.block_type}"


def _require_shape(blocks: torch.Tensor, type: str, width: int) -> None:
    row_bytes = block_type(type).row_bytes(width)
    if blocks.dtype != torch.uint8 or blocks.shape[1:] != (row_bytes,):
        raise DamagedDataError(
            f"A row of {width} {type} weights takes {row_bytes} bytes, and this matrix is "
            f"{blocks.dtype} {list(blocks.shape)}. Quantize the policy again."
        )


def _kernel(type: str) -> torch._ops.OpOverloadPacket:
    return getattr(torch.ops.quantized, f"embedding_bag_{_KERNELS[type][0]}_unpack")  # type: ignore[no-any-return]


@cache
def _has_kernel(type: str) -> bool:
    """Whether the kernel exists and is exact here. torch does not promise either."""
    blocks = torch.arange(block_type(type).block_bytes, dtype=torch.uint8, device="cpu")[None] * 7
    try:
        return torch.equal(_kernel(type)(_table(blocks, type)[0]), decode(blocks, type))
    except (AttributeError, RuntimeError):
        return False


def _as_embedding_table(packed: torch.Tensor, type: str) -> torch.Tensor | None:
    if type not in _KERNELS or packed.device.type != "cpu" or not _has_kernel(type):
        return None
    table = _table(packed, type)
    offsets = table.view(_KERNELS[type][1])[..., -1]
    return table if offsets.isfinite().all() else None  # 8 times a float16 may overflow.


def _table(packed: torch.Tensor, type: str) -> torch.Tensor:
    """[rows, blocks, bytes]: each block as unsigned codes in order, a scale and an offset."""
    layout, (kernel, dtype) = LAYOUTS[type], _KERNELS[type]
    blocks = packed.reshape(-1, block_type(type).block_bytes)
    scales, offsets = read_scales(blocks, layout)
    lowest = -128 if kernel == "byte" else layout.levels[0]
    codes = read_levels(blocks, layout).view(torch.uint8) + -lowest
    if kernel == "4bit":
        pairs = codes.view(torch.int16)
        codes = (pairs | pairs >> 4).byte()
    numbers = torch.cat([scales, lowest * scales if offsets is None else offsets], 1).to(dtype)
    table = torch.cat([codes, numbers.view(torch.uint8)], 1)
    return table.view(len(packed), -1, table.shape[1])
