"""A step of a dataset as OpenVLA's tokens, targets and pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signals
from calib.contracts.model import Feed, Moment
from calib.contracts.sample import Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.plugins.models.common.needs import named_cameras, require_width
from calib.plugins.models.common.statistics import dataset_statistics
from calib.plugins.models.common.text import Vocabulary
from calib.plugins.models.openvla import actions, pictures
from calib.plugins.models.openvla.conversions import CONVERSIONS
from calib.plugins.models.openvla.files import OpenVLAFiles
from calib.plugins.models.openvla.options import OpenVLAOptions

_CAMERAS = {
    1: ["image"],
    2: ["image", "wrist_image"],
    3: ["image", "left_wrist_image", "right_wrist_image"],
}
_IMAGE_ROWS = 256
_DEFAULT_CHUNK = 8
_EOS = 2
_NO_PROPRIO = ", or leave the row out with model.proprio=false"


def prompt_ids(vocabulary: Vocabulary, instruction: str) -> Array:
    instruction = instruction.lower().replace("<image>", "")
    text = f"In: What action should the robot take to {instruction}?\nOut: "
    return vocabulary.encode(text, special=True)


class OpenVLAFeed(Feed):
    def __init__(
        self, dataset: Dataset, files: OpenVLAFiles, options: OpenVLAOptions, proprio: bool
    ) -> None:
        self._convention = dataset.require_convention("OpenVLA")
        if self._convention.name not in CONVERSIONS:
            raise CalibError(
                f"OpenVLA has no action conversion for dataset.convention={self._convention.name}, "
                f"which records no such actions. Use one of: {', '.join(CONVERSIONS)}."
            )
        hint = ", or take fewer with model.num_images"
        super().__init__(dataset, named_cameras(dataset, _CAMERAS[options.num_images], hint=hint))
        self._files, self._options, self._proprio = files, options, proprio
        self._conversion = CONVERSIONS[self._convention.name]
        self._is_oft = options.layout == "oft"
        self._chunk = options.chunk or (
            dataset.options.chunk or _DEFAULT_CHUNK if self._is_oft else 1
        )
        self._recent: Recent[Mapping[str, Array]] = Recent(1)
        example = self._convert(dataset.example())
        self._scalings = self._choose_scalings(example)
        self.layout = {
            "layout": options.layout,
            "num_images": options.num_images,
            "chunk": self._chunk,
            "center_crop": options.center_crop,
            "proprio": proprio,
            "state_width": example["proprio"].shape[1] if proprio else None,
            "action_width": example["action"].shape[1],
        }
        self.choices |= {"proprio": proprio, "chunk": self._chunk}
        self.choices |= {f"{name}_scaling": s.recorded() for name, s in self._scalings.items()}

    def usable(self, steps: Sequence[int]) -> Sequence[int]:
        kept = steps[self._conversion.kept(len(steps))]
        return kept if self._options.pad_tail else kept[: max(0, len(kept) - self._chunk + 1)]

    def prepare(self, moment: Moment) -> Sample:
        signals, row = self._normalized(moment)
        chunk = signals["action"].take(range(row, row + self._chunk), axis=0, mode="clip")
        targets = np.append(actions.encode(chunk), _EOS)
        prompt = prompt_ids(self._files.vocabulary, moment.task)
        segments = runs(
            (Segment.TEXT, 1),
            (Segment.IMAGE, _IMAGE_ROWS * len(self.cameras)),
            (Segment.STATE, int(self._proprio)),
            (Segment.TEXT, len(prompt) - 1),
            (Segment.ACTION, chunk.size),
            (Segment.TEXT, 1),
        )
        ids = np.concatenate([prompt, targets])
        return {
            **token_rows(ids, segments, "bidirectional" if self._is_oft else "causal"),
            "targets": targets,
            "actions": chunk,
            "action_units": self._scalings["action"].units,
            **({"proprio": signals["proprio"][row]} if self._proprio else {}),
        }

    def picture(self, frame: Array) -> Array:
        picture = pictures.resize(frame)
        return pictures.center_crop(picture) if self._options.center_crop else picture

    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        if not self._is_oft:
            return super().policy_inputs(moment, frames)
        sample = self.prepare(moment)
        pixels = np.concatenate([self._files.pixel_values(self.picture(f)) for f in frames])
        kept: Sample = {key: sample[key] for key in ("targets", "actions")}
        signals, row = self._normalized(moment)
        if "proprio" in signals:  # ActQuant's HSIC script reads it even for a policy without it.
            kept["proprio"] = signals["proprio"][row]
        ids = sample["input_ids"].astype(np.int32)
        return {"pixel_values": pixels.astype(np.float16), "input_ids": ids, **kept}

    def clipped(self, sample: Sample) -> Array:
        return np.asarray(np.abs(sample["actions"][:, self._scalings["action"].scaled]) >= 1)

    def _convert(self, signals: Signals) -> dict[str, Array]:
        dataset, convention = self.dataset, self._convention
        action = require_width(dataset, "action", signals.action, convention.action_width)
        if self._conversion.needs_state:
            require_width(dataset, "state", signals.state, convention.state_width)
        if self._proprio:
            require_width(dataset, "state", signals.state, None, _NO_PROPRIO)
        state = None if signals.state is None else signals.state.astype(np.float32)
        found = {
            "action": self._conversion.convert(action.astype(np.float32), state),
            "proprio": state,
        }
        kept = self._conversion.kept(len(action))
        return {name: values[kept] for name, values in found.items() if values is not None}

    def _normalized(self, moment: Moment) -> tuple[Mapping[str, Array], int]:
        """The episode's converted and scaled signals, and the moment's row in them."""

        def scale() -> dict[str, Array]:
            converted = self._convert(moment.signals)
            return {name: scaling(converted[name]) for name, scaling in self._scalings.items()}

        row = moment.row - self._conversion.dropped_first
        return self._recent.get(moment.pick.episode, scale), row

    def _choose_scalings(self, example: Mapping[str, Array]) -> dict[str, actions.Scaling]:
        statistics, joints = self._statistics(), self._conversion.has_joint_actions
        scalings = {}
        for name, values in example.items():
            width, stated = values.shape[1], statistics.get(name) or {"min": [], "max": []}
            # openvla-7b lists zeros for the proprio of the datasets that it was trained on.
            is_usable = len(stated["min"]) == width and any([*stated["min"], *stated["max"]])
            if is_usable or self.choices["statistics"] == "dataset":
                scaled = np.arange(width) < (6 if name == "action" and not joints else width)
                scalings[name] = actions.Scaling(stated, joints, scaled)
            elif name == "action" or self._proprio:
                raise CalibError(
                    f"The checkpoint's statistics for {self.dataset.name} do not fit its {width} "
                    f"{name} values. Check dataset.state and dataset.action, or use "
                    "model.statistics=dataset."
                )
        return scalings

    def _statistics(self) -> Mapping[str, Any]:
        name, source = self.dataset.name, self._options.statistics
        own = None if source == "dataset" else self._files.statistics(name)
        self.choices["statistics"] = "checkpoint" if own else "dataset"
        if own:
            return own
        missing = f"The checkpoint has no statistics for {name}"
        if source == "checkpoint":
            raise CalibError(
                f"{missing}. Give the name that it uses with dataset.name, or set "
                "model.statistics=dataset."
            )
        if source == "auto" and self._files.action_head:
            warn(f"{missing}, so the dataset's are used. Is it the fine-tune for this dataset?")
        return dataset_statistics(self.dataset, f"open-x {self._convention.name}", self._convert)
