"""Calibration sets for robot policies, and quantizing, evaluating and serving those policies.

The functions here import what they need when called, so that importing `calib` costs nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_exhaustion
from calib.base.version import __version__ as __version__

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from os import PathLike

    from transformers import PreTrainedModel

    from calib.contracts.conventions import CONVENTIONS
    from calib.contracts.dataset import Dataset
    from calib.contracts.guidance import Overlap
    from calib.contracts.observation import Observation
    from calib.contracts.sample import Segment
    from calib.evaluate.results import Evaluation
    from calib.policy.policy import Policy
    from calib.quantize.result import Result
    from calib.sets.calibration_set import CalibrationSet

__all__ = [
    "CONVENTIONS",
    "CalibError",
    "Observation",
    "Overlap",
    "Segment",
    "activations",
    "collect",
    "evaluate_policy",
    "load",
    "load_language_model",
    "load_policy",
    "open_dataset",
    "quantize_policy",
]


def __getattr__(name: str) -> object:
    """These need NumPy, so they too are imported only when they are asked for."""
    if name not in ("CONVENTIONS", "Observation", "Overlap", "Segment"):
        raise AttributeError(f"module 'calib' has no attribute {name!r}")
    return getattr(import_module("calib.plugin"), name)


@explaining_exhaustion()
def load(
    path: str | PathLike[str], attention: Literal["causal", "bidirectional"] | None = None
) -> CalibrationSet:
    """Open a set: its folder, any of its files, or `wandb://ENTITY/PROJECT/NAME:ALIAS`.

    `attention` supplies the pattern that a bare `.bin` from the original script does not record.
    """
    from calib.tracking.artifacts import load_set

    return load_set(path, attention)


@explaining_exhaustion()
def open_dataset(path: str | PathLike[str], split: str | None = None, **options: Any) -> Dataset:
    """Open a dataset of any known format. Keywords are the `dataset.*` keys."""
    from calib.contracts.opening import build_dataset

    return build_dataset({"plugin": "auto", "path": str(path), "split": split, **options})


@explaining_exhaustion()
def collect(*overrides: str, **keys: Any) -> CalibrationSet:
    """Build a set as `python -m calib OVERRIDES` does, and return it loaded.

    Keywords are overrides too: `collect(model="smolvla", dataset={"path": p})`.
    """
    from calib.cli.build import collect_set

    return collect_set(overrides, keys)


@explaining_exhaustion()
def load_policy(
    checkpoint: str | PathLike[str],
    *,
    model: str = "auto",
    device: str = "auto",
    dtype: str = "float32",
    unpack: bool = False,
    threads: int | None = None,
    **model_options: Any,
) -> Policy:
    """Load a whole policy, whose model is told from its files. Keywords are the `model.*` keys.

    `unpack` expands a compact policy's matrices once, for the original's speed and memory.
    """
    from calib.cli import policy

    how: dict[str, Any] = {"device": device, "dtype": dtype, "unpack": unpack, "threads": threads}
    return policy.load_policy(checkpoint, model=model, **how, **model_options)


@explaining_exhaustion()
def load_language_model(
    checkpoint: str | PathLike[str],
    *,
    model: str = "auto",
    device: str = "cpu",
    dtype: str = "float32",
    **model_options: Any,
) -> PreTrainedModel:
    """A policy's language model as one of transformers' own, which takes `samples.dataloader()`.

    The keywords are those of `load_policy`.
    """
    from calib.cli import policy

    how: dict[str, Any] = {"model": model, "device": device, "dtype": dtype}
    return policy.load_language_model(checkpoint, **how, **model_options)


@explaining_exhaustion()
def activations(
    policy: Policy | str | PathLike[str],
    samples: Sequence[Any],
    layers: str | Sequence[str] = "*",
    *,
    segments: bool = False,
    batch_size: int | None = None,
    **keys: Any,
) -> Iterator[Any]:
    """Run a policy on a set, and yield `name, x` for each call of a linear layer that `layers`
    matches. `x` is that call's input, as [tokens, width]. `segments` adds each token's `Segment`.

    Given a checkpoint in place of a policy, it holds only one block's weights at a time. It then
    takes the keywords of `load_policy`.
    """
    from calib.cli.policy import activations as run

    return run(policy, samples, layers, segments, batch_size, keys)


@explaining_exhaustion()
def quantize_policy(*overrides: str, **keys: Any) -> Result:
    """Make a compact policy as `calib quantize OVERRIDES` does. Keywords are as in `collect`.

    `method` may also be a `calib.plugin.Method`, its class, or a function like its `round`.
    """
    from calib.cli.quantize import quantize_policy as run

    return run(overrides, keys)


@explaining_exhaustion()
def evaluate_policy(
    *overrides: str, policy: Policy | None = None, **keys: Any
) -> Evaluation[Any, Any]:
    """Measure a policy as `calib evaluate OVERRIDES` does. Keywords are as in `collect`.

    A loaded `policy` is played as it is, with its hooks and its changed weights.
    """
    from calib.cli.evaluate import evaluate_policy as run

    return run(overrides, keys, policy)
