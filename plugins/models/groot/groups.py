"""GR00T scales a state and an action in named groups of columns, each by a rule of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.plugins.models.groot.settings import (
    ActionRule,
    Modality,
    ScalingRules,
    StateAndAction,
    Statistics,
)
from calib.processing.normalization import Normalizer, Scaler, sound_statistics

_FIX = "Restore the checkpoint's statistics."
_POSE_WIDTH = 9
_BY_DEVIATION = ("mean", "std")
Pair = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Group(Scaler):
    """Its terms are [steps or 1, width], since relative actions have statistics for each step."""

    name: str
    rule: str
    """How it is scaled, in words."""
    extremes: Array
    """[2, width]: the least and the greatest values in the training data."""
    clips_out: bool = False
    """Whether the network's answer is clipped to [-1, 1] before it is turned into real units."""
    is_angle: bool = False
    """Whether the network gets its sines and then its cosines."""
    origin: slice | None = None
    """The state's columns that a relative action is measured from."""
    is_pose: bool = False
    """Whether it is measured in the frame of the state's pose, and not by subtracting."""

    @property
    def width(self) -> int:
        return int(self.extremes.shape[1])

    @property
    def steps(self) -> int:
        return len(self.start)

    @classmethod
    def read(
        cls, name: str, stated: Mapping[str, Any], pair: Pair, clips: bool, steps: int | None = None
    ) -> Self:
        """Scaled by mean and deviation, or so that the two statistics of `pair` become -1 and 1."""
        values = np.array(sound_statistics(stated, (*pair, "min", "max"), name, _FIX))
        values = values.reshape(4, -1, np.atleast_1d(stated[pair[0]]).shape[-1])
        first, second = values[:2, :steps]
        extremes = np.array([values[2].min(axis=0), values[3].max(axis=0)])
        fields = {"name": name, "extremes": extremes, "clips": clips}
        if pair == _BY_DEVIATION:  # A column without deviation keeps its real values.
            mean, std = np.where(second == 0, 0, first), np.where(second == 0, 1, second)
            return cls.around(mean, std, rule="mean and deviation", **fields)
        fields |= {"rule": " to ".join(pair), "is_constant": np.isclose(first, second)}
        return cls.around((second + first) / 2, (second - first) / 2, clips_out=True, **fields)

    def __call__(self, values: Array) -> Array:
        if self.is_angle:
            return np.hstack([np.sin(values), np.cos(values)])
        return super().__call__(values)


@dataclass(frozen=True, kw_only=True)
class Groups(Normalizer):
    """A signal's groups side by side."""

    groups: Sequence[Group]

    @classmethod
    def of(cls, signal: str, groups: Sequence[Group]) -> Self:
        low, high = np.hstack([group.extremes for group in groups])
        mode = " and ".join(dict.fromkeys(group.rule for group in groups))
        return cls(mode, {"min": low, "max": high}, signal=signal, groups=groups)

    def __post_init__(self) -> None:
        """Its `mode` is a description, and each group was checked when it was made."""

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    @property
    def widths(self) -> dict[str, int]:
        return {group.name: group.width for group in self.groups}

    def __iter__(self) -> Iterator[tuple[Group, slice]]:
        """Each group, with its columns."""
        end = 0
        for group in self.groups:
            yield group, slice(end, end := end + group.width)

    def __call__(self, values: Array) -> Array:
        rows = np.atleast_2d(values)
        scaled = np.hstack([group(rows[:, columns]) for group, columns in self])
        return scaled.reshape(*values.shape[:-1], -1).astype(np.float32)

    def units(self, width: int) -> Array:
        """[2, steps or 1, width]."""
        steps = max(group.steps for group in self.groups)
        return np.dstack([np.broadcast_to(g.units, (2, steps, g.width)) for g in self.groups])

    def recorded(self) -> dict[str, Any]:
        return {"mode": self.mode, "groups": self.widths}


def state_groups(signals: StateAndAction, statistics: Statistics, scaling: ScalingRules) -> Groups:
    modality, groups = signals.state, []
    angles = modality.sin_cos_embedding_keys if scaling.apply_sincos_state_encoding else None
    for name in modality.modality_keys:
        pair = _pair(name, modality, scaling.use_percentiles)
        clips = scaling.clip_outliers and pair != _BY_DEVIATION
        group = Group.read(name, _stated(statistics, "state", name), pair, clips)
        if group.steps > 1:
            raise CalibError(f"The statistics of the state's {name} have several rows. {_FIX}")
        is_angle = name in (angles or ())
        groups.append(replace(group, rule="sine and cosine", is_angle=True) if is_angle else group)
    return Groups.of("state", groups)


def action_groups(
    signals: StateAndAction, statistics: Statistics, scaling: ScalingRules, chunk: int
) -> Groups:
    """A relative group has statistics for each step, and always goes by their extremes."""
    modality, groups = signals.action, []
    names = modality.modality_keys
    rules = modality.action_configs or [ActionRule()] * len(names)
    if len(rules) != len(names):
        raise CalibError(f"The checkpoint has {len(rules)} action_configs for {names}. Restore it.")
    for name, rule in zip(names, rules, strict=True):
        is_relative = scaling.use_relative_action and rule.rep.upper() == "RELATIVE"
        stated = _stated(statistics, "relative_action" if is_relative else "action", name)
        pair = _pair(name, modality, scaling.use_percentiles and not is_relative)
        group = Group.read(name, stated, pair, scaling.clip_outliers, chunk)
        if 1 < group.steps < chunk:
            raise CalibError(
                f"The statistics of {name} cover {group.steps} of {chunk} steps. {_FIX}"
            )
        if is_relative:
            group = _measured_from(group, rule, state_groups(signals, statistics, scaling))
        groups.append(group)
    return Groups.of("action", groups)


def _measured_from(group: Group, rule: ActionRule, state: Groups) -> Group:
    key, is_pose = rule.state_key or group.name, rule.type.upper() == "EEF"
    if state.widths.get(key) != group.width:
        raise CalibError(
            f"The action's {group.name} is relative to the state's {key}, and the state has no "
            f"such group of {group.width} values. Restore the checkpoint's settings."
        )
    is_rot6d = rule.format.upper().replace("+", "_") == "XYZ_ROT6D" and group.width == _POSE_WIDTH
    if is_pose and not is_rot6d:
        raise CalibError(
            f"The action's {group.name} is a relative pose of {group.width} values in "
            f"{rule.format}, which is not supported. Use a checkpoint trained with XYZ_ROT6D."
        )
    origin = next(columns for other, columns in state if other.name == key)
    return replace(group, origin=origin, is_pose=is_pose)


def _pair(name: str, modality: Modality, by_percentiles: bool) -> Pair:
    if name in (modality.mean_std_embedding_keys or ()):
        return _BY_DEVIATION
    return ("q01", "q99") if by_percentiles else ("min", "max")


def _stated(statistics: Statistics, kind: str, name: str) -> Mapping[str, Any]:
    if name not in statistics.get(kind, {}):
        raise CalibError(f"The checkpoint has no {kind} statistics for {name}. {_FIX}")
    return statistics[kind][name]
