"""Where and how a network computes: its device, dtype, batch size and threads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from calib.base import limits
from calib.base.errors import CalibError, first_line
from calib.base.notices import log

if TYPE_CHECKING:
    import torch

DType = Literal["bfloat16", "float32"]
_GPU_BATCH = 16


@dataclass(frozen=True)
class Runtime:
    device: str = "cpu"
    dtype: DType = "float32"
    batch_size: int = 1
    may_shrink: bool = False
    """Whether the batch may be halved when the device runs out of memory."""
    threads: int | None = None
    """How many of the CPU's threads compute. None leaves that to the engine."""

    def __post_init__(self) -> None:
        threads = self.threads
        if threads is not None and not (type(threads) is int and 1 <= threads <= limits.THREADS):
            raise CalibError(f"threads={threads} is not valid. Give from 1 to {limits.THREADS}.")

    @property
    def torch_dtype(self) -> "torch.dtype":
        import torch

        return torch.bfloat16 if self.dtype == "bfloat16" else torch.float32

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4


def resolve_runtime(
    device: str,
    dtype: DType | Literal["auto"],
    batch_size: int | Literal["auto"],
    threads: int | None = None,
) -> Runtime:
    """Replace each `auto` by what suits this machine."""
    device = resolve_device(device)
    if dtype == "auto":
        dtype = "bfloat16" if has_bfloat16(device) else "float32"
    if batch_size != "auto":
        return Runtime(device, dtype, batch_size, threads=threads)
    # On a CPU one sample's activations stay in the cache, and larger batches run slower.
    batch = 1 if device == "cpu" else _GPU_BATCH
    return Runtime(device, dtype, batch, may_shrink=True, threads=threads)


def resolve_device(device: str) -> str:
    """A device that has been seen to compute. For `auto`, the GPU if it does, else the CPU."""
    import torch

    if device != "auto":
        if reason := _why_unusable(device):
            raise CalibError(f"device={device} cannot be used: {reason}. Try device=auto.")
        return device
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        return "cpu"
    gpu = "cuda" if torch.cuda.is_available() else "mps"
    if reason := _why_unusable(gpu):
        log.warning(
            "The CPU is used, because the GPU cannot be: %s. Free its memory or install a build "
            "of torch that supports it; device=cpu silences this.",
            reason,
        )
        return "cpu"
    return gpu


def _why_unusable(device: str) -> str | None:
    """A card too old for this build of torch counts as available, and fails at its first kernel."""
    import torch

    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).cpu()
    except (RuntimeError, AssertionError, ImportError, torch.cuda.DeferredCudaCallError) as error:
        return first_line(error).split(". ")[0].rstrip(".")
    return None


def has_bfloat16(device: str) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    import torch

    if device.startswith("cuda"):
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device != "cpu":
        return False
    if torch.cpu._is_avx512_bf16_supported():  # ONEDNN_MAX_CPU_ISA may forbid its use.
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    # torch 2.10 does not list them.
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(features.get(name) for name in ("amx_bf16", "bf16"))


@contextmanager
def exact_float32() -> Iterator[None]:
    """Inside, float32 is computed as float32, never as TF32 or bfloat16.

    cuDNN's convolutions use TF32 by default, and a host program may have asked for more. Other
    types are not affected. The settings belong to the process, and are put back on leaving.
    It can also be used as a decorator.
    """
    import torch

    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv)
    with ExitStack() as restoring:
        # From general to particular, so that a setting that only inherits goes on inheriting.
        for scope in (backends, cudnn, *operations, onednn.rnn):
            if scope.fp32_precision != "ieee":
                restoring.callback(setattr, scope, "fp32_precision", scope.fp32_precision)
                scope.fp32_precision = "ieee"
        yield


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Inside, torch computes on this many threads. A host program gets its own number back."""
    if count is None:
        yield
        return
    import torch

    outer = torch.get_num_threads()
    with ExitStack() as restoring:
        if count != outer:
            restoring.callback(torch.set_num_threads, outer)
            torch.set_num_threads(count)
        yield
