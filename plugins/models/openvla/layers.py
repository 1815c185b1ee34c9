"""OpenVLA's own layers: the ViT that serves as both towers, the projectors, and OFT's head.

Nearly all of the time that a set takes is spent in the towers.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.tensor_index import TensorIndex
from calib.nn.attention import attention
from calib.nn.kernels import gelu_of

_HEADS = 16
_EPS = 1e-6


class ViTBlock(nn.Module):
    def __init__(self, width: int, inner: int, has_scales: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPS), nn.LayerNorm(width, _EPS)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})
        self.ls1, self.ls2 = (ScaledSum(width if has_scales else None) for _ in range(2))

    def forward(self, x: Tensor, modulate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        q, k, v = (
            self.attn["qkv"](self.norm1(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        x = self.ls1(x, self.attn["proj"](attention(q, k, v).transpose(1, 2).flatten(2)))
        x = modulate(x) if modulate else x
        return torch.as_tensor(
            self.ls2(x, self.mlp["fc2"](gelu_of(self.mlp["fc1"], self.norm2(x))))
        )


class FilmBlock(nn.Module):
    """Scales and shifts every token between attention and MLP, by the task's embedding."""

    def __init__(self, block: ViTBlock, task_width: int, width: int) -> None:
        super().__init__()
        self.block = block
        self.scale, self.shift = nn.Linear(task_width, width), nn.Linear(task_width, width)

    def forward(self, x: Tensor, tasks: Tensor) -> Tensor:
        """`tasks` has a row for each image."""
        scale, shift = self.scale(tasks)[:, None], self.shift(tasks)[:, None]
        return torch.as_tensor(self.block(x, lambda tokens: tokens * (1 + scale) + shift))


class ScaledSum(nn.Module):
    """The residual connection. DINOv2 scales the update before it is added."""

    def __init__(self, width: int | None) -> None:
        super().__init__()
        self.scale_factor = nn.Parameter(torch.empty(width)) if width else None

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return x + update if self.scale_factor is None else x.addcmul(update, self.scale_factor)


class Tower(nn.Module):
    """Gives the patch tokens of the last block but one, so the last is never built."""

    def __init__(self, tensors: TensorIndex, path: str, is_dino: bool, has_film: bool) -> None:
        super().__init__()
        if not has_film and tensors.checkpoint.names_under(f"{path}.blocks.0.block"):
            raise CalibError(
                f"{tensors.checkpoint.label} has FiLM's towers in its shards, where OFT does not "
                "read them. Use a checkpoint with a vision_backbone--*_checkpoint.pt."
            )
        width, colours, side, _ = tensors.shape(f"{path}.patch_embed.proj.weight")
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(colours, width, side, stride=side)})
        self._extra = ("cls_token", "reg_token") if is_dino else ()
        for name in ("pos_embed", *self._extra):
            setattr(self, name, nn.Parameter(torch.empty(tensors.shape(f"{path}.{name}"))))
        first = f"{path}.blocks.0"
        inner, _ = tensors.shape(f"{first}{'.block' if has_film else ''}.mlp.fc1.weight")
        used = range(tensors.count(f"{path}.blocks") - 1)
        blocks = [ViTBlock(width, inner, is_dino) for _ in used]
        self.blocks = nn.ModuleList(
            FilmBlock(block, tensors.shape(f"{first}.scale.weight")[1], width)
            if has_film
            else block
            for block in blocks
        )

    def forward(self, pixels: Tensor, *tasks: Tensor) -> Tensor:
        """[images, 3, 224, 224] to [images, 256, width]."""
        patches = self.patch_embed["proj"](pixels).flatten(2).mT + self.pos_embed
        extra = (getattr(self, name).expand(len(pixels), -1, -1) for name in self._extra)
        x = torch.cat([*extra, patches], dim=1).contiguous()
        for block in self.blocks:
            x = block(x, *tasks)
        return x[:, -patches.shape[1] :]


class Projector(nn.Module):
    """`fc1`, `fc2` and so on, with a GELU between each two."""

    def __init__(self, tensors: TensorIndex, path: str, layers: int) -> None:
        super().__init__()
        for name in (f"fc{number + 1}" for number in range(layers)):
            outputs, inputs = tensors.shape(f"{path}.{name}.weight")
            self.add_module(name, nn.Linear(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.children()
        for linear in hidden:
            x = gelu_of(linear, x)
        return torch.as_tensor(last(x))


class Regressor(nn.Module):
    """OFT's head, which turns the joined hidden states of one action's tokens into that action.
    With diffusion it gives the action's noise."""

    def __init__(self, tensors: TensorIndex, path: str) -> None:
        super().__init__()
        width, inputs = tensors.shape(f"{path}.fc1.weight")
        self.layer_norm1, self.fc1 = nn.LayerNorm(inputs), nn.Linear(inputs, width)
        self.mlp_resnet_blocks = nn.ModuleList(ResidualBlock(width) for _ in range(2))
        self.layer_norm2, self.fc2 = nn.LayerNorm(width), nn.Linear(width, inputs // width)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.layer_norm1.normalized_shape:
            raise CalibError(
                "The action head is for another action width than the statistics are. "
                "Use the head and the statistics of one training run."
            )
        x = self.fc1(self.layer_norm1(x)).relu()
        for block in self.mlp_resnet_blocks:
            x = block(x)
        return torch.as_tensor(self.fc2(self.layer_norm2(x)))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(x + self.ffn(x))
