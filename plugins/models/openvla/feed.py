"""A step of a dataset as OpenVLA was trained on it: converted to Open-X's form, then scaled."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal, Signals
from calib.contracts.model import Moment
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.code import fingerprint_code
from calib.plugins.models.openvla.actions import CONVERSIONS, OpenVLANormalizer
from calib.plugins.models.openvla.processor import (
    CAMERAS,
    DEFAULT_CHUNK,
    OpenVLAProcessor,
    chunk_of,
    has_state_statistics,
)
from calib.policy.feed import PolicyFeed, chunk_from
from calib.policy.needs import named_cameras, require_width
from calib.policy.statistics import choose_statistics, dataset_statistics

if TYPE_CHECKING:
    from calib.plugins.models.openvla import OpenVLA

_NO_PROPRIO = ", or leave the state out with model.proprio=false"


class OpenVLAFeed(PolicyFeed):
    processor: OpenVLAProcessor

    def __init__(self, dataset: Dataset, model: "OpenVLA") -> None:
        options, self._convention = model.options, dataset.require_convention("OpenVLA")
        if self._convention.name not in CONVERSIONS:
            raise CalibError(
                f"OpenVLA has no action conversion for dataset.convention={self._convention.name}, "
                f"which records no such actions. Use one of: {', '.join(CONVERSIONS)}."
            )
        if isinstance(dataset.options.column_order, list):
            raise CalibError(
                "OpenVLA takes the columns in the order of dataset.convention. Leave out "
                "dataset.column_order, and join the keys in that order with dataset.action."
            )
        hint = ", or take fewer with model.num_images"
        super().__init__(dataset, named_cameras(dataset, CAMERAS[options.num_images], hint=hint))
        self._model, self._conversion = model, CONVERSIONS[self._convention.name]
        self._recent: Recent[Mapping[str, Array]] = Recent(1)
        normalizers = self._normalizers(self._convert(dataset.example()))
        action, proprio = normalizers["action"], normalizers.get("proprio")
        usual_chunk = dataset.options.chunk or self._trained_chunk()
        processor = self.processor = OpenVLAProcessor(model, action, proprio, usual_chunk)
        self.grippers = (6, 13) if self._conversion.has_joint_actions else (6,)
        self.layout = {
            "layout": options.layout,
            "num_images": options.num_images,
            "chunk": processor.chunk,
            "center_crop": options.center_crop,
            "proprio": model.uses_proprio,
            "state_width": processor.state_width,
            "action_width": processor.action_width,
        }
        self.layout |= {"variant": model.variant} if model.variant else {}
        self.choices |= {"proprio": model.uses_proprio, "chunk": processor.chunk}
        self.choices |= {f"{name}_scaling": own.recorded() for name, own in normalizers.items()}

    def usable(self, steps: Sequence[int]) -> Sequence[int]:
        kept = steps[self._conversion.kept(len(steps))]
        whole = max(0, len(kept) - self.processor.chunk + 1)
        return kept if self._model.options.pad_tail else kept[:whole]

    def state(self, moment: Moment) -> Array | None:
        """It is given even to a policy that reads none, since sets of inputs record it."""
        state = moment.signals.state
        return None if state is None else state[moment.row].astype(np.float32)

    def recorded(self, moment: Moment) -> tuple[Array, Array]:
        converted = self._recent.get(moment.pick.episode, lambda: self._convert(moment.signals))
        row = moment.row - self._conversion.dropped_first
        return chunk_from(converted["action"], row, self.processor.chunk)

    def prepare(self, moment: Moment) -> Sample:
        proprio = self._proprio(moment) if self._model.uses_proprio else None
        chunk = self.processor.action(self.recorded(moment)[0])
        sample = self.processor.sequence(moment.task, proprio, chunk)
        noise = self.noise(moment)
        return sample if noise is None else self.processor.noised(sample, noise)

    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        if not self._model.is_oft:
            return super().policy_inputs(moment, frames)
        sample = self.prepare(moment)
        kept: Sample = {key: sample[key] for key in ("targets", "actions")}
        if (proprio := self._proprio(moment)) is not None:  # Readers want it, used or not.
            kept["proprio"] = proprio
        pixels = np.concatenate([self._pixel_values(self.picture(frame)) for frame in frames])
        ids = sample["input_ids"].astype(np.int32)
        return {"pixel_values": pixels.astype(np.float16), "input_ids": ids, **kept}

    def clipped(self, sample: Sample) -> Array:
        return np.asarray(np.abs(sample["actions"][:, self.processor.action.mask]) >= 1)

    def scaled_by_checkpoint(self, signals: Signals) -> Mapping[Signal, Array]:
        if self.choices["statistics"] != "checkpoint":
            return {}
        converted = self._convert(signals)
        state: Mapping[Signal, Array] = (
            {"state": converted["proprio"]} if self._model.uses_proprio else {}
        )
        return {**state, "action": converted["action"]}

    def _trained_chunk(self) -> int:
        """The chunk that the action head acts with, so that a set matches the deployed policy."""
        model = self._model
        key = self.choices.get("unnorm_key", model.only_robot) if model.has_head else None
        return chunk_of(key, model.statistics[key]) if key else DEFAULT_CHUNK

    def _proprio(self, moment: Moment) -> Array | None:
        normalizer, state = self.processor.proprio, self.state(moment)
        return None if normalizer is None or state is None else normalizer(state)

    def _pixel_values(self, picture: Array) -> Array:
        """[6, 224, 224]: normalised for DINOv2, then for SigLIP."""
        channels = np.tile(picture.transpose(2, 0, 1), (2, 1, 1)) / np.float32(255)
        mean, std = (v.reshape(6, 1, 1) for v in (self._model.pixel_mean, self._model.pixel_std))
        return np.asarray((channels - mean) / std)

    def _convert(self, signals: Signals) -> dict[str, Array]:
        dataset, convention = self.dataset, self._convention
        action = require_width(dataset, "action", signals.action, convention.action_width)
        if self._conversion.needs_state:
            require_width(dataset, "state", signals.state, convention.state_width)
        if self._model.uses_proprio:
            require_width(dataset, "state", signals.state, None, _NO_PROPRIO)
        state = None if signals.state is None else signals.state.astype(np.float32)
        found = {
            "action": self._conversion.convert(action.astype(np.float32), state),
            "proprio": state,
        }
        kept = self._conversion.kept(len(action))
        return {name: values[kept] for name, values in found.items() if values is not None}

    def _normalizers(self, example: Mapping[str, Array]) -> dict[str, OpenVLANormalizer]:
        statistics, of_joints, found = self._statistics(), self._conversion.has_joint_actions, {}
        has_state = self.choices["statistics"] == "dataset" or has_state_statistics(statistics)
        for name, values in example.items():
            is_stated = name == "action" or has_state
            own = OpenVLANormalizer.read(statistics[name], name, of_joints) if is_stated else None
            if own and own.width == values.shape[1]:
                found[name] = own
            elif name == "action" or self._model.uses_proprio:
                raise CalibError(
                    f"The checkpoint's statistics for {self.dataset.name} do not fit its "
                    f"{values.shape[1]} {name} values. Check dataset.state and dataset.action, or "
                    "use model.statistics=dataset."
                )
        return found

    def _statistics(self) -> Mapping[str, Any]:
        model, name, source = self._model, self.dataset.name, self._model.options.statistics
        key = None if source == "dataset" else model.statistics_key(name)
        if source == "auto" and not (key or model.is_fine_tune or model.has_head):
            source = "dataset"  # A base model is not expected to know the dataset.
        example = next(iter(model.robots), "NAME")
        advice = f"If it was trained on this data, choose its own with model.unnorm_key={example}"
        lacking = None if key else f"statistics for {name}"
        self.choices["statistics"] = choose_statistics(source, self.dataset, lacking, advice)
        if key:
            self.choices["unnorm_key"] = key
            stated: Mapping[str, Any] = model.statistics[key]
            return stated
        purpose = f"open-x {self._convention.name}, by {fingerprint_code(type(self))}"
        return dataset_statistics(self.dataset, purpose, self._convert)
