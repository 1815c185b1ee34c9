"""Running out of memory, as a message."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from calib.base.errors import CalibError


@contextmanager
def explaining_a_full_memory(device: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's allocator for the CPU raises a plain RuntimeError.
        on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not (on_host or isinstance(error, torch.OutOfMemoryError)):
            raise
        place, fix = ("This machine", "") if on_host else (device, ", or use device=cpu")
        raise CalibError(
            f"{place} ran out of memory while quantizing. Free some, then run the same command "
            f"to continue{fix}."
        ) from None
