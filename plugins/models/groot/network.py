"""GR00T's network: Qwen3-VL's first layers, and the flow from noise to actions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.sample import Segment
from calib.contracts.tensor_index import Use
from calib.nn.flow import FlowNetwork, at_step, padded, waves
from calib.nn.network import TokenTable
from calib.nn.qwen_vision import mount_qwen3_language, mount_qwen3_tower, qwen3_embed
from calib.nn.tensors import Tensors, places_of, take
from calib.plugins.models.groot import head

if TYPE_CHECKING:
    from calib.plugins.models.groot import Groot


class GrootNetwork(FlowNetwork):
    def __init__(self, model: "Groot", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._sizes, config = model.sizes, model.backbone.config
        text = config["text_config"]
        if text["hidden_size"] != model.width:
            raise CalibError(
                f"{model.checkpoint.label} reads tokens of width {model.width}, and "
                f"{model.base.label} gives {text['hidden_size']}. Check model.base."
            )
        if use != "replay":
            mount_qwen3_tower(self, model.visual, config["vision_config"])
        if use != "embed":
            layers = min(self._sizes.select_layer, text["num_hidden_layers"])
            mount_qwen3_language(self, text | {"num_hidden_layers": layers})
            self.language.norm = nn.Identity()  # The head reads the last layer's own output.
            self._mount_head(f"{model.root}action_head")
        self.mount_table()

    def embed(self, inputs: Tensors) -> Tensors:
        return qwen3_embed(self, inputs)

    def prefill(self, inputs: Tensors) -> Tensors:
        """The keys and values that the flow's blocks read, and all that depends on time alone."""
        hidden, times = self.read(inputs)["hidden"], inputs["times"]
        context = {"hidden": hidden} if self.use == "replay" else {}
        for number, features in self._features_by_block(inputs, hidden).items():
            keys, values = self.flow_blocks[number].attn1.keys_values(features)
            context |= {f"keys.{number}": keys, f"values.{number}": values}
        time = self.time_encoder(head.TimeEncoder.features(times))
        modulations = [block.norm1(time.to(self.dtype)) for block in self.flow_blocks]
        state = padded(inputs["state"][:, None], self._sizes.max_state_dim)
        half = head.width_of(self._sizes.diffusion_model_cfg) // 2
        return context | {
            "state": self.state_encoder(state),
            "time": torch.cat(waves(times, half, half), dim=1),
            "modulations": torch.stack(modulations, dim=1),
            "final_modulation": self.proj_out_1(time),
        }

    def step(self, context: Tensors) -> Tensors:
        x = self.action_encoder(context["actions"], at_step(context, "time"))
        if self._sizes.add_pos_embed:
            x = x + self.step_table.weight[: x.shape[1]]
        x = torch.cat([context["state"], x], dim=1).to(self.dtype)
        modulations = at_step(context, "modulations")[0]
        for n, block in enumerate(self.flow_blocks):
            x = block(x, modulations[n], context.get(f"keys.{n}"), context.get(f"values.{n}"))
        shift, scale = at_step(context, "final_modulation").chunk(2, dim=1)
        final = head.plain_norm(x[:, 1:].float(), eps=1e-6) * (1 + scale) + shift
        return {"velocity": self.action_decoder(self.proj_out_2(final))}

    def _features_by_block(self, inputs: Tensors, hidden: Tensor) -> dict[int, Tensor]:
        """Every other block of the flow reads features: by turns the text's and the images'."""
        sizes = self._sizes
        text = images = self.feature_norm(hidden) if sizes.use_vlln else hidden
        for block in self.feature_blocks:
            text = images = block(text)
        if sizes.use_alternate_vl_dit:
            is_image, count = inputs["segments"] == Segment.IMAGE, inputs["deepstack"].shape[2]
            images = take(images, places_of(is_image, count))
            text = take(text, places_of(~is_image, hidden.shape[1] - count))
        period = 2 * sizes.attend_text_every_n_blocks
        return {n: images if n % period else text for n in range(0, len(self.flow_blocks), 2)}

    def _mount_head(self, root: str) -> None:
        def mount_exact(alias: str, module: nn.Module, path: str | None = None) -> None:
            """The few layers around the state, the actions and the time stay in float32."""
            self.mount(alias, f"{root}.{path or alias}", module, float32=True)

        sizes, hidden = self._sizes, self._sizes.hidden_size
        features, flow = sizes.vl_self_attention_cfg, sizes.diffusion_model_cfg
        width, seen = head.width_of(flow), sizes.backbone_embedding_dim
        if sizes.use_vlln:
            self.mount("feature_norm", f"{root}.vlln", nn.LayerNorm(seen))
        once = [head.FeatureBlock(features) for _ in range(features.num_layers)] if features else []
        self._mount_stack("feature_blocks", f"{root}.vl_self_attention", once)
        mount_exact("state_encoder", head.EmbodiedMLP(sizes.max_state_dim, hidden, width))
        mount_exact("action_encoder", head.ActionEncoder(sizes.max_action_dim, width))
        if sizes.add_pos_embed:
            stored = self.tensors.shape(f"{root}.position_embedding.weight")[0]
            table = TokenTable(max(stored, sizes.action_horizon), width)
            mount_exact("step_table", table, "position_embedding")
        path = "model.timestep_encoder.timestep_embedder"
        mount_exact("time_encoder", head.TimeEncoder(width), path)
        blocks = [head.FlowBlock(flow, None if n % 2 else seen) for n in range(flow.num_layers)]
        self._mount_stack("flow_blocks", f"{root}.model", blocks)
        mount_exact("proj_out_1", nn.Linear(width, 2 * width), "model.proj_out_1")
        mount_exact("proj_out_2", nn.Linear(width, hidden), "model.proj_out_2")
        mount_exact("action_decoder", head.EmbodiedMLP(hidden, hidden, sizes.max_action_dim))

    def _mount_stack(self, alias: str, owner: str, blocks: Sequence[nn.Module]) -> None:
        """Refuse a configuration that names too few blocks, which would otherwise load and run."""
        path, checkpoint = f"{owner}.transformer_blocks", self.tensors.checkpoint
        if checkpoint.names_under(f"{path}.{len(blocks)}"):
            raise CalibError(
                f"{checkpoint.label} has more than the {len(blocks)} blocks in {owner} that its "
                "configuration names. Restore its config.json, or check model.base_model."
            )
        self.mount(alias, path, nn.ModuleList(blocks))
