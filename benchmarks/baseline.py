"""What the pipeline is compared with: the towers run the plain way, and the machine's own rate."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional

from calib.base.runtime import Runtime
from calib.files.checkpoint import Checkpoint
from calib.nn.tensors import to_torch

FRAME_GFLOP = 810  # two cameras at width 4096, without the unused blocks


def seconds_once(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run to warm up."""
    work()
    return median(seconds_once(work) for _ in range(repeats))


def matrix_gflops(dtype: torch.dtype) -> float:
    a, b = torch.randn(2, 2048, 2048).to(dtype)
    return 2 * 2048**3 / seconds(lambda: functional.linear(a, b), 9) / 1e9


def plain_frame(folder: Path, runtime: Runtime) -> Callable[[], None]:
    """One image at a time, every block, stock linear and attention calls, and nothing else."""
    checkpoint = Checkpoint(str(folder))
    loaded = {
        name: to_torch(checkpoint.tensor(name).read()).to(runtime.device, runtime.torch_dtype)
        for name in checkpoint.weight_map
        if "embed_tokens" not in name
    }

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, loaded[f"{name}.weight"], loaded[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(
            x, x.shape[-1:], loaded[f"{name}.weight"], loaded[f"{name}.bias"]
        )

    def scaled(x: torch.Tensor, name: str) -> torch.Tensor:
        return x * loaded[name] if name in loaded else x

    def tower(pixels: torch.Tensor, prefix: str, blocks: int) -> torch.Tensor:
        patches = functional.conv2d(pixels, loaded[f"{prefix}.patch_embed.proj.weight"], stride=14)
        x = patches.flatten(2).mT + loaded[f"{prefix}.pos_embed"]
        extra = (f"{prefix}.cls_token", f"{prefix}.reg_token")
        x = torch.cat([*(loaded[name] for name in extra if name in loaded), x], dim=1)
        for block in (f"{prefix}.blocks.{number}" for number in range(blocks)):
            qkv = linear(norm(x, f"{block}.norm1"), f"{block}.attn.qkv").unflatten(2, (3, 16, -1))
            seen = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            seen = linear(seen.transpose(1, 2).flatten(2), f"{block}.attn.proj")
            x = x + scaled(seen, f"{block}.ls1.scale_factor")
            inner = functional.gelu(linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
            x = x + scaled(linear(inner, f"{block}.mlp.fc2"), f"{block}.ls2.scale_factor")
        return x[:, -256:]

    @torch.inference_mode()
    def frame() -> None:
        for pixels in torch.randn(2, 1, 3, 224, 224).to(runtime.device, runtime.torch_dtype):
            towers = (("featurizer", 24), ("fused_featurizer", 27))
            x = torch.cat(
                [tower(pixels, f"vision_backbone.{name}", n) for name, n in towers], dim=2
            )
            x = functional.gelu(
                linear(functional.gelu(linear(x, "projector.fc1")), "projector.fc2")
            )
            linear(x, "projector.fc3").cpu()

    frame()  # To warm up.
    return frame
