"""Building modules from a checkpoint's settings, without weights."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

_CHOOSES_CODE = re.compile(r"^_|model_type|architectures|auto_map|implementation|kernel")
_INITIALISERS = ("torch.nn.init", "transformers.initialization")  # The second patches the first.


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings for a transformers config, less any that choose which code runs."""
    return {k: copy.deepcopy(value) for k, value in config.items() if not _CHOOSES_CODE.search(k)}


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters made inside are on the meta device. Buffers, which no file holds, stay real."""

    def emptied(module: object, name: str, value: torch.Tensor) -> Any:
        return torch.nn.Parameter(value.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(emptied), _NoInitialValues():
        yield


class _NoInitialValues(TorchFunctionMode):
    """Skips random initialisation, which on the meta device takes longer than all the rest."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) in _INITIALISERS and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs)
