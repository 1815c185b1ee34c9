"""SmolVLA, pi0 and pi0.5: a SigLIP tower, a language model, and an action expert beside it."""

from copy import deepcopy
from typing import ClassVar

import numpy as np
import torch

from calib.contracts.episodes import Signal
from calib.files.arrays import Array
from calib.plugins.targets.vla_cpp.architecture import (
    POSITIONS,
    Architecture,
    Key,
    decoder_names,
    siglip_names,
    with_biases,
)
from calib.plugins.targets.weights import Weights
from calib.policy.weights import fill
from calib.processing.normalization import Normalizer

_EPS = 1e-8  # The runtime adds it to every deviation.
_SMOLVLM_TOKENS = 49280
_PALIGEMMA_SIDE = 224


class FlowArchitecture(Architecture):
    projections: ClassVar[tuple[str, ...]] = (
        *("state_proj", "action_in_proj", "action_out_proj"),
        *("action_time_mlp_in", "action_time_mlp_out"),
    )
    timed_expert: ClassVar[bool] = False

    def check(self) -> None:
        if any(self.processor.robot.relative):
            self.refuse("it would return relative actions as if they were absolute")
        network = self.network
        if len(network.expert.layers) != len(network.language.layers):
            self.refuse("it needs as many layers in the expert as in the language model")
        self.require("tower's activation", network.tower.config.hidden_act, "gelu_pytorch_tanh")
        mode, scales_state = self.normalizer("state").mode, "state_proj" in self.projections
        if scales_state and mode != "MEAN_STD" and not self.units("state")[0].all():
            self.refuse(f"it cannot scale by {mode} a value of the state whose range is empty")

    def tensor_names(self) -> dict[str, str]:
        paths, layers = self.network.paths, len(self.network.language.layers)
        return {
            **siglip_names(paths["tower"], self.network.tower.config.num_hidden_layers),
            **decoder_names(paths["language"], "vlm", layers),
            **decoder_names(paths["expert"], "aex", layers, timed=self.timed_expert),
            **with_biases({paths[name]: name for name in self.projections}),
        }

    def keys(self) -> dict[str, Key]:
        network, processor, config = self.network, self.processor, self.model.config
        text, expert, tower = network.language.config, network.expert.config, network.tower.config
        return {
            "hidden": text.hidden_size,
            "intermediate": text.intermediate_size,
            "n_q_heads": text.num_attention_heads,
            "n_kv_heads": text.num_key_value_heads,
            "head_dim": text.head_dim,
            "n_layers": text.num_hidden_layers,
            "vocab_size": len(network.table.weight),
            "expert_h": expert.hidden_size,
            "expert_inter": expert.intermediate_size,
            "chunk_size": processor.chunk,
            "num_steps": self.model.num_steps,
            "max_state_dim": processor.padded_widths[0],
            "max_action_dim": processor.padded_widths[1],
            "real_state_dim": processor.state_width,
            "real_action_dim": processor.action_width,
            "tokenizer_max_length": self.model.files.prompt_length,
            "min_period": float(config.get("min_period", 0.004)),
            "max_period": float(config.get("max_period", 4.0)),
            "norm_eps": np.float32(_EPS),
            "vit_hidden": tower.hidden_size,
            "vit_layers": tower.num_hidden_layers,
            "vit_heads": tower.num_attention_heads,
            "patch_size": tower.patch_size,
            "vit_ln_eps": np.float32(tower.layer_norm_eps),
        }

    def computed(self, weights: Weights) -> dict[str, Array]:
        """Each of LeRobot's modes scales and shifts, so each can be told as mean and deviation."""
        state, (deviation, mean) = self.normalizer("state"), self.units("state")
        if state.mode == "MEAN_STD":
            deviation = deviation + (state.eps - _EPS)
        action_std, action_mean = self.units("action")
        return {
            "state_mean": mean,
            "state_std": deviation,
            "action_mean": action_mean,
            "action_std": action_std,
        }

    def normalizer(self, signal: Signal) -> Normalizer:
        """The normalizer of the state that goes in, or of the actions that come out."""
        robot = self.processor.robot
        found: Normalizer = (signal == "action" and robot.unnormalizer) or robot.normalizers[signal]
        return found

    def units(self, signal: Signal) -> Array:
        return self.normalizer(signal).units(self.processor.robot.width(signal))


class SmolVLA(FlowArchitecture):
    name = "smolvla"

    def check(self) -> None:
        super().check()
        if self.model.config.get("add_image_special_tokens"):
            self.refuse("it ignores add_image_special_tokens")
        text, (width, height) = self.network.language.config, self._picture
        self.require("language model's rms_norm_eps", text.rms_norm_eps, 1e-5)
        self.require("language model's activation", text.hidden_act, "silu")
        cell = self.network.tower.config.patch_size * self._shuffle
        if width != height or width % cell:
            self.refuse(
                f"it takes only squares whose side is a multiple of {cell}, and "
                f"resize_imgs_with_padding is {width} by {height}"
            )
        self.require("attention_mode", self.model.config["attention_mode"], "cross_attn")
        if min(self._self_attention_every, text.num_hidden_layers) < 2:  # vla.cpp would abort.
            self.refuse(
                "its expert needs layers of both self-attention and cross-attention, and "
                f"self_attn_every_n_layers is {self._self_attention_every}"
            )

    def tensor_names(self) -> dict[str, str]:
        connector = f"{self.network.paths['connector']}.modality_projection.proj.weight"
        return super().tensor_names() | {connector: "mm.fc.weight"}

    def keys(self) -> dict[str, Key]:
        tower, side = self.network.tower.config, self._picture[0]
        return super().keys() | {
            "self_attn_every_n_layers": self._self_attention_every,
            "expert_width_multiplier": self.network.expert.config.hidden_size / self.model.width,
            "vit_inter": tower.intermediate_size,
            "image_size": side,
            "vit_pixel_shuffle": self._shuffle,
            "n_img_tokens": (side // tower.patch_size // self._shuffle) ** 2,
        }

    def computed(self, weights: Weights) -> dict[str, Array]:
        return super().computed(weights) | {POSITIONS: self._positions(weights)}

    def version(self, is_quantized: bool) -> str:
        is_stock = len(self.network.table.weight) == _SMOLVLM_TOKENS
        return "0.3.0" if is_stock and not is_quantized else "0.4.0"

    def call(self) -> str:
        side = self._picture[0]
        return (
            f"Images are {side} x {side}, padded with black at the left and top. IDS are those of "
            "the task and a newline. The state is raw, and so are the actions."
        )

    @property
    def _picture(self) -> tuple[int, int]:
        width, height = self.model.config["resize_imgs_with_padding"]
        return width, height

    @property
    def _shuffle(self) -> int:
        return int(self.model.backbone["scale_factor"])

    @property
    def _self_attention_every(self) -> int:
        return int(self.model.config.get("self_attn_every_n_layers", 2))

    @torch.no_grad()
    def _positions(self, weights: Weights) -> Array:
        """Each patch's position embedding. The runtime takes them in order, while SmolVLM picks
        them from a larger table. So SmolVLM's own module is run on an image of zeros."""
        embeddings, side = deepcopy(self.network.tower.embeddings), self._picture[0]
        path, grid = f"{self.network.paths['tower']}.embeddings", side // embeddings.patch_size
        fill(embeddings, lambda name: weights.values(f"{path}.{name}", torch.float32))
        embeddings.patch_embedding.bias.zero_()
        every_patch = torch.ones(1, grid, grid, dtype=torch.bool)
        return np.asarray(embeddings(torch.zeros(1, 3, side, side), every_patch)[0])


class Pi0(FlowArchitecture):
    name = "pi0"
    towers_mlps = ("vit.blk.",)

    def check(self) -> None:
        if self.model.variant == "openpi":
            self.refuse("it follows neither openpi's prompt nor its robots' transforms")
        super().check()
        self.require("image size", list(self.processor.image_size), [_PALIGEMMA_SIDE] * 2)

    def tensor_names(self) -> dict[str, str]:
        return super().tensor_names() | with_biases({self.network.paths["projector"]: "mm.proj"})

    def keys(self) -> dict[str, Key]:
        text = self.network.language.config
        return super().keys() | {
            "rope_theta": float(text.rope_parameters["rope_theta"]),
            "rms_norm_eps": np.float32(text.rms_norm_eps),
            "image_size": _PALIGEMMA_SIDE,
            "n_img_tokens": (_PALIGEMMA_SIDE // self.network.tower.config.patch_size) ** 2,
        }

    def version(self, is_quantized: bool) -> str:
        """0.3.0 wrongly divides the image tokens by the root of their width, with no error."""
        return "0.4.0"

    def call(self) -> str:
        return (
            "0.3.0 runs the file too, but scales its images wrongly. "
            f"Images are {_PALIGEMMA_SIDE} x {_PALIGEMMA_SIDE}, centred when they are padded. IDS "
            "are those of BOS, the task and a newline. The state is raw, and so are the actions."
        )


class Pi05(Pi0):
    name = "pi05"
    projections = ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out")
    timed_expert = True

    def keys(self) -> dict[str, Key]:
        by_deviation = self.normalizer("action").mode == "MEAN_STD"
        return super().keys() | {"norm_mode": "mean_std" if by_deviation else "quantiles"}

    def version(self, is_quantized: bool) -> str:
        return "0.3.0"

    def computed(self, weights: Weights) -> dict[str, Array]:
        """Adds the values that -1 and 1 stand for, whichever mode of scaling gave them."""
        found = super().computed(weights)
        for signal in self.processor.robot.normalizers:
            scale, offset = self.units(signal)
            found |= {f"{signal}_q01": offset - scale, f"{signal}_q99": offset + scale}
        return found

    def call(self) -> str:
        is_old = self.model.is_of_lerobot_0_4
        return (
            f"Images are {_PALIGEMMA_SIDE} x {_PALIGEMMA_SIDE}, centred when they are padded. IDS "
            f"are those of LeRobot{' 0.4' if is_old else ''}'s prompt, which spells out the state "
            "as scaled by the file's state_q01 and state_q99; --state is ignored. Actions are raw."
        )
