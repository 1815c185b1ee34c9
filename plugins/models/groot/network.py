"""GR00T's weights at work: Qwen3-VL's first layers, and the flow from noise to actions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.processor import Size
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.files.arrays import Array
from calib.nn.decoder import Rows
from calib.nn.network import SIGNAL_ROWS, Embedded, Network, TokenTable, last_rows
from calib.nn.qwen_vision import mount_qwen3_language, mount_qwen3_tower, qwen3_rows, resized
from calib.plugins.models.groot import head
from calib.plugins.models.groot.head import Joined
from calib.processing.robot import padded

if TYPE_CHECKING:
    from calib.plugins.models.groot import Groot


class GrootNetwork(Network):
    feature_norm: nn.LayerNorm
    feature_blocks: nn.ModuleList
    state_encoder: head.EmbodiedMLP
    action_encoder: head.ActionEncoder
    step_table: TokenTable
    time_encoder: head.TimeEncoder
    flow_blocks: nn.ModuleList
    proj_out_1: nn.Linear
    proj_out_2: nn.Linear
    action_decoder: head.EmbodiedMLP

    def __init__(self, model: "Groot", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._sizes, self._images = model.sizes, model.backbone.images
        self._framing, config = model.embodiments.framing, model.backbone.config
        text = config["text_config"]
        if text["hidden_size"] != model.width:
            raise CalibError(
                f"{model.checkpoint.label} reads rows of {model.width} values, and "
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

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        framed = [replace(i, pictures=list(map(self.framed, i.pictures))) for i in batch]
        return qwen3_rows(self, framed, self._images)

    def framed(self, picture: Array) -> Array:
        """The rest of what `GrootProcessor.picture` does."""
        framing = self._framing

        def resize(frame: Array, size: Size) -> Array:
            return resized(frame, *size, framing.filter).permute(1, 2, 0).numpy()

        return picture if framing.filter == "area" else framing.apply(picture, resize)

    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        """Time runs from noise at 0 to actions at 1, the other way than in `FlowNetwork`."""
        sizes, steps = self._sizes, self._sizes.num_inference_timesteps
        seen = self._seen_by_blocks(samples, [one.hidden for one in sequences])
        states = padded(np.stack([sample["state"] for sample in samples]), sizes.max_state_dim)
        state_rows = self.state_encoder(self.on_device(states[:, None]))
        noisy = self.on_device(np.stack([sample["noise"] for sample in samples]))
        for step in range(steps):
            bucket = int(step / steps * sizes.num_timestep_buckets)
            noisy = noisy + self._velocity(state_rows, noisy, bucket, seen) / steps
        return [
            Prediction(
                one.hidden,
                range(len(one.hidden)),
                last_rows(SIGNAL_ROWS, len(one.hidden)),
                actions=chunk[: sample["action_units"].shape[1]],
            )
            for sample, one, chunk in zip(samples, sequences, noisy, strict=True)
        ]

    def _seen_by_blocks(
        self, samples: Sequence[Sample], hidden: list[Tensor]
    ) -> list[Joined | None]:
        """Every other block of the flow reads features: by turns the text's and the images'."""
        sizes, counts, features = self._sizes, list(map(len, hidden)), torch.cat(hidden)
        features = self.feature_norm(features) if sizes.use_vlln else features
        for block in self.feature_blocks:
            features = block(features, counts)
        text = images = Joined(features, counts)
        if sizes.use_alternate_vl_dit:
            is_image = [sample["segments"] == Segment.IMAGE for sample in samples]
            images, text = (
                Joined(features[np.concatenate(masks)], [int(mask.sum()) for mask in masks])
                for masks in (is_image, [~mask for mask in is_image])
            )
        period, numbers = 2 * sizes.attend_text_every_n_blocks, range(len(self.flow_blocks))
        return [None if n % 2 else images if n % period else text for n in numbers]

    def _velocity(
        self, state_rows: Tensor, noisy: Tensor, bucket: int, seen: Sequence[Joined | None]
    ) -> Tensor:
        rows = self.action_encoder(noisy, bucket)
        if self._sizes.add_pos_embed:
            rows = rows + self.step_table.weight[: rows.shape[1]]
        rows = torch.cat([state_rows, rows], dim=1)
        time = self.time_encoder(self.time_encoder.inputs(bucket).to(noisy))
        x, counts = rows.flatten(0, 1).to(self.dtype), [rows.shape[1]] * len(rows)
        for block, features in zip(self.flow_blocks, seen, strict=True):
            x = block(x, counts, time.to(self.dtype), features)
        shift, scale = self.proj_out_1(time).chunk(2, dim=1)
        final = head.plain_norm(x.view(rows.shape)[:, 1:].float(), eps=1e-6) * (1 + scale) + shift
        return torch.as_tensor(self.action_decoder(self.proj_out_2(final)))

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
        """Too few blocks would load without complaint."""
        path, checkpoint = f"{owner}.transformer_blocks", self.tensors.checkpoint
        if checkpoint.names_under(f"{path}.{len(blocks)}"):
            raise CalibError(
                f"{checkpoint.label} has more than the {len(blocks)} blocks in {owner} that its "
                "configuration names. Restore its config.json, or check model.base_model."
            )
        self.mount(alias, path, nn.ModuleList(blocks))
