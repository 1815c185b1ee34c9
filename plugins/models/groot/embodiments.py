"""The robots that a checkpoint can drive, from NVIDIA's files or from LeRobot's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.episodes import Signal
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.groot import settings
from calib.plugins.models.groot.groups import Group, Groups, action_groups, state_groups
from calib.plugins.models.groot.pictures import Framing
from calib.processing.lerobot import LeRobotFiles
from calib.processing.robot import Robot

_USUAL_ROWS = {
    **{"simpler_env_google": 0, "simpler_env_widowx": 1, "libero_sim": 2},
    **{"new_embodiment": 10, "robocasa_*": 10, "unitree_g1_sonic": 11},
    **{"oxe_droid_relative_eef_relative_joint": 24, "real_g1_*": 25, "unitree_g1_full_body_*": 25},
    **{"real_r1_pro_sharpa_*": 26, "xdof_*": 27},
}
_PACK, _ENCODE = "groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1"
_DECODE, _UNPACK = "groot_n1_7_action_decode_v1", "groot_action_unpack_unnormalize_v2"
_IMAGES = "observation.images."


@dataclass(frozen=True)
class Embodiment:
    tag: str
    row: int
    """Its row in the weights that exist once for each embodiment."""
    cameras: Sequence[str]
    frame_offsets: Sequence[int]
    """The steps whose pictures it sees, counted from the present one."""
    action_offsets: Sequence[int]
    state: Groups
    action: Groups
    hides_state: bool = False
    signed_gripper: int | None = None
    """The action's column, if any, that it turns from 1 for open into LIBERO's -1 and 1."""
    renames: Mapping[str, str] | None = None
    language_key: str | None = None
    """Which of a dataset's annotations NVIDIA's loader takes for the instruction."""
    files: LeRobotFiles | None = None
    """A LeRobot checkpoint's files, which say more about the training data."""

    @property
    def robot(self) -> Robot:
        signals: dict[Signal, Groups] = {"state": self.state, "action": self.action}
        relative = [g.origin is not None for g in self.action.groups for _ in range(g.width)]
        widths = {signal: groups.widths for signal, groups in signals.items()}
        robot = Robot(self.cameras, widths, signals, None, self.renames or {}, relative)
        if self.files is None:
            return robot
        return replace(
            robot,
            image_shapes=self.files.image_shapes,
            filmed=[
                key for key in (*self.cameras, *robot.renames) if self.files.statistics(_PACK, key)
            ],
            names=self.files.column_names,
        )


class NativeEmbodiments:
    """The robots that NVIDIA's `processor_config.json` describes and has statistics for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        # A training run keeps these files in a folder of their own.
        folder = "" if checkpoint.has("processor_config.json") else "processor/"
        if not checkpoint.has(file := f"{folder}processor_config.json"):
            raise CalibError(
                f"{checkpoint.label} has no processor_config.json, which describes its robots. "
                "Copy it there from the training run, with statistics.json and embodiment_id.json."
            )
        self._origin = origin = f"{file} of {checkpoint.label}"
        self._stated = settings.Processing.read(checkpoint.json(file)["processor_kwargs"], origin)
        files = {"statistics": "statistics.json", "ids": "embodiment_id.json"}
        tables = {
            k: checkpoint.json(folder + f) for k, f in files.items() if checkpoint.has(folder + f)
        }
        self._tables = settings.Tables.read(tables, checkpoint.label)
        self.tags = [tag for tag in self._stated.modality_configs if tag in self._tables.statistics]
        if not self.tags:
            raise CalibError(
                f"{checkpoint.label} has statistics for none of its embodiments, so its actions "
                "would mean nothing. Put the statistics.json of its training beside it."
            )
        self.framing = Framing.of(self._stated, is_native=True, origin=origin)
        self.simplifies_task = self._stated.formalize_language

    def embodiment(self, tag: str, horizon: int) -> Embodiment:
        """`horizon` is how many actions the network predicts."""
        stated, statistics = self._stated, self._tables.statistics[tag]
        modalities = settings.Modalities.read(
            stated.modality_configs[tag], f"{tag} in {self._origin}"
        )
        frames, actions = modalities.video.delta_indices, modalities.action.delta_indices
        is_usual = modalities.state.delta_indices == [0] and max(frames) <= 0 <= min(actions)
        if not is_usual or len(actions) > horizon:
            raise CalibError(
                f"{tag} in {self._origin} has delta_indices that are not supported. Use one with "
                f"the present state, no later pictures, and at most {horizon} actions from now on."
            )
        row = self._tables.ids.get(tag, _usual_row(tag))
        if row is None:
            raise CalibError(f"The checkpoint's embodiment_id.json lacks {tag}. Restore the file.")
        return Embodiment(
            tag,
            row,
            modalities.video.modality_keys,
            frames,
            actions,
            state_groups(modalities, statistics, stated),
            action_groups(modalities, statistics, stated, len(actions)),
            stated.exclude_state,
            language_key=modalities.language.modality_keys[0] if modalities.language else None,
        )


class LeRobotEmbodiments:
    """The one robot of a LeRobot checkpoint, which its processor's steps describe."""

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
        self._label = label = checkpoint.label
        steps = (_PACK, _ENCODE, _DECODE, _UNPACK)
        self._files = LeRobotFiles(checkpoint, config, own_steps=steps, refused=["lora_rank"])
        has = self._files.has_step
        if not (has(_PACK) and has(_ENCODE) and (has(_DECODE) or has(_UNPACK))):
            raise CalibError(
                f"{label} lacks the processor steps of GR00T N1.7, such as {_PACK}. Restore its "
                "policy_preprocessor.json and policy_postprocessor.json. N1.5 is not supported."
            )
        if (self._files.relative_step or {}).get("enabled"):
            raise CalibError(
                f"{label} makes its actions relative by relative_actions_processor, which is not "
                "supported for GR00T. Use a checkpoint with absolute actions, or with GR00T's own "
                f"relative groups ({_DECODE})."
            )
        self.decodes = has(_DECODE)
        """Whether it has a decoding step. LeRobot saves one if the base model has this
        embodiment."""
        self.config = settings.LeRobotConfig.read(config, f"config.json of {label}")
        self._pack = settings.PackStep.read(*self._step(_PACK))
        self.encoding = settings.EncodeStep.read(*self._step(_ENCODE))
        self.tags, self.simplifies_task = [self._pack.embodiment_tag], self._pack.formalize_language
        self.framing = Framing.of(self.encoding, is_native=False, origin=f"{_ENCODE} of {label}")

    def embodiment(self, tag: str, horizon: int) -> Embodiment:
        pack, config = self._pack, self.config
        chunk = min(config.chunk_size, config.n_action_steps, horizon)
        state = self._whole(_PACK, "observation.state", pack.normalize_min_max)
        is_signed = config.action_decode_transform == "libero"
        if self.decodes:
            decode = settings.DecodeStep.read(*self._step(_DECODE))
            signals, scaling = (
                decode.modality_config,
                decode.model_copy(update={"clip_outliers": pack.clip_outliers}),
            )
            if "delta_indices" in signals.action.model_fields_set:
                chunk = min(chunk, len(signals.action.delta_indices))
            action = action_groups(signals, decode.raw_stats, scaling, chunk)
            if any(group.origin and group.origin.stop > state.width for group in action.groups):
                raise CalibError(
                    f"The statistics of {self._label} differ in the state's width. Restore them."
                )
            is_signed |= decode.action_decode_transform == "libero"
            grippers = [
                c.start for group, c in action if (group.name, group.width) == ("gripper", 1)
            ]
            if is_signed and not grippers:
                raise CalibError(
                    f"{self._label} converts LIBERO's gripper, and has none. Restore its files."
                )
        else:
            unpack = settings.UnpackStep.read(*self._step(_UNPACK))
            whole = self._whole(_UNPACK, "action", unpack.normalize_min_max)
            clips = unpack.normalize_min_max and unpack.clip_normalized_action
            action = Groups.of("action", [replace(whole, clips_out=clips)])
            is_signed |= unpack.libero_gripper_action
            grippers = [whole.width - 1] if whole.width >= 7 else []
        # LeRobot trains an unknown tag on the first row, and repeats a frame to make a history.
        rows = pack.embodiment_mapping
        return Embodiment(
            tag,
            (_usual_row(tag) if rows is None else rows.get(tag)) or 0,
            self._cameras(),
            [0] * (pack.video_horizon or 1),
            range(chunk),
            Groups.of("state", [state]),
            action,
            signed_gripper=grippers[0] if is_signed and grippers else None,
            renames=self._files.renames,
            files=self._files,
        )

    def _cameras(self) -> list[str]:
        known, listed = self._files.cameras, []
        for key in self._pack.video_modality_keys or ():
            names = [_IMAGES + key, *([f"{_IMAGES}image2"] if key == "wrist_image" else [])]
            listed += [name for name in names if name in known][:1]
        if not known:
            raise CalibError(f"{self._label} lists no VISUAL feature. Restore its config.json.")
        return listed or sorted(known)

    def _whole(self, step: str, key: str, is_scaled: bool) -> Group:
        """A signal as one group. Its `min` and `max` hold the percentiles where those are used."""
        stated = self._files.statistics(step, key)
        group = Group.read(key, stated, ("min", "max"), self._pack.clip_outliers)
        if is_scaled:
            return replace(group, is_constant=group.divisor == 0)
        zeros = np.zeros_like(group.start)
        return Group.around(zeros, zeros + 1, name=key, rule="none", extremes=group.extremes)

    def _step(self, name: str) -> tuple[Mapping[str, Any], str]:
        return self._files.step(name), f"The step {name} of {self._label}"


def _usual_row(tag: str) -> int | None:
    return next((row for pattern, row in _USUAL_ROWS.items() if fnmatchcase(tag, pattern)), None)
