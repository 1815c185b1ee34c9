"""`calib.load_policy`: the `model` group's options, from Python."""

from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.cli.checkpoints import local_checkpoint
from calib.policy.recognition import open_model

if TYPE_CHECKING:
    from calib.policy.policy import Policy


def load_policy(
    checkpoint: str | PathLike[str],
    *,
    model: str = "auto",
    device: str = "auto",
    dtype: Any = "float32",
    unpack: bool = False,
    threads: int | None = None,
    **model_options: Any,
) -> "Policy":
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
    opened = open_model(_preset(model) | given)
    return opened.policy(opened.runtime(str(device), dtype, "auto", threads), unpack=unpack)


def _preset(name: str) -> dict[str, Any]:
    if name == "auto":  # A robot need not wait for Hydra.
        return {"plugin": name}

    from calib.cli.composition import compose_request
    from calib.cli.request import plugin_config

    return plugin_config(compose_request("config", [], {"model": name}), "model")
