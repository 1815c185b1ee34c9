"""OpenVLA's network: two towers, a Llama, and actions from OFT's head or from tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.contracts.sample import Inputs, Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Decoder, kv_cache, llama_config
from calib.nn.flow import at_step, waves
from calib.nn.kernels import in_lanes
from calib.nn.network import SIGNAL_ROWS, Network, Stage, first_token, last_rows, next_token
from calib.nn.tensors import Tensors, spread
from calib.plugins.models.openvla.actions import BIN_CENTRES, VOCABULARY
from calib.plugins.models.openvla.layers import Projector, Regressor, Tower
from calib.plugins.models.openvla.processor import chunk_shape
from calib.plugins.models.openvla.variants import FILM, NOISE_PREDICTOR

if TYPE_CHECKING:
    from calib.plugins.models.openvla import OpenVLA


class OpenVLANetwork(Network):
    """Reads all of a chunk's actions in one pass, as OFT does. Plain OpenVLA is calibrated that
    way too, with the recorded actions as its action tokens."""

    bin_centres: Tensor

    def __init__(self, model: "OpenVLA", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._model, tensors = model, self.tensors
        for name in ("pixel_mean", "pixel_std"):
            values = torch.tensor(getattr(model, name))[..., None, None]
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("bin_centres", torch.tensor(BIN_CENTRES).float(), persistent=False)
        if use != "replay":
            towers = f"{FILM}.vision_backbone" if model.uses_film else "vision_backbone"
            for alias, name in (("dino", "featurizer"), ("siglip", "fused_featurizer")):
                path = f"{towers}.{name}"
                self.mount(alias, path, Tower(tensors, path, alias == "dino", model.uses_film))
            self.mount("projector", "projector", Projector(tensors, "projector", layers=3))
        projectors = {
            "proprio_projector": use != "replay" and model.uses_proprio,
            "noisy_action_projector": model.schedule,
        }
        for path in filter(projectors.get, projectors):
            self.mount(path, path, Projector(tensors, path, layers=2))
        if use != "embed":
            config = llama_config(model.config["text_config"])
            self.mount("language", tensors.language, Decoder("llama", config))
            if model.is_oft and model.has_head:
                path = NOISE_PREDICTOR if model.schedule else "action_head.model"
                self.mount("regressor", path, Regressor(tensors, path))
            else:
                self.mount_lm_head()
        self.mount_table()

    def embed(self, inputs: Tensors) -> Tensors:
        seen = [inputs["pictures"].flatten(0, 1)]
        if self._model.uses_film:
            # FiLM is told the mean of a sample's text embeddings, with BOS and EOS among them.
            is_text = self.is_token(inputs["segments"])[..., None]
            total = self.text_embeddings(inputs).float().where(is_text, 0).sum(1)
            task = (total / is_text.sum(1)).to(self.dtype)
            seen.append(task.repeat_interleave(inputs["pictures"].shape[1], dim=0))
        # For other uses the blocks may be streamed or watched, which takes one caller at a time.
        images = (
            in_lanes(self.embed_images, *seen) if self.use == "embed" else self.embed_images(*seen)
        )
        others = {Segment.IMAGE: images}
        if "proprio_projector" in self.paths and "proprio" in inputs:
            self._model.require_state_width(inputs["proprio"].shape[1])
            state = inputs["proprio"].to(self.dtype)
            others[Segment.STATE] = self.embed_state(self.proprio_projector, state)
        return {"inputs_embeds": self.assemble(inputs, others)}

    def embed_images(self, pictures: Tensor, *tasks: Tensor) -> Tensor:
        """Embed uint8 [images, 224, 224, 3] as [images, 256, width]."""
        pixels, towers = pictures.permute(0, 3, 1, 2) / 255, (self.dino, self.siglip)
        features = [
            tower(((pixels - self.pixel_mean[n]) / self.pixel_std[n]).to(self.dtype), *tasks)
            for n, tower in enumerate(towers)
        ]
        return torch.as_tensor(self.projector(torch.cat(features, dim=2)))

    def is_token(self, segments: Tensor) -> Tensor:
        """OFT's action tokens are zero, or hold noisy actions."""
        is_text = segments == Segment.TEXT
        return is_text if self._model.is_oft else is_text | (segments == Segment.ACTION)

    def text_embeddings(self, inputs: Tensors) -> Tensor:
        has_id = (inputs["segments"] == Segment.TEXT) | (inputs["segments"] == Segment.ACTION)
        return spread(self.look_up(inputs["input_ids"]), has_id)

    def prefill(self, inputs: Tensors) -> Tensors:
        hidden = self.read(inputs)["hidden"]
        return {"hidden": hidden, "states": _action_states(hidden, chunk_shape(inputs))}

    def step(self, context: Tensors) -> Tensors:
        states = context["states"]
        if "regressor" in self.paths:
            return {"actions": self.regressor(states.flatten(2))}
        logits = self.lm_head(states)
        return {"logits": logits.flatten(1, 2), "actions": self.decode(logits.argmax(dim=3))}

    def decode(self, ids: Tensor) -> Tensor:
        """The normalised action that each token stands for."""
        return self.bin_centres[(VOCABULARY - ids - 1).clamp(0, len(BIN_CENTRES) - 1)]

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if self.lies_in(layer, "proprio_projector"):
            return Segment.STATE
        if self.lies_in(layer, "noisy_action_projector", "lm_head"):
            return Segment.ACTION
        if layer.startswith(FILM) and layer.endswith((".scale", ".shift")):
            return Segment.TEXT
        if self.lies_in(layer, "language") and self._model.schedule:
            return segments
        return super().segments_of(layer, x, stage, segments)

    def of_equal_length(self, batch: Sequence[Inputs]) -> Sequence[Inputs]:
        """Padding goes first, since every answer is read from the last tokens."""
        if not all("segments" in inputs.sample for inputs in batch):  # As in a bare `.bin`.
            return batch
        longest = max(len(inputs.sample["segments"]) for inputs in batch)
        return [replace(inputs, sample=_padded(inputs.sample, longest)) for inputs in batch]

    def compared_tokens(self, sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        chunk, width = chunk_shape(sample)
        read = last_rows(chunk * width, len(sample["inputs_embeds"]) - 2)
        # Real action tokens differ between frames, so only earlier ones isolate the image.
        return read, read if self._model.is_oft else last_rows(SIGNAL_ROWS, read.start + 1)


class AutoregressiveNetwork(OpenVLANetwork):
    """Plain OpenVLA, which decodes each action token from its own earlier ones."""

    def prefill(self, inputs: Tensors) -> Tensors:
        """A replay also gives the logits that follow the recorded tokens, so that two models'
        can be compared."""
        chunk, width = chunk_shape(inputs)
        end = -chunk * width - 1  # The action tokens and EOS follow the prompt.
        if self.use == "replay":
            read = self.read(inputs, cache=True)
            logits = self.lm_head(read["hidden"][:, end - 1 : -2])
            prompt = {name: heads[:, :, :end] for name, heads in kv_cache(read).items()}
            context = first_token(inputs, prompt, logits[:, 0])
            context |= {"hidden": read["hidden"], "logits": logits}
        else:
            read = self.read(inputs, cache=True, end=end)
            context = first_token(inputs, read, self.lm_head(read["hidden"][:, -1]))
        return context | {"actions": self.decode(context["tokens"]).unflatten(1, (chunk, width))}

    def step(self, context: Tensors) -> Tensors:
        decoded = next_token(self, context)
        return decoded | {"actions": self.decode(decoded["tokens"]).view_as(context["actions"])}


class DiffusionNetwork(OpenVLANetwork):
    """Every token sees the noisy actions, so each step runs the whole language model again.

    A step gives the `noise` that the head sees in the actions. To calibrate, one pass on the
    embedded actions stands for all the steps, and gives that noise as its `actions`.
    """

    def __init__(self, model: "OpenVLA", use: Use) -> None:
        super().__init__(model, use)
        assert model.schedule is not None
        self._first_time = model.schedule.times[0]
        signal = torch.tensor(model.schedule.signal, dtype=torch.float64)
        mixtures = torch.stack([signal, 1 - signal], dim=1).sqrt().float()
        self.register_buffer("mixtures", mixtures[..., None, None], persistent=False)

    def embed(self, inputs: Tensors) -> Tensors:
        """A sample that has no `diffusion_time` is at the first step of sampling."""
        noisy, times = inputs["noise"], inputs.get("diffusion_time")
        if times is None:
            times = noisy.new_full((1,), self._first_time)
        else:
            of_actions, of_noise = self.mixtures[times].unbind(1)
            noisy = of_actions * inputs["actions"] + of_noise * noisy
        embedded = {**inputs, **super().embed(inputs)}
        return {"inputs_embeds": self._with_actions(embedded, noisy, self._embed_times(times))}

    def prefill(self, inputs: Tensors) -> Tensors:
        if "noise" not in inputs:
            raise CalibError("This set is not of a diffusion head. Make it from this model.")
        if self.use == "calibrate":
            return super().prefill(inputs)
        return {
            **(self.read(inputs) if self.use == "replay" else {}),
            **self.language_context(inputs),
            "inputs_embeds": inputs["inputs_embeds"],
            "segments": inputs["segments"],
            "time": self._embed_times(inputs["times"]),
        }

    def step(self, context: Tensors) -> Tensors:
        if self.use == "calibrate":
            return super().step(context)
        x = self._with_actions(context, context["actions"], at_step(context, "time"))
        states = _action_states(self.language(x, context)["hidden"], chunk_shape(context))
        return {"noise": self.regressor(states.flatten(2)).float()}

    def _embed_times(self, times: Tensor) -> Tensor:
        half = self._model.width // 2
        return torch.cat(waves(times, half, half - 1), dim=1).to(self.dtype)

    def _with_actions(self, embedded: Tensors, noisy: Tensor, time: Tensor) -> Tensor:
        """The embeddings, with those of the action tokens and of the time token replaced."""
        actions = self.noisy_action_projector(noisy.flatten(1)[..., None].to(self.dtype))
        is_action, is_time = (embedded["segments"] == k for k in (Segment.ACTION, Segment.TIME))
        x = spread(actions, is_action).where(is_action[..., None], embedded["inputs_embeds"])
        return time[:, None].where(is_time[..., None], x)


def _padded(sample: Sample, length: int) -> Sample:
    """The added tokens are of no kind, and are in block 0, which no other block attends to."""
    count = length - len(sample["segments"])
    padded = dict(sample) | {"input_ids": np.pad(sample["input_ids"], (0, count))}
    padded["segments"] = np.pad(sample["segments"], (count, 0), constant_values=len(Segment))
    for name in sample.keys() & {"attention_blocks", "position_ids", "inputs_embeds"}:
        padded[name] = np.pad(sample[name], [(count, 0), (0, 0)][: sample[name].ndim])
    if "attention_allowed" in sample:
        padded["attention_allowed"] = np.eye(length, dtype=bool)
        padded["attention_allowed"][count:, count:] = sample["attention_allowed"]
    return padded


def _action_states(hidden: Tensor, shape: tuple[int, int]) -> Tensor:
    """[batch, chunk, action width, width]. Each action is read from the token before its own, and
    the last token is EOS."""
    return torch.unflatten(hidden[:, -2 - shape[0] * shape[1] : -2], 1, shape)
