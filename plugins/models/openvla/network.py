"""OpenVLA's weights at work: two towers, a Llama, and actions from OFT's head or from tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import TensorIndex, Use
from calib.files.arrays import Array
from calib.nn.decoder import Decoder, Rows, llama_config
from calib.nn.kernels import gelu_of
from calib.nn.network import SIGNAL_ROWS, Embedded, Network, by_sample, last_rows
from calib.plugins.models.openvla.scaling import decode
from calib.plugins.models.openvla.tower import Tower

if TYPE_CHECKING:
    from calib.plugins.models.openvla import OpenVLA

_ORIGINAL_CHUNK = (8, 7)  # For a bare .bin that came without its targets.


class OpenVLANetwork(Network):
    dino: Tower
    siglip: Tower
    projector: "Projector"
    proprio_projector: "Projector"
    regressor: "Regressor"

    def __init__(self, model: "OpenVLA", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._model, tensors = model, self.tensors
        self.keeps_cache = not model.is_oft and use != "calibrate"
        if use != "replay":
            for alias, name in (("dino", "featurizer"), ("siglip", "fused_featurizer")):
                path = f"vision_backbone.{name}"
                self.mount(alias, path, Tower(tensors, path, is_dino=alias == "dino"))
            self.mount("projector", "projector", Projector(tensors, "projector", layers=3))
        if use != "replay" and model.uses_proprio:
            self._mount_proprio_projector()
        if use != "embed":
            config = llama_config(model.config["text_config"])
            self.mount("language", tensors.language, Decoder("llama", config))
            if model.is_oft and model.has_head:
                self.mount("regressor", "action_head.model", Regressor(tensors))
            else:
                self.mount_lm_head()
        self.mount_table()

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        images = self.image_rows(np.stack([p for inputs in batch for p in inputs.pictures]))
        embedded: list[Embedded] = []
        for sample, own in by_sample(images, batch):
            others = {Segment.IMAGE: own}
            if Segment.STATE in sample["segments"]:
                state = self.on_device(sample["proprio"][None]).to(self.dtype)
                others[Segment.STATE] = self.proprio_projector(state)
            embedded.append({"inputs_embeds": self.assemble(sample, others)})
        return embedded

    def image_rows(self, pictures: Array) -> Tensor:
        """uint8 [images, 224, 224, 3] to [images, 256, width]."""
        pixels = self.on_device(pictures).permute(0, 3, 1, 2) / 255
        scales = (
            self.on_device(v)[..., None, None]
            for v in (self._model.pixel_mean, self._model.pixel_std)
        )
        features = [
            tower(((pixels - mean) / std).to(self.dtype))
            for tower, mean, std in zip((self.dino, self.siglip), *scales, strict=True)
        ]
        return torch.as_tensor(self.projector(torch.cat(features, dim=2)))

    def is_token(self, sample: Sample) -> Array:
        """OFT's action rows stay zero."""
        kinds = [Segment.TEXT] if self._model.is_oft else [Segment.TEXT, Segment.ACTION]
        return np.isin(sample["segments"], kinds)

    def token_rows(self, sample: Sample) -> Tensor:
        has_id = np.isin(sample["segments"], [Segment.TEXT, Segment.ACTION])
        return self.look_up(sample["input_ids"][self.is_token(sample)[has_id]])

    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        shape = samples[0]["actions"].shape if "actions" in samples[0] else _ORIGINAL_CHUNK
        # Each action is read from the row before its own, and the last row is EOS.
        places = [last_rows(shape[0] * shape[1], len(one.hidden) - 2) for one in sequences]
        read = torch.stack(
            [one.hidden[r.start : r.stop] for one, r in zip(sequences, places, strict=True)]
        )
        logits = None
        if "regressor" in self.paths:
            chunks = self.regressor(read.reshape(len(read), shape[0], -1))
        else:
            logits, ids = self._tokens(read, sequences, places)
            chunks = torch.from_numpy(decode(ids.cpu().numpy())).reshape(-1, *shape)
        predictions = []
        for n, (one, rows) in enumerate(zip(sequences, places, strict=True)):
            # Real action tokens differ between frames, so only earlier rows isolate the image.
            signal = rows if self._model.is_oft else last_rows(SIGNAL_ROWS, rows.start + 1)
            own = None if logits is None else logits[n]
            predictions.append(Prediction(one.hidden, rows, signal, own, chunks[n]))
        return predictions

    def _tokens(
        self, read: Tensor, sequences: Sequence[Rows], places: Sequence[range]
    ) -> tuple[Tensor, Tensor]:
        """Logits, and the ids chosen. Replayed, the logits follow the recorded tokens, so that two
        models' can be compared, while the ids follow the model's own."""
        if not self.keeps_cache:
            logits = self.lm_head(read)
            return logits, logits.argmax(dim=2)
        prompts = [one.before(rows.start + 1) for one, rows in zip(sequences, places, strict=True)]
        decoded = self.generate(prompts, read[:, 0], read.shape[1])
        return self.lm_head(read) if self.use == "replay" else decoded, decoded.argmax(dim=2)

    def _mount_proprio_projector(self) -> None:
        path, given = "proprio_projector", self._model.state_width
        takes = self.tensors.shape(f"{path}.fc1.weight")[1]
        if given not in (None, takes):
            raise CalibError(
                f"The state has {given} values, and the checkpoint's {path} takes {takes}. "
                "Name the right keys with dataset.state=[KEY,…], or leave the row out with "
                "model.proprio=false."
            )
        self.mount(path, path, Projector(self.tensors, path, layers=2))


class Projector(nn.Module):
    """`fc1`, `fc2` and so on, with a GELU between each two."""

    def __init__(self, tensors: TensorIndex, path: str, layers: int) -> None:
        super().__init__()
        for name in (f"fc{number + 1}" for number in range(layers)):
            outputs, inputs = tensors.shape(f"{path}.{name}.weight")
            self.add_module(name, nn.Linear(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.children()
        for linear in hidden:
            x = gelu_of(linear, x)
        return torch.as_tensor(last(x))


class Regressor(nn.Module):
    """OFT's L1 head: the states of one step's action rows, side by side, to that step's action."""

    def __init__(self, tensors: TensorIndex) -> None:
        super().__init__()
        width, inputs = tensors.shape("action_head.model.fc1.weight")
        self.layer_norm1, self.fc1 = nn.LayerNorm(inputs), nn.Linear(inputs, width)
        self.mlp_resnet_blocks = nn.ModuleList(ResidualBlock(width) for _ in range(2))
        self.layer_norm2, self.fc2 = nn.LayerNorm(width), nn.Linear(width, inputs // width)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.layer_norm1.normalized_shape:
            raise CalibError(
                "The action head is for another action width than the statistics are. "
                "Use the head and the statistics of one training run."
            )
        x = self.fc1(self.layer_norm1(x)).relu()
        for block in self.mlp_resnet_blocks:
            x = block(x)
        return torch.as_tensor(self.fc2(self.layer_norm2(x)))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(x + self.ffn(x))
