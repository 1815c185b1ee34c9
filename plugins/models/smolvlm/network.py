"""SmolVLM's weights at work: its embeddings, and its Llama."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

import numpy as np
import torch

from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.plugins.models.common import decoder
from calib.plugins.models.common.decoder import Decoder, DecoderFiles, KeyValues, Pass, last_rows
from calib.plugins.models.common.smol_vision import SmolVision
from calib.plugins.models.common.weights import Weights, to_numpy, to_torch

if TYPE_CHECKING:
    from calib.plugins.models.smolvlm import SmolVLM

ANSWER_TOKENS = 7


class SmolVLMEmbedder:
    def __init__(self, model: "SmolVLM", runtime: Runtime) -> None:
        weights = Weights(model.checkpoint, runtime, "model.")
        self._table = weights.table("text_model.embed_tokens.weight")
        self._vision = SmolVision(model.config, weights)
        self._settings, self._device = model.images, runtime.device

    def __call__(self, batch: Sequence[Inputs]) -> list[Sample]:
        pictures = np.stack([picture for inputs in batch for picture in inputs.pictures])
        mean, std = (self._settings[key] for key in ("image_mean", "image_std"))
        pixels = to_torch(pictures, self._device) / 255
        pixels = (pixels - pixels.new_tensor(mean)) / pixels.new_tensor(std)
        images = self._vision(pixels.permute(0, 3, 1, 2).contiguous())
        samples = []
        for inputs, own in zip(batch, images.split([len(i.pictures) for i in batch]), strict=True):
            rows = self._table(inputs.sample["input_ids"])
            rows[inputs.sample["segments"] == Segment.IMAGE] = own.flatten(0, 1)
            samples.append({"inputs_embeds": to_numpy(rows)})
        return samples


class SmolVLMDecoder(Decoder):
    def __init__(self, model: "SmolVLM", device: str) -> None:
        files = DecoderFiles(
            model.checkpoint, "model.text_model.", "lm_head.weight", model.vocabulary.path
        )
        super().__init__("llama", decoder.llama_config(model.config["text_config"]), files, device)

    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        """Logits at the prompt's last row, and at each row of the answer if it was appended."""
        prompts = [len(one.hidden) - len(one.sample.get("answer_ids", ())) for one in passes]
        logits = self.logits([one.hidden[n - 1 :] for one, n in zip(passes, prompts, strict=True)])
        return [
            Prediction(
                one.hidden, range(n - 1, len(one.hidden)), last_rows(decoder.SIGNAL_ROWS, n), own
            )
            for one, n, own in zip(passes, prompts, logits, strict=True)
        ]

    def answered(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """A set holds only prompts, but the rows of the answer pass through the layers too."""
        if "answer_ids" in samples[0]:
            return samples
        table, answers = self.stored("embed_tokens.weight"), []
        for passes in self.in_groups(samples, keep_cache=True):
            lengths, tokens = [len(one.hidden) for one in passes], []
            for generated in range(ANSWER_TOKENS):
                self.run(passes)
                tokens.append(
                    torch.cat(self.logits([one.hidden[-1:] for one in passes])).argmax(1).cpu()
                )
                passes = [
                    Pass(
                        table[token][None].to(self.device, torch.float32),
                        decoder.continuation(np.array([length + generated]), length + generated),
                        KeyValues(one.cache),
                    )
                    for one, length, token in zip(passes, lengths, tokens[-1], strict=True)
                ]
            answers += list(torch.stack(tokens, dim=1))
        return _Answered(samples, [(ids.numpy(), table[ids].float().numpy()) for ids in answers])


class _Answered(Sequence[Sample]):
    """Joins each sample with its answer when it is read, so that the set stays on disk."""

    def __init__(self, samples: Sequence[Sample], answers: list[tuple[np.ndarray, np.ndarray]]):
        self._samples, self._answers = samples, answers

    def __len__(self) -> int:
        return len(self._answers)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        ids, rows = self._answers[index]
        joined = np.concatenate([self._samples[index]["inputs_embeds"], rows])
        allowed = np.tri(len(joined), dtype=bool)
        return {"inputs_embeds": joined, "attention_allowed": allowed, "answer_ids": ids}
