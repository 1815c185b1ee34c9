"""The robots that a native EO-1 checkpoint describes in its `robot_config`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from calib.base.errors import CalibError, shortlist, suggest
from calib.contracts.column_names import flat_names
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal
from calib.processing.normalization import Normalizer
from calib.processing.robot import SIGNALS, Robot


class Robots:
    def __init__(self, settings: Mapping[str, Any], label: str) -> None:
        self._settings, self._label = settings, label
        self._mode = settings.get("state_mode") or "MEAN_STD"
        self.names: list[str] = list(settings.get("features") or ())

    def choose(self, asked: str | None, dataset: Dataset | None = None) -> str:
        """The robot that was asked for, the only one, or the only one named after the dataset."""
        known = self.names
        if not known:
            raise CalibError(
                f"{self._label} describes no robot (robot_config in its processor_config.json). "
                "Use a checkpoint that was fine-tuned on a robot's data."
            )
        if asked is not None:
            if (name := asked.replace("/", ".")) not in known:
                raise CalibError(
                    f"model.robot={name} is not in the checkpoint. {suggest(name, known)}"
                )
            return name
        alike = [name for name in known if dataset and f".{dataset.name}_" in f".{name}_"]
        if len(alike or known) > 1:
            raise CalibError(
                f"{self._label} knows several robots. Choose with model.robot: "
                f"{shortlist(known, 30)}. For example, add model.robot={(alike or known)[0]}"
            )
        return (alike or known)[0]

    def robot(self, name: str) -> Robot:
        settings = self._settings
        keys = {
            signal: {
                key: math.prod(settings["features"][name][key]["shape"])
                for key in settings[f"select_{signal}_keys"][name]
            }
            for signal in SIGNALS
        }
        features = settings["features"][name]
        names = {
            signal: [n for key in keys[signal] for n in flat_names(features[key].get("names"))]
            for signal in SIGNALS
        }
        normalizers = {s: self._normalizer(name, list(keys[s]), s) for s in SIGNALS}
        for signal, normalizer in normalizers.items():
            if normalizer.width not in (None, sum(keys[signal].values())):
                keys[signal] = {signal: normalizer.width or 0}  # The statistics are what runs.
        return Robot(settings["select_video_keys"][name], keys, normalizers, names=names)

    def unknown_robot(self, cameras: Sequence[str]) -> Robot:
        """A robot without statistics, which therefore takes those and its widths from a dataset."""
        normalizers = {
            s: Normalizer(self._mode, {}, always_add_eps=True, signal=s) for s in SIGNALS
        }
        return Robot(cameras, {signal: {} for signal in SIGNALS}, normalizers)

    def _normalizer(self, robot: str, keys: Sequence[str], signal: Signal) -> Normalizer:
        stated = [(self._settings.get("stats") or {}).get(robot, {}).get(key, {}) for key in keys]
        statistics = {
            name: [value for part in stated for value in _listed(part[name])]
            for name in ("mean", "std", "min", "max")
            if all(name in part for part in stated)
        }
        return Normalizer(self._mode, statistics, always_add_eps=True, signal=signal)


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]
