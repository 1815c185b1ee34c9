"""What a user may have done to a network besides changing its weights' values."""

from collections.abc import Iterator
from inspect import isfunction
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

# torch has no public way to list a module's hooks.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_NOT_SETTINGS = ("training", "device", "_is_hf_initialized")


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all the modules of this process."""
    return any(getattr(every_module, f"_global{kind}") for kind in _HOOKS)


def is_hooked(module: nn.Module) -> bool:
    """Whether its calls pass through a hook, or through a `forward` that was set on it."""
    has_own = any(getattr(module, kind) for kind in _HOOKS)
    return has_own or "forward" in vars(module) or has_global_hooks()


def hooked(root: nn.Module) -> list[str]:
    """The modules that have a hook, and the methods that were replaced on a module."""
    names: list[str] = []
    for path, module in root.named_modules():
        own = (key for key in vars(module) if isfunction(getattr(type(module), key, None)))
        patched = [f"{path}.{key}".lstrip(".") for key in own]
        names += [path or "the network"] if is_hooked(module) else patched
    return names


def replace_module(root: nn.Module, name: str, new: nn.Module) -> None:
    """Put a module in the place of another, whose hooks it takes over."""
    old = vars(root.get_submodule(name))
    vars(new).update({key: hooks for key, hooks in old.items() if key.startswith(_HOOKS)})
    root.set_submodule(name, new)


def rebuilt(root: nn.Module, original: nn.Module) -> list[str]:
    """The modules, parameters, buffers and settings in which one module differs from another.
    The parameters' values are not compared."""
    ours, theirs = dict(_structure(root)), dict(_structure(original))
    return [name for name in ours | theirs if not _are_same(ours.get(name), theirs.get(name))]


def _structure(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in root.named_modules(remove_duplicate=False):
        yield path, type(module)
        for name, value in vars(module).items():
            if isinstance(value, int | float | str) and name not in _NOT_SETTINGS:
                yield f"{path}.{name}".lstrip("."), value
    for name, parameter in root.named_parameters(remove_duplicate=False):
        yield name, (type(parameter), parameter.shape)  # A subclass may round its layer's inputs.
    yield from root.named_buffers(remove_duplicate=False)


def _are_same(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return torch.equal(first.cpu(), second.cpu())
    return type(first) is type(second) and first == second
