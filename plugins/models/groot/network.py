"""GR00T's network: Qwen3-VL's first layers, and the flow from noise to actions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.base.errors import CalibError
from calib.contracts.sample import Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import merged
from calib.nn.flow import FlowNetwork, at_step, padded, waves
from calib.nn.network import Stage, TokenTable
from calib.nn.qwen_vision import Qwen3Network
from calib.nn.tensors import Tensors, places_of, take
from calib.plugins.models.groot.settings import Blocks

if TYPE_CHECKING:
    from calib.plugins.models.groot import Groot

_TIME_WAVES = 128


class GrootNetwork(Qwen3Network, FlowNetwork):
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
            self.mount_tower(model.visual, config["vision_config"])
        if use != "embed":
            layers = min(self._sizes.select_layer, text["num_hidden_layers"])
            self.mount_language(text | {"num_hidden_layers": layers})
            self.language.norm = nn.Identity()  # The head reads the last layer's own output.
            self._mount_head(f"{model.root}action_head")
        self.mount_table()

    def prefill(self, inputs: Tensors) -> Tensors:
        """The keys and values that the flow's blocks read, and all that depends on time alone."""
        hidden, times = self.read(inputs)["hidden"], inputs["times"]
        context = {"hidden": hidden} if self.use == "replay" else {}
        for number, features in self._features_by_block(inputs, hidden).items():
            keys, values = self.flow_blocks[number].attn1.keys_values(features)
            context |= {f"keys.{number}": keys, f"values.{number}": values}
        time = self.time_encoder(TimeEncoder.features(times))
        modulations = [block.norm1(time.to(self.dtype)) for block in self.flow_blocks]
        state = padded(inputs["state"][:, None], self._sizes.max_state_dim)
        half = width_of(self._sizes.diffusion_model_cfg) // 2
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
        final = plain_norm(x[:, 1:].float(), eps=1e-6) * (1 + scale) + shift
        return {"velocity": self.action_decoder(self.proj_out_2(final))}

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if self.lies_in(layer, "feature_blocks"):
            return segments
        if self.lies_in(layer, "time_encoder", "proj_out_1") or layer.endswith(".norm1.linear"):
            return Segment.TIME
        if self.lies_in(layer, "flow_blocks") and stage == "step":
            return segments.new_tensor([Segment.STATE, *[Segment.ACTION] * (x.shape[1] - 1)])
        if self.lies_in(layer, "flow_blocks"):
            number = int(layer.removeprefix(self.paths["flow_blocks"]).split(".")[1])
            if not self._sizes.use_alternate_vl_dit:
                return segments
            return Segment.IMAGE if self._reads_images(number) else Segment.TEXT
        return super().segments_of(layer, x, stage, segments)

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
        reading = range(0, len(self.flow_blocks), 2)
        return {number: images if self._reads_images(number) else text for number in reading}

    def _reads_images(self, block: int) -> bool:
        return bool(block % (2 * self._sizes.attend_text_every_n_blocks))

    def _mount_head(self, root: str) -> None:
        def mount_exact(alias: str, module: nn.Module, path: str | None = None) -> None:
            """The few layers around the state, the actions and the time stay in float32."""
            self.mount(alias, f"{root}.{path or alias}", module, float32=True)

        sizes, hidden = self._sizes, self._sizes.hidden_size
        features, flow = sizes.vl_self_attention_cfg, sizes.diffusion_model_cfg
        width, seen = width_of(flow), sizes.backbone_embedding_dim
        if sizes.use_vlln:
            self.mount("feature_norm", f"{root}.vlln", nn.LayerNorm(seen))
        once = [FeatureBlock(features) for _ in range(features.num_layers)] if features else []
        self._mount_stack("feature_blocks", f"{root}.vl_self_attention", once)
        mount_exact("state_encoder", EmbodiedMLP(sizes.max_state_dim, hidden, width))
        mount_exact("action_encoder", ActionEncoder(sizes.max_action_dim, width))
        if sizes.add_pos_embed:
            stored = self.tensors.shape(f"{root}.position_embedding.weight")[0]
            table = TokenTable(max(stored, sizes.action_horizon), width)
            mount_exact("step_table", table, "position_embedding")
        path = "model.timestep_encoder.timestep_embedder"
        mount_exact("time_encoder", TimeEncoder(width), path)
        blocks = [FlowBlock(flow, None if n % 2 else seen) for n in range(flow.num_layers)]
        self._mount_stack("flow_blocks", f"{root}.model", blocks)
        mount_exact("proj_out_1", nn.Linear(width, 2 * width), "model.proj_out_1")
        mount_exact("proj_out_2", nn.Linear(width, hidden), "model.proj_out_2")
        mount_exact("action_decoder", EmbodiedMLP(hidden, hidden, sizes.max_action_dim))

    def _mount_stack(self, alias: str, owner: str, blocks: Sequence[nn.Module]) -> None:
        """Refuse a configuration that names too few blocks, which would otherwise load and run."""
        path, checkpoint = f"{owner}.transformer_blocks", self.tensors.checkpoint
        if checkpoint.names_under(f"{path}.{len(blocks)}"):
            raise CalibError(
                f"{checkpoint.label} has more than the {len(blocks)} blocks in {owner} that its "
                "configuration names. Restore its config.json, or check model.base_model."
            )
        self.mount(alias, path, nn.ModuleList(blocks))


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
