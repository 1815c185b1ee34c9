"""SmolVLM's vision tower and connector, which SmolVLA shares."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Idefics3Config
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.idefics3 import modeling_idefics3 as idefics3

from calib.nn.attention import attention
from calib.nn.building import settings_of
from calib.nn.changes import is_hooked
from calib.nn.kernels import gelu_of, in_lanes
from calib.nn.network import Network

_ATTENTION = "calib_vision"
_TANH_GELU = type(ACT2FN["gelu_pytorch_tanh"])


def _attend(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **how: Any) -> Any:
    """Only a user's own call of the tower brings a mask or dropout."""
    if mask is not None or layer.training:
        return sdpa_attention_forward(layer, q, k, v, mask, **how)
    return attention(q, k, v).transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


class _MLP(idefics3.Idefics3VisionMLP):
    def forward(self, hidden_states: Tensor) -> Any:
        if type(self.activation_fn) is not _TANH_GELU or is_hooked(self.activation_fn):
            return super().forward(hidden_states)
        return self.fc2(gelu_of(self.fc1, hidden_states, "tanh"))


def mount_smol_vision(network: Network, root: str, config: Mapping[str, Any]) -> None:
    whole: Any = Idefics3Config(
        vision_config=settings_of(config["vision_config"]),
        text_config={"hidden_size": config["text_config"]["hidden_size"], "num_attention_heads": 1},
        scale_factor=config["scale_factor"],
    )
    whole.vision_config._attn_implementation = _ATTENTION
    tower = idefics3.Idefics3VisionTransformer(whole.vision_config)
    for layer in tower.encoder.layers:
        layer.mlp.__class__ = _MLP
    network.mount("tower", f"{root}vision_model", tower)
    network.mount("connector", f"{root}connector", idefics3.Idefics3Connector(whole))


def embed_smol_images(network: Network, pixels: Tensor) -> Tensor:
    """[batch, images, 3, height, width] to [batch, images, tokens, width]."""
    embed, images = partial(_embed, network), pixels.flatten(0, 1).to(network.dtype)
    # For other uses the blocks may be streamed or watched, which takes one caller at a time.
    tokens = in_lanes(embed, images) if network.use == "embed" else embed(images)
    return tokens.unflatten(0, pixels.shape[:2])  # type: ignore[no-any-return]


def _embed(network: Network, images: Tensor) -> Tensor:
    tower = network.tower
    # The tower's own forward makes an attention mask for padded patches, and there are none.
    rows, columns = (side // tower.patch_size for side in images.shape[2:])
    x = tower.embeddings(images, images.new_ones(images.shape[0], rows, columns).bool())
    # The convolution leaves the channels outermost, and every sum and norm would inherit that.
    x = tower.post_layernorm(tower.encoder(x.contiguous()).last_hidden_state)
    return network.connector(x)  # type: ignore[no-any-return]
