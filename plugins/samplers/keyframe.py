"""Chains of keyframes: start → k0, k0 → k1, …, as PerAct's replay buffer holds them."""

from bisect import bisect_right
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import NonNegativeFloat, PositiveInt

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.episodes import Signals
from calib.contracts.sampler import Pick, Pool
from calib.files.arrays import Array
from calib.plugins.samplers.episodes import EpisodeOptions, EpisodeSampler

FIXED_COUNT = 20
_STOPS_APART = 5
_MEDIAN_STEPS = 5
_ABOVE_NOISE = 5  # The running median of pure noise spans fewer standard deviations than this.
# People rarely stop dead, so a pause is any speed under this × stopping_delta × the episode's
# 90th-percentile speed.
_BRISK_SPEED = 2
# An episode gets at most this many stops that were derived from its motion, and a column that
# switches more often than this is not taken for a gripper.
_MOST_DERIVED = 8


class KeyframeOptions(EpisodeOptions):
    method: Literal["heuristic", "fixed_interval", "random"] = "heuristic"
    stopping_delta: NonNegativeFloat = 0.1
    augment_every: PositiveInt | None = None
    denoise: bool | None = None


class Keyframe(EpisodeSampler):
    options: KeyframeOptions
    more_picks = "Only the steps of its chains count; sampler.augment_every=N starts more chains."

    def fitting(self, pool: Pool, episodes: list[int]) -> list[int]:
        method = self.options.method
        least = 2 if method == "heuristic" else FIXED_COUNT
        found = [episode for episode in episodes if len(pool.episodes[episode].steps) >= least]
        why = f"sampler.method={method} needs {least} steps"
        if not found:
            raise CalibError(
                f"{why}, and no episode of {pool.name} is that long. Use another method or sampler."
            )
        if short := len(episodes) - len(found):
            warn(f"{why}, so {short} shorter episodes of {pool.name} are left out.")
        return found

    def picks(self, pool: Pool, episode: int, seed: int) -> list[Pick]:
        signals = pool.signals(episode)
        steps = signals.step.tolist()
        keyframes = [steps[row] for row in self._keyframes(signals, seed)]
        starts = steps[: -1 : self.options.augment_every or len(steps)]
        picks = [pick for start in starts for pick in _chain(episode, start, keyframes)]
        if pool.uses_targets:
            return picks
        distinct: dict[int, Pick] = {}
        for pick in picks:
            usable = pool.usable[episode]
            step = usable[max(0, bisect_right(usable, pick.step) - 1)]
            distinct.setdefault(step, replace(pick, steps=(step,)))
        return [distinct[step] for step in sorted(distinct)]

    def _keyframes(self, signals: Signals, seed: int) -> list[int]:
        if self.options.method == "fixed_interval":
            return fixed_interval(len(signals.step))
        if self.options.method == "random":
            return at_random(len(signals.step), seed)
        options = self.options
        denoise = options.frames is not None if options.denoise is None else options.denoise
        return heuristic(signals, options.stopping_delta, denoise)


def _chain(episode: int, start: int, keyframes: list[int]) -> list[Pick]:
    targets = [keyframe for keyframe in keyframes if keyframe > start]
    return [
        Pick(episode, (step,), target, position, terminal=target == targets[-1])
        for position, (step, target) in enumerate(zip([start, *targets], targets, strict=False))
    ]


def fixed_interval(length: int) -> list[int]:
    return list(range(0, length, length // FIXED_COUNT))


def at_random(length: int, seed: int) -> list[int]:
    # NumPy's legacy generator gives the same keyframes for a seed as PerAct does.
    chosen = np.random.RandomState(seed % 2**32).choice(length, FIXED_COUNT, replace=False)
    return sorted(chosen.tolist())


def heuristic(signals: Signals, stopping_delta: float, denoise: bool = False) -> list[int]:
    """The keyframes by PerAct's rule. Without joint velocities, stops are derived from the
    motion."""
    if signals.joint_velocities is not None and signals.gripper is not None:
        still = np.abs(signals.joint_velocities).max(axis=1) <= stopping_delta
        return _stops_and_changes(still, signals.gripper)
    gripper = _open_or_closed(signals, denoise)
    changes = np.flatnonzero(np.diff(gripper, axis=0).any(axis=1)) + 1
    return _stops_and_changes(_pauses(signals, stopping_delta, changes.tolist()), gripper)


def _stops_and_changes(still: Array, gripper: Array) -> list[int]:
    length, keyframes, last_stop = len(still), [], -_STOPS_APART
    for row in range(length):
        # The first two rows look back at the episode's end, as PerAct's do.
        settled = row < length - 2 and (gripper[[row - 2, row - 1, row + 1]] == gripper[row]).all()
        stopped = settled and still[row] and row - last_stop >= _STOPS_APART
        last_stop = row if stopped else last_stop
        if row > 0 and (stopped or row == length - 1 or (gripper[row] != gripper[row - 1]).any()):
            keyframes.append(row)
    if len(keyframes) > 1 and keyframes[-1] - keyframes[-2] == 1:
        del keyframes[-2]
    return keyframes


def _open_or_closed(signals: Signals, denoise: bool) -> Array:
    """Each gripper's state as 0 or 1, [steps, grippers], with hysteresis against jitter."""
    values = signals.gripper if signals.gripper is not None else _two_valued(signals, denoise)
    if len(values) > 2:  # Bridge's first row is a placeholder.
        values = np.concatenate([values[1:2], values[1:]])
    span = np.ptp(values, axis=0)
    # A gripper that holds something closes only part of the way, so its own range is the scale.
    level = np.where(span > 0.2, (values - values.min(axis=0)) / np.maximum(span, 0.2), 0)
    state = (level > 0.5).astype(np.int8)
    for row in range(1, len(level)):
        state[row] = np.where(np.abs(level[row] - 0.5) > 0.15, state[row], state[row - 1])
    return state


def _two_valued(signals: Signals, denoise: bool) -> Array:
    """Guess the grippers: each arm's last column, if it mostly rests at the ends of its range."""
    values = signals.action if signals.action is not None else signals.state
    if values is None:
        return np.zeros((len(signals.step), 0))
    width = values.shape[1]
    values = values[:, [width // 2 - 1, -1] if width >= 12 and width % 2 == 0 else [-1]]
    if denoise:
        values = _beyond_noise(values)
    level = (values - values.min(axis=0)) / np.maximum(np.ptp(values, axis=0), 1e-9)
    resting = (np.abs(level - 0.5) > 0.25).mean(axis=0) > 0.7
    calm = np.count_nonzero(np.diff(level > 0.5, axis=0), axis=0) <= _MOST_DERIVED
    return np.asarray(level[:, resting & calm])


def _beyond_noise(values: Array) -> Array:
    """The columns that move by more than their noise, smoothed in a way that keeps edges."""
    padded = np.pad(values, [(_MEDIAN_STEPS // 2,), (0,)], mode="reflect")
    smooth = np.median(sliding_window_view(padded, _MEDIAN_STEPS, axis=0), axis=-1)
    noise = np.sqrt(np.square(values - smooth).mean(axis=0))
    return np.asarray(smooth[:, np.ptp(smooth, axis=0) > _ABOVE_NOISE * noise])


def _pauses(signals: Signals, stopping_delta: float, changes: list[int]) -> Array:
    """Mark the slowest step of each pause. Speeds are relative, since units and frame rates
    vary."""
    length = len(signals.step)
    still = np.zeros(length, bool)
    moving = signals.pose[..., :3] if signals.pose is not None else signals.state
    if moving is None or length < 3:
        return still
    steps = np.diff(moving.reshape(length, -1).astype(np.float64), axis=0)
    wrapped = np.abs(np.abs(steps) - 2 * np.pi) < 0.5  # An angle that crossed ±π has not moved.
    speed = np.linalg.norm(np.where(wrapped, 0, steps), axis=1)
    slow = np.flatnonzero(speed <= stopping_delta * _BRISK_SPEED * np.quantile(speed, 0.9))
    taken, apart = [0, length - 1, *changes], max(_STOPS_APART, length // _MOST_DERIVED)
    for row in slow[np.argsort(speed[slow], kind="stable")].tolist():
        if all(abs(row - other) >= apart for other in taken):
            taken.append(row)
            still[row] = True
    return still
