"""Building modules from a checkpoint's settings, without weights."""

import copy
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

_CHOOSES_CODE = re.compile(r"^_|model_type|architectures|auto_map|implementation|kernel")


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings for a transformers config, less any that choose which code runs."""
    return {k: copy.deepcopy(value) for k, value in config.items() if not _CHOOSES_CODE.search(k)}


def without_weights() -> AbstractContextManager[Any]:
    """Parameters made inside are on the meta device. Buffers, which no file holds, stay real."""

    def emptied(module: object, name: str, value: torch.Tensor) -> Any:
        return torch.nn.Parameter(value.to("meta"), requires_grad=False)

    return register_module_parameter_registration_hook(emptied)
