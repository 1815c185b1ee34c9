"""GR00T N1.7: a Qwen3-VL, and a flow-matching transformer with one embodiment's encoders."""

import json
import re
from typing import Any

import numpy as np
import torch

from calib.base.notices import warn
from calib.files.arrays import Array
from calib.nn.blocks import KEPT, BlockType
from calib.plugins.targets.vla_cpp.architecture import (
    POSITIONS,
    Architecture,
    Key,
    decoder_names,
    with_biases,
)
from calib.plugins.targets.weights import Weights

_PATCHES, _SCALING = "vit.patch_embd.weight", "scaling.json"
_SECTIONS, _TAPS, _LONGEST_PROMPT = (24, 20, 20), 3, 2**13
_STILL = 1e-5  # radians a position. For a slower rotary frequency, the axis makes no difference.
_FUSED = re.compile(r"aex\.dit\.(\d+\.attn_[kv]|\d*[13579]\.attn_q)\.weight")
_TOWER_BLOCK = {
    **{"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_o"},
    **{"norm2": "ln2", "mlp.linear_fc1": "fc1", "mlp.linear_fc2": "fc2"},
}
_MERGER = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
_HEAD_BLOCK = {
    **{f"attn1.to_{name}": f"attn_{name[0]}" for name in ("q", "k", "v", "out.0")},
    **{"ff.net.0.proj": "ff0", "ff.net.2": "ff2"},
}
_EMBODIED = {
    "state_encoder": ("state_enc", {"layer1": "l1", "layer2": "l2"}),
    "action_encoder": ("act_enc", {name: name for name in ("W1", "W2", "W3")}),
    "action_decoder": ("act_dec", {"layer1": "l1", "layer2": "l2"}),
}


class Groot(Architecture):
    name = "gr00t_n1_7"

    def check(self) -> None:
        sizes, images = self.model.sizes, self.model.backbone.images
        text, tower = self.network.language.config, self.network.tower.config
        for option in ("use_alternate_vl_dit", "use_vlln", "add_pos_embed"):
            self.require(option, getattr(sizes, option), True)
        self.require("count of deepstack levels", len(tower.deepstack_visual_indexes), _TAPS)
        self.require("pixel mean and deviation", [*images.mean, *images.std], [0.5] * 6)
        self.require("tower's activation", tower.hidden_act, "gelu_pytorch_tanh")
        self.require("language model's activation", text.hidden_act, "silu")
        self.require("rope_type", text.rope_parameters["rope_type"], "default")
        rotary = self.network.language.rotary
        turning = np.flatnonzero(rotary.inv_freq > _STILL).tolist()
        if any(_axis(n, rotary.mrope_section) != _axis(n, _SECTIONS) for n in turning):
            self.require("mrope_section", list(rotary.mrope_section), list(_SECTIONS))
        if text.head_dim < sum(_SECTIONS):  # Only a toy is so small, and vla.cpp then fails loudly.
            warn(
                "vla.cpp loads this policy, but stops at the first prediction: its rotary tables "
                f"need heads of at least {sum(_SECTIONS)} values, and these have {text.head_dim}."
            )
        if self._grid[0] != self._grid[1]:
            self.refuse("it takes only square images, and this policy makes its own oblong")

    def tensor_names(self) -> dict[str, str]:
        network, paths = self.network, self.network.paths
        tower, language = paths["tower"], paths["language"]
        layers = len(network.language.layers)
        modules = {f"{tower}.patch_embed.proj": "vit.patch_embd", paths["feature_norm"]: "aex.vlln"}
        modules |= {f"{tower}.merger.{a}": f"vit.merger.{b}" for a, b in _MERGER.items()}
        modules |= {f"{paths['time_encoder']}.linear_{n}": f"aex.dit.time_emb.l{n}" for n in (1, 2)}
        modules |= {paths[f"proj_out_{n}"]: f"aex.dit.proj_out{n}" for n in (1, 2)}
        for path, stem, block in (
            (f"{tower}.blocks", "vit.blk", _TOWER_BLOCK),
            (f"{tower}.deepstack_merger_list", "vit.deepstack", _MERGER),
            (paths["feature_blocks"], "aex.vlsa", _HEAD_BLOCK | {n: n for n in ("norm1", "norm3")}),
            (paths["flow_blocks"], "aex.dit", _HEAD_BLOCK | {"norm1.linear": "adaln"}),
        ):
            for n in range(len(network.get_submodule(path))):
                modules |= {f"{path}.{n}.{a}": f"{stem}.{n}.{b}" for a, b in block.items()}
        return {
            **with_biases(modules),
            **decoder_names(language, "vlm", layers),
            **{
                f"{language}.layers.{n}.self_attn.{norm}.weight": f"vlm.blk.{n}.attn_{norm}.weight"
                for n in range(layers)
                for norm in ("q_norm", "k_norm")
            },
            **{
                f"{paths[alias]}.{theirs}.{kind}": f"aex.{stem}.{ours}.{kind}"
                for alias, (stem, inside) in _EMBODIED.items()
                for theirs, ours in inside.items()
                for kind in "Wb"
            },
            f"{tower}.pos_embed.weight": POSITIONS,
            f"{paths['step_table']}.weight": "aex.pos_embd",
        }

    def keys(self) -> dict[str, Key]:
        network, sizes = self.network, self.model.sizes
        text, tower, flow = network.language.config, network.tower.config, sizes.diffusion_model_cfg
        features, width = sizes.vl_self_attention_cfg or flow, network.step_table.weight.shape[1]
        return {
            "vit_hidden": tower.hidden_size,
            "vit_layers": tower.depth,
            "vit_heads": tower.num_heads,
            "vit_inter": tower.intermediate_size,
            "patch_size": tower.patch_size,
            "temporal_patch_size": tower.temporal_patch_size,
            "spatial_merge_size": tower.spatial_merge_size,
            "vit_num_position_embeddings": tower.num_position_embeddings,
            "vit_patch_flat": network.tower.patch_embed.proj.weight[0].numel(),
            "vit_merged_dim": network.tower.merger.hidden_size,
            **{f"deepstack_idx_{n}": tap for n, tap in enumerate(tower.deepstack_visual_indexes)},
            "image_target_size": self._side,
            "lm_hidden": text.hidden_size,
            "lm_layers_used": text.num_hidden_layers,
            "lm_q_heads": text.num_attention_heads,
            "lm_kv_heads": text.num_key_value_heads,
            "lm_head_dim": text.head_dim,
            "lm_inter": text.intermediate_size,
            "lm_rope_theta": float(text.rope_parameters["rope_theta"]),
            "lm_rms_eps": np.float32(text.rms_norm_eps),
            "vocab_size": len(network.table.weight),
            "image_token_index": self.model.vocabulary.id_of("<|image_pad|>"),
            "vlsa_layers": len(network.feature_blocks),
            "vlsa_heads": features.num_attention_heads,
            "vlsa_head_dim": features.attention_head_dim,
            "vlsa_ff_inner": 4 * text.hidden_size,
            "backbone_embedding_dim": text.hidden_size,
            "input_embedding_dim": width,
            "dit_hidden": width,
            "dit_heads": flow.num_attention_heads,
            "dit_head_dim": flow.attention_head_dim,
            "dit_layers": flow.num_layers,
            "dit_interleave": 1,
            "attend_text_every_n_blocks": sizes.attend_text_every_n_blocks,
            "action_horizon": sizes.action_horizon,
            "action_dim": sizes.max_action_dim,
            "max_state_dim": sizes.max_state_dim,
            "num_inference_timesteps": self.model.num_steps,
            "num_timestep_buckets": sizes.num_timestep_buckets,
            "max_seq_len": _LONGEST_PROMPT,
            "max_num_embodiments": 1,
            # Unless it is told a tag, the runtime looks for `libero_sim`.
            "embodiment_id_mapping": json.dumps(
                {self.processor.embodiment.tag: 0, "libero_sim": 0}
            ),
        }

    def computed(self, weights: Weights) -> dict[str, Array]:
        name = f"{self.network.paths['tower']}.patch_embed.proj.weight"
        return {_PATCHES: weights.values(name, torch.float32).flatten(1).numpy()}

    def can_run(self, name: str, width: int, kind: BlockType) -> bool:
        """The flow's attention matrices that share an input are fused as they are loaded."""
        is_fused = _FUSED.fullmatch(self.names.get(name, ""))
        return (kind.name in KEPT or not is_fused) and super().can_run(name, width, kind)

    def files(self) -> dict[str, str]:
        """The runtime scales nothing, so this tells its caller how."""
        embodiment = self.processor.embodiment
        scaling = {
            "embodiment": embodiment.tag,
            "cameras": list(self.processor.cameras),
            "frame_offsets": list(embodiment.frame_offsets),
            "steps": self.processor.chunk,
            "hides_state": embodiment.hides_state,
            "signed_gripper": embodiment.signed_gripper,
            "state": [_described(*span) for span in embodiment.state],
            "action": [_described(*span) for span in embodiment.action],
        }
        return {_SCALING: json.dumps(scaling, indent=1)}

    def pictures(self) -> int:
        return len(self.processor.cameras) * len(self.processor.embodiment.frame_offsets)

    def call(self) -> str:
        framing = self.model.embodiments.framing
        is_any_shape = framing.pads or isinstance(framing.last, tuple)
        shapes = (
            "" if is_any_shape else " Only square cameras give those; others would be distorted."
        )
        return (
            f"Images are {self._side} x {self._side}, resized and cropped as in training.{shapes} "
            "IDS are those of the chat template, with each image's token repeated. The state and "
            f"the actions are both normalised, and relative ones stay so: {_SCALING} has the rules."
        )

    @property
    def _grid(self) -> tuple[int, int]:
        """How many rows and columns of patches a square frame has."""
        size = self.model.embodiments.framing.sizes((256, 256))[-1]
        _, rows, columns = self.model.backbone.images.grid(*size)
        return rows, columns

    @property
    def _side(self) -> int:
        return int(self._grid[0] * self.model.backbone.images.patch)


def _axis(pair: int, sections: Any) -> int:
    """Which of time, row and column turns a pair of a head's values."""
    return pair % 3 if pair < 3 * sections[pair % 3] else 0


def _described(group: Any, columns: slice) -> dict[str, Any]:
    scale, offset = group.units.tolist()
    return {
        "name": group.name,
        "columns": [columns.start, columns.stop],
        "scale": scale,
        "offset": offset,
        "clips_in": group.clips,
        "clips_out": group.clips_out,
        "is_angle": group.is_angle,
        "relative_to": group.origin and [group.origin.start, group.origin.stop],
        "is_pose": group.is_pose,
    }
