"""OpenVLA's weights at work: two towers, a Llama, and actions from OFT's head or from tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.files.arrays import Array
from calib.nn.decoder import Decoder, Rows, llama_config
from calib.nn.flow import waves
from calib.nn.lanes import in_lanes
from calib.nn.network import SIGNAL_ROWS, Embedded, Network, by_sample, last_rows
from calib.plugins.models.openvla.diffusion import NOISE_PREDICTOR
from calib.plugins.models.openvla.film import FILM
from calib.plugins.models.openvla.heads import Projector, Regressor
from calib.plugins.models.openvla.scaling import decode
from calib.plugins.models.openvla.tower import Tower

if TYPE_CHECKING:
    from calib.plugins.models.openvla import OpenVLA

_ORIGINAL_CHUNK = (8, 7)  # For a bare .bin that came without its targets.


class OpenVLANetwork(Network):
    dino: Tower
    siglip: Tower
    projector: Projector
    proprio_projector: Projector
    regressor: Regressor

    def __init__(self, model: "OpenVLA", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._model, tensors = model, self.tensors
        self.keeps_cache = not model.is_oft and use != "calibrate"
        if use != "replay":
            towers = f"{FILM}.vision_backbone" if model.uses_film else "vision_backbone"
            for alias, name in (("dino", "featurizer"), ("siglip", "fused_featurizer")):
                path = f"{towers}.{name}"
                self.mount(alias, path, Tower(tensors, path, alias == "dino", model.uses_film))
            self.mount("projector", "projector", Projector(tensors, "projector", layers=3))
        if use != "replay" and model.uses_proprio:
            path = "proprio_projector"
            self.mount(path, path, Projector(tensors, path, layers=2))
        if model.schedule:
            path = "noisy_action_projector"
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

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        pictures = np.stack([picture for inputs in batch for picture in inputs.pictures])
        seen = [self.on_device(pictures), *([self._tasks(batch)] if self._model.uses_film else [])]
        # For other uses the blocks may be streamed or watched, which takes one caller at a time.
        images = in_lanes(self.image_rows, *seen) if self.use == "embed" else self.image_rows(*seen)
        embedded: list[Embedded] = []
        for sample, own in by_sample(images, batch):
            others = {Segment.IMAGE: own}
            if Segment.STATE in sample["segments"]:
                self._model.require_state_width(len(sample["proprio"]))
                state = self.on_device(sample["proprio"][None]).to(self.dtype)
                others[Segment.STATE] = self.proprio_projector(state)
            embedded.append({"inputs_embeds": self.assemble(sample, others)})
        return embedded

    def image_rows(self, pictures: Tensor, *tasks: Tensor) -> Tensor:
        """uint8 [images, 224, 224, 3] to [images, 256, width]."""
        pixels = pictures.permute(0, 3, 1, 2) / 255
        scales = (
            self.on_device(v)[..., None, None]
            for v in (self._model.pixel_mean, self._model.pixel_std)
        )
        features = [
            tower(((pixels - mean) / std).to(self.dtype), *tasks)
            for tower, mean, std in zip((self.dino, self.siglip), *scales, strict=True)
        ]
        return torch.as_tensor(self.projector(torch.cat(features, dim=2)))

    def is_token(self, sample: Sample) -> Array:
        """OFT's action rows are zero, or hold noisy actions."""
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

    def _tasks(self, batch: Sequence[Inputs]) -> Tensor:
        """For each picture, the mean of its sample's text rows, BOS and EOS included."""
        return torch.cat(
            [self.token_rows(i.sample).mean(0).expand(len(i.pictures), -1) for i in batch]
        )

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


class DiffusionNetwork(OpenVLANetwork):
    """Every row sees the noisy actions, so each step runs the whole language model again."""

    noisy_action_projector: Projector

    def __init__(self, model: "OpenVLA", use: Use) -> None:
        super().__init__(model, use)
        assert model.schedule is not None
        self._schedule = model.schedule

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        """A sample that has no `diffusion_time` is at the first step of sampling."""
        samples, schedule = [inputs.sample for inputs in batch], self._schedule
        times = [int(sample.get("diffusion_time", schedule.times[0])) for sample in samples]
        noisy = [
            schedule.noised(s["actions"], s["noise"], time) if "diffusion_time" in s else s["noise"]
            for s, time in zip(samples, times, strict=True)
        ]
        return self._at(samples, super().embed(batch), self.on_device(np.stack(noisy)), times)

    def predict(self, samples: Sequence[Sample], embedded: Sequence[Embedded]) -> list[Prediction]:
        """To calibrate, one pass stands for all the steps, and its `actions` are the noise seen."""
        if "noise" not in samples[0]:
            raise CalibError("This set has no rows for a diffusion head. Make it from this model.")
        first = super().predict(samples, embedded)
        if self.use == "calibrate":
            return first
        noisy = self.on_device(np.stack([sample["noise"] for sample in samples]))
        is_first_step = not any("diffusion_time" in sample for sample in samples)
        for time in self._schedule.times:
            said = first
            if not (is_first_step and time == self._schedule.times[0]):
                rows = self._at(samples, embedded, noisy, [time] * len(samples))
                said = super().predict(samples, rows)
            noise = torch.stack([one.actions for one in said if one.actions is not None])
            noisy = self._schedule.step(noisy, noise.float(), time)
        return [replace(one, actions=chunk) for one, chunk in zip(first, noisy, strict=True)]

    def _at(
        self,
        samples: Sequence[Sample],
        embedded: Sequence[Embedded],
        noisy: Tensor,
        times: Sequence[int],
    ) -> list[Embedded]:
        """The same rows, but for those of the actions and the time."""
        actions = self.noisy_action_projector(noisy.flatten(1)[..., None].to(self.dtype))
        half = actions.shape[-1] // 2
        changed: list[Embedded] = []
        for sample, before, own, time in zip(samples, embedded, actions, times, strict=True):
            rows, kinds = before["inputs_embeds"].clone(), sample["segments"]
            rows[kinds == Segment.ACTION] = own
            rows[kinds == Segment.TIME] = torch.cat(waves(time, half, half - 1)).to(rows)
            changed.append({"inputs_embeds": rows})
        return changed
