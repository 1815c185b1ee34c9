"""An observation as OpenVLA's tokens and pictures, and its gripper as a robot's."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.conventions import Convention
from calib.contracts.episodes import Signal
from calib.contracts.processor import Processor, Size
from calib.contracts.sample import Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.plugins.models.openvla import pictures
from calib.plugins.models.openvla.actions import OpenVLANormalizer, encode, gripper_command
from calib.processing.normalization import misfit
from calib.processing.text import Vocabulary

if TYPE_CHECKING:
    from calib.plugins.models.openvla import OpenVLA

CAMERAS = {
    1: ["image"],
    2: ["image", "wrist_image"],
    3: ["image", "left_wrist_image", "right_wrist_image"],
}
DEFAULT_CHUNK = 8
_CHUNKS = {"aloha": 25, "bridge": 5}  # No file records them. Upstream too goes by these words.
ALOHA_JOINTS = 14
_IMAGE_TOKENS = 256
_EOS = 2


def prompt_ids(vocabulary: Vocabulary, instruction: str) -> Array:
    """The prompt's ids, ending with the empty token that the model was trained to answer after."""
    instruction = instruction.lower().replace("<image>", "")
    text = f"In: What action should the robot take to {instruction}?\nOut: "
    return vocabulary.encode(text, special=True)


def action_width(statistics: Mapping[str, Any]) -> int:
    action = statistics["action"]
    return np.array(action.get("min", action.get("q01")), object).size


def chunk_of(key: str, statistics: Mapping[str, Any]) -> int:
    """The chunk length that upstream uses for the robot that has these statistics."""
    name = "aloha" if _is_of_joints(key, statistics) else key.lower()
    return next((chunk for word, chunk in _CHUNKS.items() if word in name), DEFAULT_CHUNK)


def chunk_shape(sample: Mapping[str, Any]) -> tuple[int, int]:
    """The steps and the width of a sample's actions. A bare `.bin` has the original script's."""
    steps, width = sample["actions"].shape[-2:] if "actions" in sample else (DEFAULT_CHUNK, 7)
    return steps, width


def _is_of_joints(key: str, statistics: Mapping[str, Any]) -> bool:
    return "aloha" in key.lower() or action_width(statistics) == ALOHA_JOINTS


def has_state_statistics(statistics: Mapping[str, Any]) -> bool:
    """openvla-7b lists zeros for the state of the datasets that it was trained on."""
    stated = statistics.get("proprio") or {}
    ends = (stated.get(end, 0) for end in ("min", "max", "q01", "q99"))
    return any(np.any(np.array(values, object) != 0) for values in ends)


class OpenVLAProcessor(Processor):
    def __init__(
        self,
        model: "OpenVLA",
        action: OpenVLANormalizer,
        proprio: OpenVLANormalizer | None,
        usual_chunk: int,
    ) -> None:
        self._model, self.action, self.proprio = model, action, proprio
        self.cameras, self.action_width = CAMERAS[model.options.num_images], len(action.mask)
        self.chunk = model.options.chunk or (usual_chunk if model.is_oft else 1)
        self.state_width = proprio.width if proprio and model.uses_proprio else None
        self.noise_shape = (self.chunk, self.action_width) if model.schedule else None
        if len(self.cameras) > 1:
            self.camera_advice = " If it was trained on one camera, add model.num_images=1."

    @classmethod
    def from_statistics(cls, model: "OpenVLA", key: str) -> Self:
        stated = model.statistics[key]
        of_joints = _is_of_joints(key, stated)
        proprio = None
        if model.uses_proprio and has_state_statistics(stated):
            proprio = OpenVLANormalizer.read(stated["proprio"], "proprio", of_joints)
        action = OpenVLANormalizer.read(stated["action"], "action", of_joints)
        processor = cls(model, action, proprio, chunk_of(key, stated))
        bounds = "extremes" if action.mode == "MIN_MAX" else "quantiles"
        processor.statistics = f"those of {key}, by their {bounds}"
        return processor

    def require_complete(self) -> None:
        self._model.require_modules()
        if self._model.uses_proprio and self.proprio is None:
            raise CalibError(
                "The checkpoint reads a state, and has no statistics for it. Restore its "
                "dataset_statistics.json, or leave the state out with model.proprio=false."
            )

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        """The action tokens only hold places: OFT fills them itself, and plain OpenVLA decodes."""
        proprio = None if self.proprio is None or state is None else self.proprio.as_deployed(state)
        return self.sequence(task, proprio, np.zeros((self.chunk, self.action_width), np.float32))

    def sequence(self, task: str, proprio: Array | None, chunk: Array) -> Sample:
        """The sample for a state and a chunk of actions that are already normalised."""
        targets = np.append(encode(chunk), _EOS)
        prompt = prompt_ids(self._model.vocabulary, task)
        segments = runs(
            (Segment.TEXT, 1),
            (Segment.IMAGE, _IMAGE_TOKENS * len(self.cameras)),
            (Segment.STATE, int(proprio is not None)),
            (Segment.TIME, int(self._model.schedule is not None)),
            (Segment.TEXT, len(prompt) - 1),
            (Segment.ACTION, chunk.size),
            (Segment.TEXT, 1),
        )
        ids = np.concatenate([prompt, targets])
        return {
            **token_rows(ids, segments, "bidirectional" if self._model.is_oft else "causal"),
            "targets": targets,
            "actions": chunk,
            "action_units": self.action.units(self.action_width),
            **({} if proprio is None else {"proprio": proprio}),
        }

    def with_actions(self, sample: Sample, actions: Array) -> Sample:
        scaled = self.action(actions)
        if self._model.schedule:
            return self.noised(sample | {"actions": scaled}, sample["noise"])
        tokens = np.append(encode(scaled), _EOS)
        return sample | {"input_ids": np.append(sample["input_ids"][: -len(tokens)], tokens)}

    def noised(self, sample: Sample, noise: Array) -> Sample:
        """The sample, with its action tokens at one step on the way from this noise to its
        actions."""
        assert self._model.schedule is not None
        time = np.array(self._model.schedule.time_for(noise), np.int64)
        return sample | {"noise": noise, "diffusion_time": time}

    def picture(self, frame: Array) -> Array:
        picture = pictures.resize(pictures.through_jpeg(frame) if self._model.uses_jpeg else frame)
        return pictures.center_crop(picture) if self._model.options.center_crop else picture

    def misfit(self, signal: Signal, values: Array) -> str | None:
        normalizer = self.proprio if signal == "state" else self.action
        return misfit(values, normalizer.statistics, signal == "state") if normalizer else None

    def commands(self, actions: Array, convention: Convention) -> Array:
        """OpenVLA was trained on a gripper for which 1 is open, whatever the robot's data said."""
        if self.action_width == ALOHA_JOINTS:
            return actions
        command = gripper_command(actions[:, -1:], convention)
        return np.hstack([actions[:, :-1], command]).astype(np.float32)
