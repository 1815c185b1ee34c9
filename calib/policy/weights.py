"""Checks a checkpoint's tensors against a network, and loads them whole or a block at a time."""

import ctypes
import platform
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.files.arrays import ComputedArray, StoredArray
from calib.files.compact import PackedArray
from calib.files.weight_files import already_quantized, require_float, require_no_scales
from calib.nn.blocks import decode
from calib.nn.changes import replace_module
from calib.nn.input_forms import InputForm
from calib.nn.kernels import RoughLinear, use_fast_linears, use_plain_weights
from calib.nn.network import Network
from calib.nn.packed import PackedLinear, PackedTable, saves_memory
from calib.nn.tensors import to_torch
from calib.policy.memory import has_room_to_spare

Read = Callable[[str], Tensor]
"""Gives a tensor by its name, in any type and on any device."""
Stored = Callable[[str], StoredArray]

_MOST_WEIGHTS_WIDENED = 10**9


class TableInFile(nn.Module):
    """Looks rows up in the file, so that the token table is never loaded."""

    def __init__(self, stored: StoredArray) -> None:
        super().__init__()
        is_computed = isinstance(stored, ComputedArray)  # It is then computed once, and held.
        self._rows = cache(stored.map) if is_computed else stored.map

    def forward(self, ids: Tensor) -> Tensor:
        return to_torch(self._rows()[ids.cpu().numpy()], str(ids.device))


def read_tensor(stored: StoredArray, decode_on: str = "cpu") -> Tensor:
    """A tensor in its stored type. A packed matrix goes to that device, and becomes float32."""
    if isinstance(stored, PackedArray):
        return decoded(stored, to_torch(stored.blocks(), decode_on), InputForm.of(stored))
    return to_torch(stored.read())


def decoded(stored: PackedArray, rows: Tensor, form: InputForm | None) -> Tensor:
    """Some of a matrix's packed rows, as the float32 weights of a plain linear layer."""
    values = decode(rows, stored.kind, stored.shape[1])
    return (form.plain_weight(values) if form else values).contiguous()


def check_weights(network: Network) -> None:
    """Download the files that hold its tensors. Refuse any that is missing, misshapen or not a
    float, and any that the checkpoint has beside them and that would be passed over."""
    tensors = network.tensors
    for name, parameter in network.named_parameters():
        require_float(tensors.checkpoint.label, name, stored := tensors.stored(name))
        _require_shape(name, stored.shape, parameter)
    _account_for_tensors(network)


def leave_table_in_file(network: Network, stored: StoredArray | None = None) -> None:
    """Replace the token table with one that is not loaded. A packed one is small, and is held."""
    stored = stored or network.tensors.stored(network.tensors.table)
    table: nn.Module = TableInFile(stored)
    if isinstance(stored, PackedArray):
        table = PackedTable(to_torch(stored.blocks()), stored.kind, stored.shape[1])
    replace_module(network, network.paths["table"], table)


def load(network: Network, runtime: Runtime, *, fast: bool = True, unpack: bool = False) -> Network:
    """Load all the weights. `fast` swaps in layers that give no gradients, and keeps packed
    matrices packed unless `unpack` is set. Those that round their inputs always stay packed."""
    stored = network.tensors.stored
    network.device, network.dtype = runtime.device, runtime.torch_dtype
    if fast and isinstance(stored(network.tensors.table), PackedArray):
        leave_table_in_file(network)
    wide = may_widen(network, runtime)
    for block in network.blocks:
        _use_packed_linears(network, block, every=fast and not unpack, wide=wide)
        if fast:
            _fill(network, block, lambda name: read_tensor(stored(name), runtime.device))
            use_fast_linears(network, block)  # Block by block, so that little is held twice.
    return stream(network, runtime, (), lambda name: read_tensor(stored(name), runtime.device))


def may_widen(network: Network, runtime: Runtime) -> bool:
    """Whether packed weights may take up to 12 bits each, for speed. That is under half of what
    they take in float32 alone, and a large policy was quantized because memory is short."""
    weights = sum(parameter.numel() for parameter in network.parameters())
    return runtime.dtype == "float32" and weights <= _MOST_WEIGHTS_WIDENED


def streamed(
    network: Network,
    runtime: Runtime,
    stored: Stored | None = None,
    rounds_inputs: bool = True,
    keep: bool = False,
) -> Network:
    """`stream` every block. `stored` can give other tensors than the checkpoint's. Without
    `rounds_inputs`, a W8A8 layer has its rounded weights and takes its input as it is."""
    find = stored or network.tensors.stored
    leave_table_in_file(network, find(network.tensors.table))
    stream(network, runtime, network.blocks, lambda n: read_tensor(find(n), runtime.device), keep)
    for name, layer in network.named_modules() if rounds_inputs else ():
        is_linear = isinstance(layer, nn.Linear)
        if is_linear and (form := InputForm.of(find(f"{name}.weight"), runtime.device)):
            layer.forward = partial(_on_rounded, form, layer.forward)
    return network


def _on_rounded(form: InputForm, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return forward(form.plain_rounded(x))


def release(network: Network) -> None:
    """Free the weights now. A streamed network refers to itself, so they would otherwise wait for
    the garbage collector."""
    network.to("meta")
    if platform.libc_ver()[0] == "glibc":  # It keeps gigabytes that lie between pieces in use.
        ctypes.CDLL(None).malloc_trim(0)


def stream(
    network: Network, runtime: Runtime, blocks: Collection[str], read: Read, keep: bool = False
) -> Network:
    """Load all but these blocks. Each of those is read when it is called. Without `keep`, it stays
    only while the device has room to spare."""
    network.device, network.dtype = runtime.device, runtime.torch_dtype
    held: list[str] = []
    # These are made once. Small, lasting objects that were made between the loads would split the
    # heap's free pieces, so that each block took new memory.
    empty = {name: _frozen(value.to("meta")) for name, value in network.named_parameters()}

    def bring(block: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if block not in held:
            # Blocks are called in a cycle, so the latest is the one that can wait longest.
            while held and not (keep or has_room_to_spare(runtime.device)):
                for name, _ in _parameters(network, held.pop()):
                    _assign(network, name, empty[name])
            _fill(network, block, read)
            held.append(block)
        return forward(*args, **kwargs)

    for name in blocks:
        use_plain_weights(block := network.get_submodule(name))
        block.forward = partial(bring, name, block.forward)
    _fill(network, "", read, except_under=tuple(f"{block}." for block in blocks))
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer if buffer.is_mkldnn else buffer.to(runtime.device))
    return network.eval()


def fill(module: nn.Module, read: Read) -> None:
    """Give a module's parameters the tensors of their names, as they come."""
    for name, parameter in list(module.named_parameters()):
        _assign(module, name, _frozen(_checked(name, read(name), parameter)))


def _fill(network: Network, under: str, read: Read, except_under: tuple[str, ...] = ()) -> None:
    for name, parameter in _parameters(network, under):
        if parameter.is_meta and not name.startswith(except_under):
            value, dtype = _checked(name, read(name), parameter), _dtype_of(network, name)
            narrower = value.dtype if value.itemsize < dtype.itemsize else dtype
            sent = value.to(network.device, narrower)
            # Rows of the table are cast when they are looked up, which gives the same values.
            is_table = name == network.tensors.table
            _assign(network, name, _frozen(sent if is_table else sent.to(dtype)))


def _dtype_of(network: Network, name: str) -> torch.dtype:
    path, _, attribute = name.rpartition(".")
    if attribute == "weight" and isinstance(network.get_submodule(path), RoughLinear):
        return torch.bfloat16
    is_kept = any(name.startswith(f"{kept}.") for kept in network.in_float32)
    return torch.float32 if is_kept else network.dtype


def _use_packed_linears(network: Network, block: str, every: bool, wide: bool) -> None:
    tensors = network.tensors
    for name, module in list(network.get_submodule(block).named_modules(prefix=block)):
        stored = tensors.stored(f"{name}.weight") if isinstance(module, nn.Linear) else None
        if not isinstance(stored, PackedArray):
            continue
        if stored.input_form or (every and saves_memory(stored.kind, network.dtype)):
            bias = None if module.bias is None else read_tensor(tensors.stored(f"{name}.bias"))
            blocks = to_torch(stored.blocks(), network.device)
            form = InputForm.of(stored, network.device)
            packed = PackedLinear(blocks, stored.kind, stored.shape[1], bias, form=form, wide=wide)
            replace_module(network, name, packed)


def _parameters(network: Network, under: str) -> list[tuple[str, nn.Parameter]]:
    """A block's own parameters, without those of the blocks inside it. For "", all there are."""
    found = network.get_submodule(under).named_parameters(under)
    return [(name, value) for name, value in found if under in ("", network.block_of(name))]


def _frozen(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value, requires_grad=False)


def _assign(root: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(root.get_submodule(path), attribute, parameter)


def _checked(name: str, value: Tensor, expected: Tensor) -> Tensor:
    if not value.is_floating_point():
        raise already_quantized("The checkpoint", f"{name} is of type {value.dtype}")
    _require_shape(name, tuple(value.shape), expected)
    return value


def _require_shape(name: str, shape: tuple[int, ...], expected: Tensor) -> None:
    if shape != tuple(expected.shape):
        raise CalibError(
            f"The tensor {name} has shape {list(shape)}, and the configuration implies "
            f"{list(expected.shape)}. Check model.checkpoint and model.base."
        )


def _account_for_tensors(network: Network) -> None:
    """Refuse a tensor that would change a module which the network runs, if it were read.

    Such are a bias, a scale, a layer beyond the configuration's, and LoRA without its matrix.
    Call it once the parameters were looked up. A network that is built for sets judges only its
    own modules, since the others do not change its embeddings.
    """
    tensors, checkpoint = network.tensors, network.tensors.checkpoint
    if checkpoint.compact:  # Its tensors were accounted for when it was made.
        if tensors.table == tensors.lm_head and tensors.embed_tokens in checkpoint.compact.unread:
            warn(
                f"An earlier calib gave {checkpoint.label} its lm_head as the token table. If the "
                "fine-tune trained its language model, that is the wrong table. Quantize it again."
            )
        return
    own = {name for name, _ in (*network.named_parameters(), *network.named_buffers())}
    paths = network.paths.values()
    held = set(checkpoint.weight_map).union(*map(checkpoint.names_under, paths))
    held -= {*own, *checkpoint.consulted, tensors.embed_tokens, tensors.lm_head}
    unknown = sorted(name for name in held if not tensors.is_unread(name))
    require_no_scales(checkpoint.label, unknown)

    layers = {name.rpartition(".")[0] for name in own if "." in name}
    beside = {n for n in unknown if n.rpartition(".")[0] in layers or ".lora_" in n}
    if tensors.unread is None:  # A plugin that lists nothing may leave out layers on purpose.
        stacks = ((n, m) for n, m in network.named_modules() if isinstance(m, nn.ModuleList))
        refused, doubtful = beside, _under(unknown, (f"{n}.{len(stack)}" for n, stack in stacks))
    else:
        is_whole = network.use in ("act", "calibrate")
        refused, doubtful = beside | _under(unknown, paths), set(unknown if is_whole else ())
    if refused:
        raise CalibError(
            f"{checkpoint.label} holds {shortlist(sorted(refused), 3)}, for which the model that "
            "its configuration describes has no place. Use the configuration and the weights of "
            f"one training run. If they are only left over, add 'model.ignore=[{min(refused)},…]'."
        )
    if doubtful:
        warn(
            f"{checkpoint.label} holds {shortlist(sorted(doubtful), 3)}, which this model does not "
            "read. If it was trained with changed code that does, its actions here are not the "
            f"trained ones. Otherwise add 'model.ignore=[{min(doubtful)},…]'."
        )


def _under(names: Iterable[str], paths: Iterable[str]) -> set[str]:
    starts = tuple(f"{path}." for path in paths)
    return {name for name in names if name.startswith(starts)}
