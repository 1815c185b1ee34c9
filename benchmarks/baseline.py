"""What building a set is compared with: the towers, run the plain way."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional
from transformers import AutoConfig
from transformers.models.idefics3 import modeling_idefics3 as idefics3

from calib.base.runtime import Runtime
from calib.files.checkpoint import Checkpoint
from calib.nn.tensors import to_torch

clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
"""On one thread, processor time leaves out the waits that other processes cause."""


def seconds_once(work: Callable[[], object]) -> float:
    started = clock()
    work()
    return clock() - started


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run to warm up."""
    work()
    return median(seconds_once(work) for _ in range(repeats))


def plain_smolvlm_frame(checkpoint: str, runtime: Runtime) -> Callable[[], None]:
    """transformers' own tower and connector, with random weights, one image at a time."""
    config = AutoConfig.from_pretrained(checkpoint)
    config.vision_config._attn_implementation = "sdpa"
    tower, connector = (
        module.to(runtime.device, runtime.torch_dtype).eval()
        for module in (
            idefics3.Idefics3VisionTransformer(config.vision_config),
            idefics3.Idefics3Connector(config),
        )
    )
    side = config.vision_config.image_size

    @torch.inference_mode()
    def frame() -> None:
        for pixels in torch.randn(2, 1, 3, side, side).to(runtime.device, runtime.torch_dtype):
            connector(tower(pixels).last_hidden_state).cpu()

    frame()  # To warm up.
    return frame


def plain_openvla_frame(folder: Path, runtime: Runtime) -> Callable[[], None]:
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
