"""OpenVLA-OFT with an L1 head: two towers, a Llama, and a token for the state."""

import json
from typing import Any

import numpy as np

from calib.plugins.targets.vla_cpp.architecture import (
    Architecture,
    Key,
    decoder_names,
    refuse,
    with_biases,
)

_SIDE, _HEADS, _REGISTERS, _STOP, _EMPTY = 224, 16, 4, 2, 29871
_PIXEL_MEAN = [[0.484375, 0.455078125, 0.40625], [0.5] * 3]
_PIXEL_STD = [[0.228515625, 0.2236328125, 0.224609375], [0.5] * 3]
_TOWERS = {"dino": ("vis.d", "vit.dino"), "siglip": ("vis.s", "vit.sig")}
"""The starts of each tower's tensor names and keys."""
_BLOCK = {
    **{"norm1": "ln1", "attn.qkv": "qkv", "attn.proj": "proj"},
    **{"norm2": "ln2", "mlp.fc1": "fc1", "mlp.fc2": "fc2"},
}
_HEAD = {"layer_norm1": "ln1", "fc1": "fc1", "layer_norm2": "ln2", "fc2": "fc2"}


class OpenVLAOFT(Architecture):
    name = "openvla_oft"
    packs_table = True
    towers_mlps = ("vis.d.blk.", "vis.s.blk.")

    def __init__(self, model: Any) -> None:
        if not model.has_head:
            refuse(model, "it reads actions only from an L1 head (action_head--*_checkpoint.pt)")
        super().__init__(model)

    def check(self) -> None:
        model, network, text = self.model, self.network, self.network.language.config
        if model.variant:
            self.refuse(f"it has no OFT with {model.variant}")
        if not model.uses_proprio:
            self.refuse("it always adds a row for the state, and this policy has none")
        self.require("pixel mean", model.pixel_mean.tolist(), _PIXEL_MEAN)
        self.require("pixel deviation", model.pixel_std.tolist(), _PIXEL_STD)
        self.require("count of register tokens", network.dino.reg_token.shape[1], _REGISTERS)
        self.require("rope_type", text.rope_parameters["rope_type"], "default")
        self.require("language model's activation", text.hidden_act, "silu")
        if text.head_dim * text.num_attention_heads != text.hidden_size:
            self.refuse("it needs attention heads that add up to the language model's width")
        if network.regressor.fc2.out_features != self.processor.action_width:
            self.refuse("the action head is for another action width than the statistics are")

    def tensor_names(self) -> dict[str, str]:
        network, paths = self.network, self.network.paths
        names = self._tower_names("dino") | self._tower_names("siglip")
        for alias, stem in (("projector", "vis.proj"), ("proprio_projector", "aex.proprio")):
            layers = {name: name for name, _ in getattr(network, alias).named_children()}
            names |= with_biases(layers, f"{paths[alias]}.", f"{stem}.")
        names |= decoder_names(paths["language"], "lm", len(network.language.layers))
        head = _HEAD | {
            f"mlp_resnet_blocks.{block}.ffn.{place}": f"blk.{block}.{ours}"
            for block in range(len(network.regressor.mlp_resnet_blocks))
            for place, ours in enumerate(("ln", "lin"))
        }
        return names | with_biases(head, f"{paths['regressor']}.", "aex.head.")

    def keys(self) -> dict[str, Key]:
        network, processor, text = self.network, self.processor, self.network.language.config
        patch = network.dino.patch_embed["proj"].kernel_size[0]
        return {
            **self._tower_keys("dino"),
            **self._tower_keys("siglip"),
            "vit.image_size": _SIDE,
            "vit.patch_size": patch,
            "vit.n_patches": (_SIDE // patch) ** 2,
            "vit.proj_mid": network.projector.fc1.out_features,
            "vit.vdim": network.projector.fc1.in_features,
            "vit.num_images": len(processor.cameras),
            "vit.ln_eps": np.float32(network.dino.blocks[0].norm1.eps),
            "lm.hidden": text.hidden_size,
            "lm.layers": text.num_hidden_layers,
            "lm.q_heads": text.num_attention_heads,
            "lm.kv_heads": text.num_key_value_heads,
            "lm.head_dim": text.head_dim,
            "lm.inter": text.intermediate_size,
            "lm.vocab": len(network.table.weight),
            "lm.rope_theta": np.float32(text.rope_parameters["rope_theta"]),
            "lm.rms_eps": np.float32(text.rms_norm_eps),
            "action.chunk": processor.chunk,
            "action.action_dim": processor.action_width,
            "action.proprio_dim": processor.state_width,
            "action.head_hidden": network.regressor.fc1.out_features,
            "action.head_blocks": len(network.regressor.mlp_resnet_blocks),
            "action.head_ln_eps": np.float32(network.regressor.layer_norm1.eps),
            "tokens.stop_id": _STOP,
            "tokens.empty_id": _EMPTY,
            "statistics_json": self._statistics(),
        }

    def call(self) -> str:
        cropped = " and centre-cropped" if self.model.options.center_crop else ""
        return (
            f"Images are resized to {_SIDE} x {_SIDE}{cropped}. IDS are the prompt's, from BOS "
            f"through {_EMPTY}. The state is scaled already, by `proprio` in the file's "
            "statistics_json. Actions are raw, with the gripper as it was trained."
        )

    def _tower_names(self, alias: str) -> dict[str, str]:
        path, stem, is_dino = self.network.paths[alias], _TOWERS[alias][0], alias == "dino"
        plain = {"pos_embed": "pos"} | ({"cls_token": "cls", "reg_token": "reg"} if is_dino else {})
        names = with_biases({"patch_embed.proj": "patch"}) | plain
        for block in range(len(getattr(self.network, alias).blocks)):
            theirs, ours = f"blocks.{block}.", f"blk.{block}."
            names |= with_biases(_BLOCK, theirs, ours)
            names |= {f"{theirs}ls{n}.scale_factor": f"{ours}ls{n}" for n in (1, 2) if is_dino}
        return {f"{path}.{theirs}": f"{stem}.{ours}" for theirs, ours in names.items()}

    def _tower_keys(self, alias: str) -> dict[str, int]:
        blocks = getattr(self.network, alias).blocks
        inner, width = blocks[0].mlp["fc1"].weight.shape
        sizes = {"hidden": width, "layers": len(blocks), "heads": _HEADS, "inter": inner}
        sizes["head_dim"] = width // _HEADS
        return {f"{_TOWERS[alias][1]}.{key}": size for key, size in sizes.items()}

    def _statistics(self) -> str:
        """The runtime searches this text for the first robot, `action`, `q01`, `q99` and `mask`.
        So it has one robot and nothing else, and joints' extremes go by the quantiles' names."""

        def ends(scaling: Any) -> dict[str, Any]:
            stated = scaling.recorded()
            return {"q01": stated["low"], "q99": stated["high"], "mask": stated["mask"]}

        robot = self.model.statistics_key("") or self.model.robots[0]
        signals = {"action": ends(self.processor.action), "proprio": ends(self.processor.proprio)}
        return json.dumps({robot: signals})
