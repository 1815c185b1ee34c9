"""RynnValue's network: a Qwen3-VL, and the heads that turn its value tokens into seconds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from calib.base.errors import CalibError
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import TensorIndex, Use
from calib.nn.network import Stage
from calib.nn.qwen_vision import Qwen3Network
from calib.nn.tensors import Tensors, places_of, take
from calib.plugins.models.rynnvalue import VALUE

if TYPE_CHECKING:
    from calib.plugins.models.rynnvalue import RynnValue


class RynnValueNetwork(Qwen3Network):
    def __init__(self, model: "RynnValue", use: Use) -> None:
        super().__init__(model.tensors, use)
        config = model.config
        self._value_id = model.vocabulary.id_of(VALUE)
        self._repeat: int = config.get("value_token_repeat", 1)
        if use != "replay":
            self.mount_tower("model.visual", config["vision_config"])
        if use != "embed":
            self.mount_language(config["text_config"])
            paths = (f"value_heads.{index}" for index in range(config.get("num_value_heads", 1)))
            heads = nn.ModuleList(ValueHead(self.tensors, path, config, "value") for path in paths)
            self.mount("value_heads", "value_heads", heads, float32=True)
        self.mount_table()

    def prefill(self, inputs: Tensors) -> Tensors:
        """`slots` has a row for each frame: the states of its value tokens, side by side."""
        hidden, frames = self.read(inputs)["hidden"], inputs["image_grid_thw"].shape[1]
        places = places_of(inputs["input_ids"] == self._value_id, frames * self._repeat)
        slots = take(hidden, places).unflatten(1, (frames, self._repeat)).flatten(2)
        return {"hidden": hidden, "slots": slots.float()}

    def step(self, context: Tensors) -> Tensors:
        values = [head(context["slots"]) for head in self.value_heads]
        return {"values": torch.stack(values).mean(dim=0)}

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if stage == "step":
            return Segment.VALUE
        return super().segments_of(layer, x, stage, segments)

    def compared_tokens(self, sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        places = np.flatnonzero(sample["input_ids"] == self._value_id).tolist()
        return places, places[-self._repeat :]


class ValueHead(nn.Module):
    """Turns the joined hidden states of a frame's value tokens into seconds."""

    centres: Tensor

    def __init__(self, tensors: TensorIndex, path: str, config: dict[str, Any], kind: str) -> None:
        super().__init__()
        head, bins = (config.get(f"{kind}_{part}_config") or {} for part in ("head", "tokenizer"))
        if head.get("head_type") == "linear":
            count, inputs = tensors.shape(f"{path}.proj.weight")
            self.proj: nn.Module = nn.Linear(inputs, count)
        elif head.get("head_type") == "bro":
            count = tensors.shape(f"{path}.proj.final_layer.weight")[0]
            width, inputs = tensors.shape(f"{path}.proj.input_layer.weight")
            self.proj = ResidualMLP(width, inputs, count, head)
        else:
            raise CalibError(
                f"{tensors.checkpoint.label} has no `linear` or `bro` {kind}_head_config, and "
                "other readouts are not supported. Use a checkpoint with one of those."
            )
        self._is_symlog = bins["support_transform"] == "symlog"
        self.register_buffer("centres", _centres(bins, count), persistent=False)

    def forward(self, slots: Tensor) -> Tensor:
        mean: Tensor = self.proj(slots).softmax(dim=-1) @ self.centres
        return mean.sign() * mean.abs().expm1() if self._is_symlog else mean


def _centres(bins: dict[str, Any], count: int) -> Tensor:
    transform = bins["support_transform"]
    if transform == "quantile" and len(bins.get("bin_edges") or ()) == count + 1:
        edges = torch.tensor(bins["bin_edges"], dtype=torch.float32)
        return (edges[1:] + edges[:-1]) / 2
    if transform not in ("linear", "symlog"):
        raise CalibError(
            f"The checkpoint's bins have support_transform={transform}. That must be linear, "
            f"symlog, or quantile with {count + 1} bin_edges in config.json. Add the edges there."
        )
    ends = torch.tensor([bins["min_value"], bins["max_value"]], dtype=torch.float32)
    low, high = (ends.sign() * ends.abs().log1p() if transform == "symlog" else ends).tolist()
    return torch.linspace(low, high, count)


class ResidualMLP(nn.Module):
    """Upstream's `bro` head."""

    def __init__(self, width: int, inputs: int, outputs: int, head: dict[str, Any]) -> None:
        super().__init__()
        self.activation = ACT2FN[head.get("activation", "relu")]
        self.input_layer, self.input_norm = nn.Linear(inputs, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            ValueBlock(width, self.activation) for _ in range(head["depth"])
        )
        self.final_layer = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.input_norm(self.input_layer(x)))
        for block in self.blocks:
            x = block(x)
        return torch.as_tensor(self.final_layer(x))


class ValueBlock(nn.Module):
    def __init__(self, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation
        self.fc1, self.ln1 = nn.Linear(width, width), nn.LayerNorm(width)
        self.fc2, self.ln2 = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(x + self.ln2(self.fc2(self.activation(self.ln1(self.fc1(x))))))
