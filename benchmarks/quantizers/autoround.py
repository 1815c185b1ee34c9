"""AutoRound's own tuning, through the call for one block that it offers to other tools.

Its settings are those of its recipe `light` unless more steps are asked for: 8 frames a step, the
rounding and the scales tuned, and each block fed by the tuned ones before it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from auto_round import AutoRound
from torch import Tensor, nn
from transformers import PretrainedConfig

from calib.base.runtime import Runtime
from calib.policy.weights import fill, read_tensor, streamed
from calib.quantize.inputs import Frames
from calib.quantize.policy.plan import PolicyPlan
from calib.quantize.stacks import find_stacks, tokens_of
from calib.quantize.streams import Stream

_FRAMES_A_STEP, _LIGHT_STEPS, _LIGHT_RATE = 8, 50, 5e-3


class _Layer(nn.Module):
    """A block as AutoRound calls one. Each of its samples is one of the block's calls."""

    def __init__(self, block: nn.Module, calls: Sequence[Any], layers: Sequence[str]) -> None:
        super().__init__()
        self.block, self._calls, self._layers = block, calls, layers

    def forward(self, hidden_states: Tensor, **_: object) -> Tensor:
        call = self._calls[int(hidden_states[0, 0, 0])]  # Only its number goes through AutoRound.
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in map(self.block.get_submodule, self._layers):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: seen.append(y)))
            output = tokens_of(self.block(*call.args, **call.keywords))
        # The last layer under an action expert gives only keys and values.
        return (torch.cat(seen, -1) if output is call.args[0] else output).flatten(0, -2)[None]


class _Model(nn.Module):
    dtype, device, config = torch.float32, torch.device("cpu"), PretrainedConfig(architectures=[])

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList([layer])


def tuned(
    plan: PolicyPlan,
    frames: Frames,
    waiting: dict[str, list[str]],
    scratch: Path,
    bits: int,
    group: int,
    steps: int = _LIGHT_STEPS,
) -> Iterator[Mapping[str, Tensor]]:
    frames.size = _FRAMES_A_STEP
    streams = [
        Stream(streamed(plan.model.network("calibrate"), Runtime()), frames, scratch / name)
        for name in ("tuned", "original")
    ]
    plain = plan.model.network("calibrate")
    for stack in find_stacks(streams[1].network, frames.inputs(0)):
        for stream in streams if waiting else ():
            stream.enter(stack)
        for block in stack.blocks if waiting else ():
            if names := waiting.pop(block, None):
                module = plain.get_submodule(block)
                fill(module, _reader(plan, block))
                paths = [n.removeprefix(block).removesuffix(".weight").lstrip(".") for n in names]
                calls = [
                    [call for n in range(len(frames.spans)) for call in stream.calls(block, n)]
                    for stream in streams
                ]
                layer = _tune(module, paths, calls, bits, group, steps)
                weights = [layer.get_submodule(path).weight.half() for path in paths]
                calls[0][0]()  # This brings the block into memory, where it takes the new weights.
                for name, weight in zip(names, weights, strict=True):
                    streams[0].layer(name).weight.copy_(weight)
                yield {n: w.view(torch.uint8) for n, w in zip(names, weights, strict=True)}
                module.to("meta")
            for stream in streams:
                stream.advance(block)


def _reader(plan: PolicyPlan, block: str) -> Callable[[str], Tensor]:
    return lambda name: read_tensor(plan.model.tensors.stored(f"{block}.{name}")).float().clone()


def _tune(
    block: nn.Module,
    paths: Sequence[str],
    calls: list[list[Any]],
    bits: int,
    group: int,
    steps: int,
) -> nn.Module:
    numbers = [torch.full((1, 1, 1), float(number)) for number in range(len(calls[0]))]
    wanted = list(map(_Layer(block, calls[1], paths), numbers))
    layer = _Layer(block, calls[0], paths)
    rounder = AutoRound(
        model=_Model(layer),
        tokenizer="",
        scheme={"bits": bits, "group_size": group, "sym": True, "data_type": "int"},
        iters=steps,
        lr=_LIGHT_RATE if steps == _LIGHT_STEPS else None,
        batch_size=1,
        device_map="cpu",
        amp=False,
        enable_torch_compile=False,
        enable_quanted_input=False,  # `layer` holds the tuned blocks' outputs itself.
    )
    with torch.enable_grad():
        inputs = [(((number,), {}),) for number in numbers]
        rounder.quantize_block(layer, inputs, auto_offload=False, reference_output=wanted)
    return layer.block
