"""SmolVLM's network: its vision tower and its Llama."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Decoder, llama_config
from calib.nn.network import SIGNAL_ROWS, Network, first_token, last_rows, next_token
from calib.nn.smol_vision import embed_smol_images, mount_smol_vision
from calib.nn.tensors import Tensors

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

    def embed(self, inputs: Tensors) -> Tensors:
        pixels = inputs["pictures"] / 255
        pixels = (pixels - pixels.new_tensor(self._mean)) / pixels.new_tensor(self._std)
        images = embed_smol_images(self, pixels.permute(0, 1, 4, 2, 3).contiguous())
        return {"inputs_embeds": self.assemble(inputs, {Segment.IMAGE: images})}

    def prefill(self, inputs: Tensors) -> Tensors:
        """Logits at the prompt's last token, and at each of the answer's if that was appended."""
        answered = inputs["answer_ids"].shape[1] if "answer_ids" in inputs else 0
        read = self.read(inputs, cache=True)
        logits = self.lm_head(read["hidden"][:, -1 - answered :])
        decoding = first_token(inputs, read, logits[:, -1])
        return decoding | {"hidden": read["hidden"], "logits": logits}

    def step(self, context: Tensors) -> Tensors:
        return next_token(self, context)

    def compared_tokens(self, sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        read = last_rows(1 + len(sample.get("answer_ids", ())), len(sample["inputs_embeds"]))
        return read, last_rows(SIGNAL_ROWS, read.start + 1)
