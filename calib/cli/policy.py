"""`calib.load_policy` and its kin: the `model` group's options, from Python."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.cli.checkpoints import local_checkpoint
from calib.policy.model import PolicyModel
from calib.policy.policy import Origin, Policy
from calib.policy.recognition import open_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Location = str | PathLike[str]


def load_policy(checkpoint: Location, *, unpack: bool = False, **keys: Any) -> Policy:
    config, model, runtime = _open(checkpoint, **keys)
    policy = model.policy(runtime, unpack=unpack)
    policy.origin = Origin(config, runtime, unpack, model.network)
    return policy


def load_language_model(checkpoint: Location, **keys: Any) -> "PreTrainedModel":
    from calib.policy.stock_model import stock_language_model

    _, model, runtime = _open(checkpoint, **keys)
    return stock_language_model(model, runtime)


def activations(
    policy: Policy | Location,
    samples: Sequence[Any],
    layers: str | Sequence[str],
    segments: bool,
    batch_size: int | None,
    keys: Mapping[str, Any],
) -> Iterator[Any]:
    from calib.policy.weights import release
    from calib.sets.activations import activations

    if not isinstance(policy, Policy):
        found = activations(own := _streamed(policy, keys), samples, layers, segments, batch_size)
        weakref.finalize(found, release, own.network)  # A GPU may have kept all its blocks.
        return found
    if keys:
        raise CalibError(
            f"The policy is loaded already, so {min(keys)}= has no effect. Give it to load_policy."
        )
    return activations(policy, samples, layers, segments, batch_size)


def _streamed(checkpoint: Location, keys: Mapping[str, Any]) -> Policy:
    """A policy that reads each block when it is called. It is never handed out, because a change
    to its weights would be lost."""
    from calib.nn.engine import TorchEngine
    from calib.policy.weights import check_weights, streamed

    keys = {key: keys[key] for key in keys if key != "unpack"}  # Each block is unpacked anyway.
    config, model, runtime = _open(checkpoint, **keys)
    _require_tensors(model)
    check_weights(network := model.network())
    policy = Policy(model.deployed_processor(), TorchEngine(streamed(network, runtime)))
    policy.origin = Origin(config, runtime, True, model.network)
    return policy


def _require_tensors(model: PolicyModel) -> None:
    if model.checkpoint.is_onnx:
        raise CalibError(
            f"{model.checkpoint.label} runs in ONNX Runtime, so it has no torch network. Give the "
            "compact policy beside it."
        )


def _open(
    checkpoint: Location,
    *,
    model: str = "auto",
    device: str = "auto",
    dtype: Any = "float32",
    threads: int | None = None,
    **model_options: Any,
) -> tuple[dict[str, Any], PolicyModel, Runtime]:
    dtype = str(dtype).removeprefix("torch.")
    if dtype not in ("auto", "bfloat16", "float32"):
        raise CalibError(f"dtype={dtype} is not valid. Use float32, bfloat16 or auto.")
    if model_options.get("statistics") == "dataset":
        raise CalibError(
            "statistics=dataset needs a dataset, and a policy runs on its checkpoint's. "
            "Leave it out."
        )
    given = {"checkpoint": checkpoint, **model_options}
    given = {key: fspath(v) if isinstance(v, PathLike) else v for key, v in given.items()}
    given["checkpoint"] = local_checkpoint(str(given["checkpoint"]))
    opened = open_model(config := _preset(model) | given)
    if opened.checkpoint.source.commit is None:  # The program may change its working directory.
        config["checkpoint"] = opened.checkpoint.label
    return config, opened, opened.runtime(str(device), dtype, "auto", threads)


def _preset(name: str) -> dict[str, Any]:
    if name == "auto":  # A robot need not wait for Hydra.
        return {"plugin": name}

    from calib.cli.composition import compose_request
    from calib.cli.request import plugin_config

    return plugin_config(compose_request("config", [], {"model": name}), "model")
