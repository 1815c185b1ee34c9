"""How far a saved compact policy is from its original, on held-out observations."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.policy.weights import Stored, release, streamed
from calib.quantize.holdout import action_columns
from calib.quantize.policy.frames import Frames
from calib.quantize.policy.stacks import find_stacks, remembering, replacing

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
    packed = (name for name, record in compact.checkpoint.compact.tensors.items() if record.type)
    parts = list(dict.fromkeys(map(tensors.part, packed)))
    has_noise = frames.processors[0].noise_shape is not None
    runs = 2 + len(parts) + has_noise + (plain is not None)
    with progress("Measuring", runs * len(frames), "frame") as bar:
        with torch.no_grad():
            stacks = find_stacks(whole := with_weights(), frames.inputs(0))
        towers = [s for s in stacks if set(s.blocks) <= set(whole.parts["vision"]) and s.blocks[1:]]
        seen: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)

        def answers(
            network: Network, tower: str, on: Frames = frames, noise_seed: int | None = None
        ) -> list[Array]:
            """The tower takes most of the time, and these runs have only three between them."""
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
    seconds = dict(zip(timed, _latencies(list(timed.values()), frames), strict=True))
    return {
        "memory_bytes": {"original": held, "compact": saved.nbytes},
        "latency_seconds": {"original": None} | seconds,
    }


def relative_error(rough: Sequence[Array], exact: Sequence[Array]) -> float:
    """L2 over all frames together."""
    error = sum(np.square(a - b, dtype=np.float64).sum() for a, b in zip(rough, exact, strict=True))
    return float(np.sqrt(error / (sum(np.square(b, dtype=np.float64).sum() for b in exact) or 1)))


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
    answer, rows = frames.processors[0].answer, frames.rows
    apart = np.abs(np.concatenate(rough) - np.concatenate(exact)).astype(np.float64)
    by_task: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        by_task.setdefault(row["task"], []).append(index)
    # Against a typical frame's size, or the frames where the robot rests would lead.
    typical = np.sqrt(np.mean([np.square(one, dtype=np.float64).sum() for one in exact])) or 1
    errors = [float(np.linalg.norm(a - b) / typical) for a, b in zip(rough, exact, strict=True)]
    worst = np.argsort(errors)[::-1][:_WORST_SHOWN].tolist()
    of_actions = _by_kind(rough, exact, frames) if answer == "actions" else {}
    return of_actions | {
        "answer": answer,
        "relative_action_error": relative_error(rough, exact),
        "action_error": float(apart.mean()) if answer == "actions" else None,
        "action_error_by_dimension": apart.mean(axis=0).tolist() if answer == "actions" else None,
        "value_error": float(apart.mean()) if answer == "values" else None,
        "kl": kl_divergence(rough, exact) if answer == "logits" else None,
        "error_by_task": {
            task: relative_error([rough[n] for n in own], [exact[n] for n in own])
            for task, own in sorted(by_task.items())
        },
        "worst_frames": [
            _described(rows[n]) | {"index": frames.indices[n], "error": errors[n]} for n in worst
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


def _described(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key: row[key] for key in ("dataset", "episode", "step", "task")}


def kl_divergence(rough: Sequence[Array], exact: Sequence[Array]) -> float:
    q, p = (torch.from_numpy(np.concatenate(a)).double().log_softmax(1) for a in (rough, exact))
    return float((p.exp() * (p - q)).sum(dim=1).mean())


def _latencies(policies: Sequence[Policy], frames: Frames) -> list[float]:
    """Medians of calls made in turn, so that both meet the same load. The first only warms up."""
    observation = frames.samples.observation(0)
    times: list[list[float]] = [[] for _ in policies]
    for _ in range(1 + _TIMED_CALLS):
        for policy, own in zip(policies, times, strict=True):
            started = time.perf_counter()
            policy.act_on([observation])
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in times]
