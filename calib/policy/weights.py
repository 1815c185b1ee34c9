"""Gives a network its weights: all at once, or each block when it is called."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.files.arrays import StoredArray
from calib.nn.kernels import use_fast_linears
from calib.nn.network import Network
from calib.nn.tensors import to_torch

Read = Callable[[str], Tensor]
"""A tensor by its name, in any type and on any device."""


class TableInFile(nn.Module):
    """Looks rows up in the file, so that the token table is never loaded."""

    def __init__(self, stored: StoredArray) -> None:
        super().__init__()
        self._stored = stored

    def forward(self, ids: Tensor) -> Tensor:
        return to_torch(self._stored.map()[ids.cpu().numpy()], str(ids.device))


def check_weights(network: Network) -> None:
    """Download the files that hold its tensors, and refuse any that is missing or misshapen."""
    for name, parameter in network.named_parameters():
        _require_shape(name, network.tensors.shape(name), parameter)


def leave_table_in_file(network: Network) -> None:
    stored = network.tensors.stored(network.tensors.table)
    network.set_submodule(network.paths["table"], TableInFile(stored))


def load(
    network: Network,
    runtime: Runtime,
    *,
    fast: bool = True,
    streamed: Collection[str] = (),
    read: Read | None = None,
) -> Network:
    """`fast` swaps in kernels that give no gradients. Of the `streamed` blocks, only the one that
    was called last is in memory."""
    network.device, network.dtype = runtime.device, runtime.torch_dtype
    read = read or (lambda name: to_torch(network.tensors.stored(name).read()))
    for block in (name for names in network.parts.values() for name in names):
        if block not in streamed:
            _fill(network, block, read)
            if fast:  # At once, so that no more than a block is held twice.
                use_fast_linears(network.get_submodule(block))
    _fill(network, "", read, except_under=tuple(f"{block}." for block in streamed))
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer if buffer.is_mkldnn else buffer.to(runtime.device))
    _stream(network, streamed, read)
    return network.eval()


def fill(module: nn.Module, read: Read) -> None:
    """Give a module's parameters the tensors of their names, as they come."""
    for name, parameter in list(module.named_parameters()):
        _assign(module, name, _checked(name, read(name), parameter))


def _fill(network: Network, under: str, read: Read, except_under: tuple[str, ...] = ()) -> None:
    float32 = tuple(f"{path}." for path in network.in_float32)
    for name, parameter in _parameters(network, under):
        if parameter.is_meta and not name.startswith(except_under):
            dtype = torch.float32 if name.startswith(float32) else network.dtype
            value = _checked(name, read(name), parameter)
            # Rows of the table are cast when they are looked up, which gives the same values.
            is_table = name == network.tensors.table and value.itemsize < dtype.itemsize
            _assign(network, name, value.to(network.device, value.dtype if is_table else dtype))


def _stream(network: Network, blocks: Collection[str], read: Read) -> None:
    held: list[str] = []

    def bring(block: str) -> None:
        if held != [block]:
            for name, parameter in _parameters(network, held.pop()) if held else ():
                _assign(network, name, parameter.to("meta"))
            held.append(block)
            _fill(network, block, read)

    for block in blocks:
        network.get_submodule(block).register_forward_pre_hook(lambda *_, name=block: bring(name))


def _parameters(network: Network, under: str) -> Iterator[tuple[str, nn.Parameter]]:
    return iter(list(network.get_submodule(under).named_parameters(under)))


def _assign(root: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(path), attribute, nn.Parameter(value, requires_grad=False))


def _checked(name: str, value: Tensor, expected: Tensor) -> Tensor:
    _require_shape(name, tuple(value.shape), expected)
    return value


def _require_shape(name: str, shape: tuple[int, ...], expected: Tensor) -> None:
    if shape != tuple(expected.shape):
        raise CalibError(
            f"The tensor {name} has shape {list(shape)}, and the configuration implies "
            f"{list(expected.shape)}. Check model.checkpoint and model.base."
        )
