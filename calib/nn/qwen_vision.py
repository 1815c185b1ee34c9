"""Qwen's vision towers on transformers' layers, and the Qwen3-VL that several models share.

transformers' own forward pass loops over the images' sizes in Python, which cannot be exported.
Here the processor says which patches attend to each other: see `ImageSettings.patches`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.contracts.sample import Segment
from calib.nn.building import settings_of
from calib.nn.changes import is_hooked
from calib.nn.decoder import Decoder, merged, rotated
from calib.nn.network import Network
from calib.nn.tensors import Tensors, take


class QwenBlock(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.norm1, self.attn = stock.norm1, stock.attn
        self.norm2, self.mlp = stock.norm2, stock.mlp

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, members: Tensor, places: Tensor
    ) -> Tensor:
        heads = self.attn.qkv(self.norm1(x)).unflatten(2, (3, self.attn.num_heads, -1))
        queries, keys, values = heads.unbind(2)
        queries, keys = (rotated(h.float(), cos, sin).to(x.dtype) for h in (queries, keys))
        queries, keys, values = (_grouped(own, members) for own in (queries, keys, values))
        mask = members.flatten(0, 1)[:, None, None] >= 0
        seen = functional.scaled_dot_product_attention(queries, keys, values, mask)
        x = x + self.attn.proj(take(merged(seen).reshape(x.shape[0], -1, x.shape[2]), places))
        return x + self.mlp(self.norm2(x))  # type: ignore[no-any-return]


def _grouped(heads: Tensor, members: Tensor) -> Tensor:
    """[batch, patches, heads, size] to [batch × groups, heads, longest, size]. Only attention sees
    the filling of short groups, so no matrix's statistics count it."""
    picked = take(heads, members.flatten(1).clamp(min=0))
    return picked.reshape(-1, members.shape[2], *heads.shape[2:]).transpose(1, 2)


class QwenTower(nn.Module):
    """The vision tower of Qwen2.5-VL or of Qwen3-VL. The first attends within windows in most
    blocks. The second has learnt positions, and also gives the features of a few blocks on the
    way."""

    patch_embed: Any
    blocks: nn.ModuleList
    merger: nn.Module
    pos_embed: nn.Embedding
    deepstack_merger_list: nn.ModuleList
    rates: Tensor

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.config = config = stock.config
        for name, child in stock.named_children():
            if name in ("rotary_emb", "rotary_pos_emb"):  # transformers 5.22 has the second name.
                self.register_buffer("rates", child.inv_freq, persistent=False)
            else:
                setattr(
                    self, name, nn.ModuleList(map(QwenBlock, child)) if name == "blocks" else child
                )
        self._whole_frames = getattr(config, "fullatt_block_indexes", range(config.depth))
        self._tapped = list(getattr(config, "deepstack_visual_indexes", ()))

    def forward(self, inputs: Tensors) -> Tensor:
        """[batch, levels, image tokens, width]: the embeddings, then any deepstack features."""
        embedding, cells = self.patch_embed.proj, inputs["cells"]
        patches = inputs["patches"].to(embedding.weight.dtype)
        if is_hooked(embedding) or is_hooked(self.patch_embed):
            x = self.patch_embed(patches.flatten(0, 1)).unflatten(0, patches.shape[:2])
        else:  # The convolution covers a whole patch, so it is a product, which is quicker.
            x = functional.linear(patches, embedding.weight.flatten(1), embedding.bias)
        if hasattr(self, "pos_embed"):
            x = x + self._learnt_positions(cells).to(x.dtype)
        angles = (cells[..., :2, None] * self.rates).flatten(2).repeat(1, 1, 2)[:, :, None]
        cos, sin, features = angles.cos(), angles.sin(), []
        for number, block in enumerate(self.blocks):
            kind = "frame" if number in self._whole_frames else "window"
            x = block(x, cos, sin, inputs[f"{kind}_members"], inputs[f"{kind}_places"])
            if number in self._tapped:
                merger = self.deepstack_merger_list[self._tapped.index(number)]
                features.append(merger(x.flatten(0, 1)))
        levels = [self.merger(x.flatten(0, 1)), *features]
        return torch.stack([level.unflatten(0, (x.shape[0], -1)) for level in levels], dim=1)

    def _learnt_positions(self, cells: Tensor) -> Tensor:
        """The square table of positions, stretched over each picture by bilinear interpolation."""
        side = int(self.config.num_position_embeddings**0.5)
        place = cells[..., :2] * (side - 1) / (cells[..., 2:] - 1).clamp(min=1)
        before, share = place.long(), place - place.floor()
        ends = (before, 1 - share), ((before + 1).clamp(max=side - 1), share)
        corners = [
            self.pos_embed(rows[..., 0] * side + columns[..., 1]) * (up[..., :1] * across[..., 1:])
            for rows, up in ends
            for columns, across in ends
        ]
        return torch.stack(corners).sum(0)


class Qwen3Network(Network):
    def mount_tower(self, path: str, config: Mapping[str, Any]) -> None:
        from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

        stock = Qwen3VLVisionModel(Qwen3VLVisionConfig(**settings_of(config)))
        self.mount("tower", path, QwenTower(stock))

    def mount_language(self, config: Mapping[str, Any]) -> None:
        from transformers import Qwen3VLTextConfig

        decoder = Decoder("qwen3", Qwen3VLTextConfig(**settings_of(config)))
        self.mount("language", self.tensors.language, decoder)

    def embed(self, inputs: Tensors) -> Tensors:
        """The embeddings, and the `deepstack` that the first layers add to the image tokens."""
        levels = self.tower(inputs)
        embedded = self.assemble(inputs, {Segment.IMAGE: levels[:, 0]})
        return {"inputs_embeds": embedded, "deepstack": levels[:, 1:]}
