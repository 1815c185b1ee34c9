"""The layers of GR00T's action head. Samples' rows are joined end to end, so none is padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.nn.flow import waves
from calib.plugins.models.groot.settings import Blocks

_TIME_WAVES = 128


class Joined(NamedTuple):
    rows: Tensor
    counts: Sequence[int]
    """Of each sample's."""


class Attention(nn.Module):
    def __init__(self, sizes: Blocks, seen_width: int | None = None) -> None:
        super().__init__()
        self.heads, width = sizes.num_attention_heads, width_of(sizes)
        self.to_q = nn.Linear(width, width)
        self.to_k, self.to_v = (nn.Linear(seen_width or width, width) for _ in "kv")
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, own: Joined, seen: Joined) -> Tensor:
        def heads(layer: nn.Module, joined: Joined) -> Sequence[Tensor]:
            rows: Tensor = layer(joined.rows).view(1, len(joined.rows), self.heads, -1)
            return torch.split(rows.transpose(1, 2), list(joined.counts), dim=2)

        q, k, v = heads(self.to_q, own), heads(self.to_k, seen), heads(self.to_v, seen)
        attended = torch.cat(list(map(functional.scaled_dot_product_attention, q, k, v)), dim=2)
        return torch.as_tensor(self.to_out(attended[0].transpose(0, 1).flatten(1)))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widen = nn.Sequential()
        widen.add_module("proj", nn.Linear(width, 4 * width))
        self.net = nn.Sequential(widen, nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.net(x))


class FeatureBlock(nn.Module):
    """Lets the language model's rows see each other, once for all steps."""

    def __init__(self, sizes: Blocks) -> None:
        super().__init__()
        width = width_of(sizes)
        self.norm1, self.attn1 = nn.LayerNorm(width), Attention(sizes)
        self.norm3, self.ff = nn.LayerNorm(width), FeedForward(width)

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        normed = Joined(self.norm1(x), counts)
        x = x + self.attn1(normed, normed)
        return torch.as_tensor(x + self.ff(self.norm3(x)))


class FlowBlock(nn.Module):
    """Its rows see either each other, or some of the features."""

    def __init__(self, sizes: Blocks, feature_width: int | None) -> None:
        super().__init__()
        width = width_of(sizes)
        self.norm1 = nn.ModuleDict({"linear": nn.Linear(width, 2 * width)})
        self.attn1, self.ff = Attention(sizes, feature_width), FeedForward(width)

    def forward(
        self, x: Tensor, counts: Sequence[int], time: Tensor, features: Joined | None
    ) -> Tensor:
        scale, shift = self.norm1["linear"](time).chunk(2, dim=1)
        normed = Joined(plain_norm(x) * (1 + scale) + shift, counts)
        x = x + self.attn1(normed, features or normed)
        return torch.as_tensor(x + self.ff(plain_norm(x)))


class TimeEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = nn.Linear(2 * _TIME_WAVES, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """What the norms read."""
        return functional.silu(self.linear_2(functional.silu(self.linear_1(x))))

    @staticmethod
    def inputs(bucket: int) -> Tensor:
        return torch.cat(waves(bucket, _TIME_WAVES, _TIME_WAVES - 1)[::-1])[None]


class EmbodiedLinear(nn.Module):
    """One embodiment's layer, in the layout that upstream has for all of theirs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.W = nn.Parameter(torch.empty(1, inputs, outputs))
        self.b = nn.Parameter(torch.empty(1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.W[0] + self.b[0]


class EmbodiedMLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.layer1, self.layer2 = EmbodiedLinear(inputs, hidden), EmbodiedLinear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.layer2(self.layer1(x).relu()))


class ActionEncoder(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.W1, self.W2, self.W3 = (EmbodiedLinear(n, width) for n in (inputs, 2 * width, width))

    def forward(self, noisy: Tensor, bucket: int) -> Tensor:
        rows = self.W1(noisy)
        half = rows.shape[-1] // 2
        time = torch.cat(waves(bucket, half, half)).to(rows).expand_as(rows)
        return torch.as_tensor(self.W3(functional.silu(self.W2(torch.cat([rows, time], dim=-1)))))


def width_of(sizes: Blocks) -> int:
    return sizes.num_attention_heads * sizes.attention_head_dim


def plain_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=eps)
