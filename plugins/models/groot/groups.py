"""GR00T scales a state and an action in named groups of columns, each by a rule of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.plugins.models.groot.settings import ActionRule, Scaling, Signals, Statistics
from calib.processing.normalization import Normalizer
from calib.processing.ranges import sound_statistics

_FIX = "Restore the checkpoint's statistics."
_POSE_WIDTH = 9
Span = tuple["Group", slice]


@dataclass(frozen=True)
class Group:
    name: str
    rule: str
    """For people."""
    units: Array
    """[2, steps or 1, width]: a real value is the scaled one times the first, plus the second."""
    extremes: Array
    """[2, width], of the training data."""
    is_constant: Array | bool = False
    clips_in: bool = False
    clips_out: bool = False
    is_angle: bool = False
    """Whether it is given as sines and then cosines."""
    origin: slice | None = None
    """The state's columns that it is measured from."""
    is_pose: bool = False
    """Whether that is done in the frame of the state's pose, and not by subtracting."""

    @property
    def width(self) -> int:
        return int(self.units.shape[-1])

    @classmethod
    def bounded(
        cls, name: str, stated: Mapping[str, Any], ends: tuple[str, str], clips: bool
    ) -> Self:
        """The two statistics that `ends` names become -1 and 1."""
        (low, high), extremes = _arrays(name, stated, ends)
        units = np.array([high - low, high + low]) / 2
        return cls(name, " to ".join(ends), units, extremes, np.isclose(low, high), clips, True)

    @classmethod
    def by_deviation(cls, name: str, stated: Mapping[str, Any], clips: bool) -> Self:
        (mean, std), extremes = _arrays(name, stated, ("mean", "std"))
        units = np.where(std == 0, [[[1.0]], [[0.0]]], [std, mean])
        return cls(name, "mean and deviation", units, extremes, clips_in=clips)

    def unscaled(self) -> Self:
        units = np.array([[np.ones(self.width)], [np.zeros(self.width)]])
        return type(self)(self.name, "none", units, self.extremes)

    def scaled(self, values: Array) -> Array:
        """[steps, width]."""
        if self.is_angle:
            return np.hstack([np.sin(values), np.cos(values)])
        scale, offset = self.units
        inside = np.where(self.is_constant, 0, values - offset) / np.where(
            self.is_constant, 1, scale
        )
        return np.asarray(inside.clip(-1, 1) if self.clips_in else inside)


@dataclass(frozen=True, kw_only=True)
class Groups(Normalizer):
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

    def __iter__(self) -> Iterator[Span]:
        """Each group, with its columns."""
        end = 0
        for group in self.groups:
            yield group, slice(end, end := end + group.width)

    def __call__(self, values: Array) -> Array:
        rows = np.atleast_2d(values)
        scaled = np.hstack([group.scaled(rows[:, columns]) for group, columns in self])
        return scaled.reshape(*values.shape[:-1], -1).astype(np.float32)

    def units(self, width: int) -> Array:
        """[2, steps or 1, width]."""
        steps = max(group.units.shape[1] for group in self.groups)
        return np.dstack([np.broadcast_to(g.units, (2, steps, g.width)) for g in self.groups])

    def recorded(self) -> dict[str, Any]:
        return {"mode": self.mode, "groups": self.widths}


def state_groups(signals: Signals, statistics: Statistics, scaling: Scaling) -> Groups:
    modality, groups = signals.state, []
    angles = modality.sin_cos_embedding_keys if scaling.apply_sincos_state_encoding else None
    for name in modality.modality_keys:
        stated = _stated(statistics, "state", name)
        if name in (modality.mean_std_embedding_keys or ()):
            group = Group.by_deviation(name, stated, clips=False)
        else:
            group = Group.bounded(name, stated, _ends(scaling), scaling.clip_outliers)
        if group.units.shape[1] > 1:
            raise CalibError(f"The statistics of the state's {name} have several rows. {_FIX}")
        is_angle = name in (angles or ())
        groups.append(replace(group, rule="sine and cosine", is_angle=True) if is_angle else group)
    return Groups.of("state", groups)


def action_groups(signals: Signals, statistics: Statistics, scaling: Scaling, chunk: int) -> Groups:
    """A relative group has statistics for each step, and always goes by their extremes."""
    modality, groups = signals.action, []
    names = modality.modality_keys
    rules = modality.action_configs or [ActionRule()] * len(names)
    if len(rules) != len(names):
        raise CalibError(f"The checkpoint has {len(rules)} action_configs for {names}. Restore it.")
    for name, rule in zip(names, rules, strict=True):
        is_relative = scaling.use_relative_action and rule.rep.upper() == "RELATIVE"
        stated = _stated(statistics, "relative_action" if is_relative else "action", name)
        if name in (modality.mean_std_embedding_keys or ()):
            group = Group.by_deviation(name, stated, scaling.clip_outliers)
        else:
            ends = ("min", "max") if is_relative else _ends(scaling)
            group = Group.bounded(name, stated, ends, scaling.clip_outliers)
        if 1 < (steps := group.units.shape[1]) < chunk:
            raise CalibError(f"The statistics of {name} cover {steps} of {chunk} steps. {_FIX}")
        constant = np.atleast_2d(group.is_constant)[:chunk]
        group = replace(group, units=group.units[:, :chunk], is_constant=constant)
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


def _ends(scaling: Scaling) -> tuple[str, str]:
    return ("q01", "q99") if scaling.use_percentiles else ("min", "max")


def _stated(statistics: Statistics, kind: str, name: str) -> Mapping[str, Any]:
    if name not in statistics.get(kind, {}):
        raise CalibError(f"The checkpoint has no {kind} statistics for {name}. {_FIX}")
    return statistics[kind][name]


def _arrays(name: str, stated: Mapping[str, Any], pair: tuple[str, str]) -> tuple[Array, Array]:
    """The pair as [2, steps or 1, width], and the extremes over all steps."""
    values = np.array(sound_statistics(stated, (*pair, "min", "max"), name, _FIX))
    values = values.reshape(4, -1, np.atleast_1d(stated[pair[0]]).shape[-1])
    return values[:2], np.array([values[2].min(axis=0), values[3].max(axis=0)])
