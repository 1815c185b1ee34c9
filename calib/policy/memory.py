"""Whether a policy fits its device. The size of its weights is known before any is loaded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import psutil
import torch

from calib.base.exhaustion import FullMemoryError, explaining_a_full_memory, memory_advice
from calib.base.runtime import Runtime
from calib.base.terminal import format_size
from calib.files.compact import PackedArray
from calib.nn.network import Network

_WORKING_BYTES = 2**33  # Rounding a 7B layer takes 6 GB.


@contextmanager
def loading(network: Network, runtime: Runtime, unpack: bool = False) -> Iterator[None]:
    """Refuse weights that cannot fit, and explain it if they do not fit all the same."""
    require_memory(network, runtime, unpack)
    with running(runtime, unpack):
        yield


def running(runtime: Runtime, unpack: bool = False, batch: int = 1) -> AbstractContextManager[None]:
    """Explain a full memory. Give `batch` only where the user has the key `batch_size`."""
    smaller = [f"batch_size={batch // 2}"] if batch > 1 else []
    return explaining_a_full_memory(*smaller, *_fixes(runtime, unpack))


def require_memory(network: Network, runtime: Runtime, unpack: bool = False) -> None:
    needed, free = weight_bytes(network, runtime, unpack), free_bytes(runtime.device)
    if free is not None and needed > free:
        elsewhere = [] if runtime.device == "cpu" else ["device=cpu"]
        raise FullMemoryError(
            f"The weights of {network.tensors.checkpoint.label} take {format_size(needed)} in "
            f"{runtime.dtype}, and {runtime.device} has memory for {format_size(free)}. "
            + memory_advice((*_fixes(runtime, unpack), *elsewhere))
        )


def weight_bytes(network: Network, runtime: Runtime, unpack: bool = False) -> int:
    """The least that the loaded weights take. A token table stays as small as it is stored."""
    total = 0
    for name, parameter in network.named_parameters():
        stored, expanded = network.tensors.stored(name), parameter.numel() * runtime.itemsize
        stays = name == network.tensors.table or (isinstance(stored, PackedArray) and not unpack)
        total += min(stored.nbytes, expanded) if stays else expanded
    return total


def free_bytes(device: str) -> int | None:
    """The memory that this process could still take on a device, if that is known."""
    if device.startswith("cuda"):
        held_in_reserve = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_in_reserve
    if device.startswith(("cpu", "mps")):  # Apple's GPU shares the machine's memory.
        # Other programs can be swapped out to make room, so all of it counts.
        return int(psutil.virtual_memory().total + psutil.swap_memory().total)
    return None


def has_room_to_spare(device: str) -> bool:
    """Whether a GPU can keep weights that could be read again. Half of its memory stays free for
    the work itself, and at least 8 GiB. A CPU keeps none, since the system caches the files."""
    if device.startswith("cuda"):
        free, total = free_bytes(device) or 0, torch.cuda.mem_get_info(device)[1]
    elif device.startswith("mps"):
        shared = psutil.virtual_memory()
        free, total = shared.available, shared.total
    else:
        return False
    return free > max(total // 2, _WORKING_BYTES)


def _fixes(runtime: Runtime, unpack: bool) -> list[str]:
    fixes = {"unpack=false": unpack, "dtype=bfloat16": runtime.dtype == "float32"}
    return [fix for fix, applies in fixes.items() if applies]
