"""How far a saved compact policy is from its original, on held-out observations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.engine import answers as run_network
from calib.contracts.sample import Inputs
from calib.files.arrays import Array, StoredArray
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.policy.latency import latencies
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.policy.weights import Stored, release, streamed
from calib.quantize.inputs import Frames
from calib.quantize.measures import MeanErrors, action_columns, relative_error
from calib.quantize.streams import find_stacks, remembering, replacing

_WORST_SHOWN = 6
_TIMED_CALLS = 7
_LOADED_WHOLE = 2 * 10**9  # bytes. A larger original is only ever held a block at a time.


def measure_errors(
    original: PolicyModel,
    frames: Frames,
    saved: tuple[Policy, Frames],
    plain: Stored | None,
    runtime: Runtime,
    seed: int,
) -> dict[str, Any]:
    """`saved` is the compact policy as it loads, with the frames as its own files prepare them.
    `plain` gives the same types rounded to the nearest, unless that is what was saved."""
    tensors, compact = original.tensors, saved[0].network.tensors

    def with_weights(stored: Stored | None = None) -> Network:
        return streamed(original.network(), runtime, stored)

    def only(part: str) -> Stored:
        def stored(name: str) -> StoredArray:
            is_in_part = tensors.part(tensors.stored_name(name)) == part
            return (compact if is_in_part else tensors).stored(name)

        return stored

    assert compact.checkpoint.compact is not None
    parts = list(dict.fromkeys(map(tensors.part, compact.checkpoint.compact.types)))
    has_noise = frames.processors[0].noise_shape is not None
    runs = 2 + len(parts) + has_noise + (plain is not None)
    with progress("Measuring", runs * len(frames), "frame") as bar:
        stacks = find_stacks(whole := with_weights(), frames.inputs(0))
        towers = [s for s in stacks if set(s.blocks) <= set(whole.parts["vision"]) and s.blocks[1:]]
        seen: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)

        def answers(
            network: Network, tower: str, on: Frames = frames, noise_seed: int | None = None
        ) -> list[Array]:
            """The vision tower takes most of the time, so runs that have the same `tower` (the
            original, the compact or the plain one) share its outputs."""
            with replacing(network, remembering(towers, seen[tower])):
                return _answers(network, on, bar.update, noise_seed)

        def error_of(stored: Stored | None, tower: str, noise_seed: int | None = None) -> float:
            rough = answers(network := with_weights(stored), tower, frames, noise_seed)
            release(network)
            return relative_error(rough, exact)

        exact = answers(whole, "original")
        release(whole)
        figures = _breakdown(answers(saved[0].network, "compact", saved[1]), exact, frames)
        figures["error_by_part"] = {
            part: error_of(only(part), "compact" if part == "vision" else "original")
            for part in parts
        }
        figures["yardsticks"] = {
            "plain": error_of(plain, "plain") if plain else figures["relative_action_error"],
            "noise": error_of(None, "original", seed) if has_noise else None,
        }
    return figures


def measure_costs(
    original: PolicyModel, saved: Policy, frames: Frames, runtime: Runtime
) -> dict[str, Any]:
    """The weights' bytes in memory, and the seconds of one call, before and after."""
    network = original.network()
    held = sum(parameter.numel() for parameter in network.parameters()) * runtime.itemsize
    timed = {"compact": saved}
    if held <= _LOADED_WHOLE:
        timed["original"] = original.policy(runtime, frames.processors[0])
        held = timed["original"].nbytes
    seconds = latencies(list(timed.values()), frames.samples.observation(0), calls=_TIMED_CALLS)
    return {
        "memory_bytes": {"original": held, "compact": saved.nbytes},
        "latency_seconds": {"original": None} | dict(zip(timed, seconds, strict=True)),
    }


@torch.no_grad()
def _answers(
    network: Network,
    frames: Frames,
    advance: Callable[[int], object],
    noise_seed: int | None = None,
) -> list[Array]:
    engine, kind, found = TorchEngine(network), frames.processors[0].answer, {}
    for span in frames.full_spans:
        batch = [frames.inputs(index) for index in span]
        if noise_seed is not None:
            pairs = zip(span, batch, strict=True)
            batch = [_with_other_noise(inputs, [noise_seed, index]) for index, inputs in pairs]
        said = run_network(engine, network.of_equal_length(batch), [kind])
        for index, inputs, own in zip(span, batch, said, strict=True):
            normalized = engine.array(own[kind].reshape(len(own[kind]), -1))
            found[index] = frames.processors[index].actions(normalized, inputs.sample)
        advance(len(batch))
    answers = [found[index] for index in range(len(frames))]
    if not all(np.isfinite(answer).all() for answer in answers):
        raise CalibError(
            "The policy gives NaN or infinity on the holdout. Check the checkpoint's statistics "
            "and the data, or choose a larger type."
        )
    return answers


def _with_other_noise(inputs: Inputs, seed: list[int]) -> Inputs:
    noise = np.random.default_rng(seed).standard_normal(inputs.sample["noise"].shape, np.float32)
    return replace(inputs, sample=inputs.sample | {"noise": noise})


def _breakdown(rough: Sequence[Array], exact: Sequence[Array], frames: Frames) -> dict[str, Any]:
    answer, means, by_task = frames.processors[0].answer, MeanErrors(), defaultdict(list)
    for index, record in enumerate(frames.records):
        means.add(answer, rough[index], exact[index])
        by_task[record["task"]].append(index)
    # A frame's error is relative to a typical answer's size, or resting frames would look worst.
    typical = np.sqrt(np.mean([np.square(one, dtype=np.float64).sum() for one in exact])) or 1
    errors = [float(np.linalg.norm(a - b) / typical) for a, b in zip(rough, exact, strict=True)]
    return {
        **(_by_kind(rough, exact, frames) if answer == "actions" else {}),
        "answer": answer,
        "relative_action_error": relative_error(rough, exact),
        **means.figures(),
        "error_by_task": {
            task: relative_error([rough[n] for n in own], [exact[n] for n in own])
            for task, own in sorted(by_task.items())
        },
        "worst_frames": [
            {key: frames.records[n][key] for key in ("dataset", "episode", "step", "task")}
            | {"index": frames.indices[n], "error": errors[n]}
            for n in np.argsort(errors)[::-1][:_WORST_SHOWN].tolist()
        ],
    }


def _by_kind(rough: Sequence[Array], exact: Sequence[Array], frames: Frames) -> dict[str, Any]:
    """The gripper is judged on its own scale, which may be far smaller or larger than the arm's."""
    names, grippers = action_columns(frames.samples, width := exact[0].shape[-1])
    kinds = {"motion": [n for n in range(width) if n not in grippers], "gripper": grippers}
    errors = {
        kind: relative_error([a[..., columns] for a in rough], [b[..., columns] for b in exact])
        for kind, columns in kinds.items()
        if grippers and columns
    }
    return {"action_names": names, "error_by_kind": errors}
