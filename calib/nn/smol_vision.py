"""SmolVLM's vision tower and connector, which SmolVLA shares."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Idefics3Config
from transformers.models.idefics3 import modeling_idefics3 as idefics3

from calib.nn.building import settings_of
from calib.nn.network import Network


def mount_smol_vision(network: Network, root: str, config: Mapping[str, Any]) -> None:
    whole: Any = Idefics3Config(
        vision_config=settings_of(config["vision_config"]),
        text_config={"hidden_size": config["text_config"]["hidden_size"], "num_attention_heads": 1},
        scale_factor=config["scale_factor"],
    )
    whole.vision_config._attn_implementation = "sdpa"
    tower = idefics3.Idefics3VisionTransformer(whole.vision_config)
    network.mount("tower", f"{root}vision_model", tower)
    network.mount("connector", f"{root}connector", idefics3.Idefics3Connector(whole))


def embed_smol_images(network: Network, pixels: Tensor) -> Tensor:
    """[batch, images, 3, height, width] to [batch, images, tokens, width]."""
    tower, images = network.tower, pixels.flatten(0, 1).to(network.dtype)
    # The tower's own forward makes an attention mask for padded patches, and there are none.
    rows, columns = (side // tower.patch_size for side in images.shape[2:])
    x = tower.embeddings(images, images.new_ones(images.shape[0], rows, columns).bool())
    x = tower.post_layernorm(tower.encoder(x).last_hidden_state)
    return network.connector(x).unflatten(0, pixels.shape[:2])  # type: ignore[no-any-return]
