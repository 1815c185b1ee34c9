"""Where and how embeddings are computed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from calib.base.errors import CalibError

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

    @property
    def torch_dtype(self) -> "torch.dtype":
        import torch

        return torch.bfloat16 if self.dtype == "bfloat16" else torch.float32

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4


def resolve_runtime(
    device: str, dtype: DType | Literal["auto"], batch_size: int | Literal["auto"]
) -> Runtime:
    """Replace each `auto` by what suits this machine."""
    device = resolve_device(device)
    if dtype == "auto":
        dtype = "bfloat16" if has_bfloat16(device) else "float32"
    if batch_size != "auto":
        return Runtime(device, dtype, batch_size)
    # On a CPU one sample's activations stay in the cache, and larger batches run slower.
    return Runtime(device, dtype, 1 if device == "cpu" else _GPU_BATCH, may_shrink=True)


def resolve_device(device: str) -> str:
    import torch

    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise CalibError(f"device={device} cannot be used: {reason}. Try device=auto.") from None
    return device


def has_bfloat16(device: str) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    import torch

    if device.startswith("cuda"):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities() if device == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
