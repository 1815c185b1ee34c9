"""The ViT that serves as both DINOv2 and SigLIP. Nearly all of a run's time is spent here."""

import torch
from torch.nn import functional

from calib.base.errors import CalibError
from calib.nn.kernels import Linear, attention
from calib.plugins.models.common.weights import Weights, layer_norm

_HEADS = 16
_EPS = 1e-6


def packed(weights: Weights, name: str, fast: bool) -> Linear:
    return Linear(weights(f"{name}.weight").flatten(1), weights(f"{name}.bias"), fast)


class Block:
    def __init__(self, weights: Weights, has_scales: bool, fast: bool) -> None:
        self._norms = [layer_norm(weights, name, _EPS) for name in ("norm1", "norm2")]
        self._qkv, self._out, self._up, self._down = (
            packed(weights, name, fast) for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
        )
        self._scales = [weights(f"ls{n}.scale_factor") if has_scales else None for n in (1, 2)]
        self._fast = fast

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self._qkv(self._norms[0](x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = attention(q, k, v, self._fast).transpose(1, 2).flatten(2)
        x = _add(x, self._out(attended), self._scales[0])
        return _add(x, self._down(self._up(self._norms[1](x), gelu=True)), self._scales[1])


def _add(x: torch.Tensor, update: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    return x.add_(update) if scale is None else x.addcmul_(update, scale)


class Tower:
    """Gives the patch tokens of the last block but one, so the last is never loaded."""

    def __init__(self, weights: Weights, is_dino: bool, fast: bool = True) -> None:
        prefix = f"{weights.prefix}blocks."
        names = [name for name in weights.checkpoint.weight_map if name.startswith(prefix)]
        if any(".scale.weight" in name or ".block." in name for name in names):
            raise CalibError(
                f"{weights.checkpoint.label} is a FiLM checkpoint, which is not supported. "
                "Use one trained without FiLM."
            )
        last = max((int(name.removeprefix(prefix).split(".")[0]) for name in names), default=1)
        self.blocks = [Block(weights.under(f"blocks.{n}."), is_dino, fast) for n in range(last)]
        self._patch_size = weights.checkpoint.tensor(
            f"{weights.prefix}patch_embed.proj.weight"
        ).shape[-1]
        self._patches, self._positions = (
            packed(weights, "patch_embed.proj", fast),
            weights("pos_embed"),
        )
        self._extra = [weights(name) for name in ("cls_token", "reg_token") if is_dino]

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """[images, 3, 224, 224] to [images, 256, width]."""
        patches = functional.unfold(pixels, self._patch_size, stride=self._patch_size).mT
        x = self._patches(patches.contiguous()) + self._positions
        x = torch.cat([*(token.expand(len(x), -1, -1) for token in self._extra), x], dim=1)
        for block in self.blocks:
            x = block(x)
        return x[:, -patches.shape[1] :]
