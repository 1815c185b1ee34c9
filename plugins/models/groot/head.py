"""The layers of GR00T's action head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.nn.decoder import merged
from calib.nn.flow import waves
from calib.plugins.models.groot.settings import Blocks

_TIME_WAVES = 128


class HeadAttention(nn.Module):
    def __init__(self, sizes: Blocks, seen_width: int | None = None) -> None:
        """With `seen_width` it attends to features, whose keys and values no step changes."""
        super().__init__()
        self.called_apart = ("to_k", "to_v") if seen_width else ()
        self.heads, width = sizes.num_attention_heads, width_of(sizes)
        self.to_q = nn.Linear(width, width)
        self.to_k, self.to_v = (nn.Linear(seen_width or width, width) for _ in "kv")
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(
        self, x: Tensor, keys: Tensor | None = None, values: Tensor | None = None
    ) -> Tensor:
        queries = self._heads(self.to_q(x))
        if keys is None or values is None:
            keys, values = self.keys_values(x)
        seen = functional.scaled_dot_product_attention(queries, keys, values)
        return torch.as_tensor(self.to_out(merged(seen)))

    def keys_values(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        return self._heads(self.to_k(seen)), self._heads(self.to_v(seen))

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (self.heads, -1)).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widen = nn.Sequential()
        widen.add_module("proj", nn.Linear(width, 4 * width))
        self.net = nn.Sequential(widen, nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.net(x))


class FeatureBlock(nn.Module):
    """Lets the language model's tokens see each other, once for all steps."""

    def __init__(self, sizes: Blocks) -> None:
        super().__init__()
        width = width_of(sizes)
        self.norm1, self.attn1 = nn.LayerNorm(width), HeadAttention(sizes)
        self.norm3, self.ff = nn.LayerNorm(width), FeedForward(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn1(self.norm1(x))
        return torch.as_tensor(x + self.ff(self.norm3(x)))


class FlowBlock(nn.Module):
    """Its tokens see either each other, or some of the features. `norm1` turns the time into the
    scale and the shift that modulate them."""

    called_apart = ("norm1",)

    def __init__(self, sizes: Blocks, feature_width: int | None) -> None:
        super().__init__()
        width = width_of(sizes)
        self.norm1 = nn.Sequential()
        self.norm1.add_module("linear", nn.Linear(width, 2 * width))
        self.attn1, self.ff = HeadAttention(sizes, feature_width), FeedForward(width)

    def forward(
        self, x: Tensor, modulation: Tensor, keys: Tensor | None, values: Tensor | None
    ) -> Tensor:
        scale, shift = modulation.chunk(2)
        x = x + self.attn1(plain_norm(x) * (1 + scale) + shift, keys, values)
        return torch.as_tensor(x + self.ff(plain_norm(x)))


class TimeEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = nn.Linear(2 * _TIME_WAVES, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.linear_2(functional.silu(self.linear_1(x))))

    @staticmethod
    def features(times: Tensor) -> Tensor:
        return torch.cat(waves(times, _TIME_WAVES, _TIME_WAVES - 1)[::-1], dim=1)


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

    def forward(self, noisy: Tensor, time: Tensor) -> Tensor:
        x = self.W1(noisy)
        both = torch.cat([x, time.expand_as(x)], dim=-1)
        return torch.as_tensor(self.W3(functional.silu(self.W2(both))))


def width_of(sizes: Blocks) -> int:
    return sizes.num_attention_heads * sizes.attention_head_dim


def plain_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=eps)
