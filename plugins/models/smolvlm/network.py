"""SmolVLM's weights at work: its embeddings, and its Llama."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Decoder, Rows, llama_config
from calib.nn.network import SIGNAL_ROWS, Embedded, Network, by_sample, last_rows
from calib.nn.smol_vision import mount_smol_vision, smol_image_rows

if TYPE_CHECKING:
    from calib.plugins.models.smolvlm import SmolVLM


class SmolVLMNetwork(Network):
    def __init__(self, model: "SmolVLM", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._mean, self._std = (model.images[key] for key in ("image_mean", "image_std"))
        if use != "replay":
            mount_smol_vision(self, "model.", model.config)
        if use != "embed":
            config = llama_config(model.config["text_config"])
            self.mount("language", self.tensors.language, Decoder("llama", config))
            self.mount_lm_head()
        self.mount_table()

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        pixels = self.on_device(np.stack([p for inputs in batch for p in inputs.pictures])) / 255
        pixels = (pixels - pixels.new_tensor(self._mean)) / pixels.new_tensor(self._std)
        images = smol_image_rows(self, pixels.permute(0, 3, 1, 2).contiguous())
        return [
            {"inputs_embeds": self.assemble(sample, {Segment.IMAGE: own})}
            for sample, own in by_sample(images, batch)
        ]

    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        """Logits at the prompt's last row, and at each row of the answer if it was appended."""
        counts = [1 + len(sample.get("answer_ids", ())) for sample in samples]
        read = [one.hidden[-count:] for one, count in zip(sequences, counts, strict=True)]
        predictions = []
        for one, logits in zip(sequences, self.lm_head(torch.cat(read)).split(counts), strict=True):
            rows = last_rows(len(logits), len(one.hidden))
            signal = last_rows(SIGNAL_ROWS, rows.start + 1)
            predictions.append(Prediction(one.hidden, rows, signal, logits))
        return predictions
