"""How much each row that a matrix computes matters to the action, by gradients.

Each block is run again on the way back, so only one block's weights are ever in memory.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.model import Inputs
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.weights import streamed
from calib.quantize.policy.frames import Frames


def row_effects(
    model: PolicyModel, frames: Frames, names: Collection[str], runtime: Runtime, seed: int
) -> dict[str, Tensor]:
    """By `<batch>/<matrix>`: for each output row, in the order of the calls, the squared gradient
    of one random projection of the answer. Its expectation is the row's effect on the answer."""
    network, effects = streamed(model.network("calibrate"), runtime), {}
    for block in map(network.get_submodule, network.blocks):
        block.forward = partial(_run_twice, block.forward)
    with progress("Effects on the action", len(frames), "frame") as bar:
        for number, batch in enumerate(frames.batches()):
            found = _effects(network, batch, names, np.random.default_rng([seed, number]))
            effects |= {f"{number}/{name}": values for name, values in found.items()}
            bar.update(len(batch))
    return effects


def _run_twice(forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    # No weight takes a gradient, so the graph starts at the first block's input.
    x = x if x.requires_grad else x.detach().requires_grad_()
    return checkpoint(partial(forward, **kwargs), x, *args, use_reentrant=False)


def _effects(
    network: Network, batch: Sequence[Inputs], names: Collection[str], random: np.random.Generator
) -> dict[str, Tensor]:
    calls: dict[str, list[Tensor]] = {name: [] for name in names}

    def watch(name: str, module: object, inputs: object, output: Tensor) -> None:
        effect = torch.zeros(output.shape[:-1].numel())

        def note(gradient: Tensor) -> None:
            effect.copy_(gradient.float().square().sum(dim=-1).flatten())

        calls[name].append(effect)
        output.requires_grad_().register_hook(note)

    layers = {name: network.get_submodule(name.removesuffix(".weight")) for name in names}
    hooks = [layer.register_forward_hook(partial(watch, name)) for name, layer in layers.items()]
    projection = _projection(network, batch, random)
    first_run = {name: list(effects) for name, effects in calls.items()}
    projection.backward()
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(effects) for name, effects in first_run.items()}


def _projection(network: Network, batch: Sequence[Inputs], random: np.random.Generator) -> Tensor:
    samples, terms = [inputs.sample for inputs in batch], []
    for sample, said in zip(samples, network.predict(samples, network.embed(batch)), strict=True):
        if said.logits is not None:
            # Its squared gradient is then the curvature of the KL divergence.
            logs = said.logits.float().log_softmax(dim=-1)
            answer = logs * (logs.detach() / 2).exp()
        elif said.actions is not None:
            scale = sample["action_units"][0].astype(np.float32)
            answer = said.actions[:, : len(scale)] * network.on_device(scale)
        else:
            assert said.values is not None
            answer = said.values
        signs = random.choice(np.array([-1, 1], np.float32), answer.shape)
        terms.append((answer * network.on_device(signs)).sum())
    return torch.stack(terms).sum()
