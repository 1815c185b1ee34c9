"""The figures of a report. They come from the saved files, in the runtime that will run them."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from calib.base.runtime import Runtime, exact_float32
from calib.files.arrays import StoredArray
from calib.files.compact import MANIFEST, read_manifest
from calib.files.fingerprints import fingerprint
from calib.files.outputs import Outputs
from calib.nn.blocks import TYPES
from calib.policy.memory import running
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model
from calib.policy.weights import Stored
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.costs import control_rate, measure_costs
from calib.quantize.policy.plan import POLICY, PolicyPlan
from calib.quantize.policy.quality import Holdout, Roundings
from calib.quantize.policy.rounding import round_without_data
from calib.quantize.route import Figures


class Measuring:
    def __init__(self, plan: PolicyPlan, outputs: Outputs) -> None:
        self._plan, self._outputs = plan, outputs
        device, dtype = plan.runtime.device, plan.settings.report_dtype
        self._runtime = Runtime(device, dtype, threads=plan.runtime.threads)
        self._imitated = [name for name, target in plan.targets.items() if target.rounds_inputs]
        holdout = plan.sources.holdout and plan.sources.holdout.fingerprint()
        timed = plan.sources.holdout or plan.sources.calibration
        timing = [plan.runtime.threads, timed and control_rate(timed)]
        self.key = fingerprint(plan.hash, holdout, dtype, plan.deployed, self._imitated, timing)
        """It changes whenever the figures would."""

    @exact_float32()
    def explanations(self, path: Path) -> Figures:
        """What takes the compact policy's weights apart, and so runs in PyTorch."""
        plan, holdout, compact = self._plan, self._holdout, _opened(path)
        if holdout is None:
            return {}
        roundings = {name: self._roundings(name, compact) for name in self._imitated}
        # An imitated runtime gives the headline, unless calib runs one of the targets itself.
        headline = roundings.pop(self._imitated[0]) if self._is_imitated else {}
        batch = len(plan.frames(plan.sources.config, held_out=True).full_spans[0])
        with running(self._runtime, batch=batch), self._outputs.drafting("plain") as draft:
            plain = None if plan.method == "plain" else self._plain(compact, draft.folder)
            figures = holdout.explanations(compact, plain, headline, plan.settings.seed)
            others = {
                name: holdout.error_with(compact, own, name) for name, own in roundings.items()
            }
        return figures | {"error_by_target": others}

    @exact_float32()
    def headline(self, path: Path, earlier: Figures) -> Figures:
        """The errors and costs of the folder that is to be run: the compact policy, or a target."""
        plan, holdout, model = self._plan, self._holdout, _opened(path)
        own = plan.frames({"plugin": "auto", "checkpoint": str(path)}, holdout is not None)
        runtime = self._runtime
        if model.checkpoint.is_onnx:  # It gets as many threads as its original, on the same CPU.
            threads = runtime.threads or torch.get_num_threads()
            runtime = replace(runtime, device="cpu", threads=threads)
        figures: Figures = {"relative_action_error": None}
        with running(self._runtime, batch=len(own.full_spans[0])):
            if holdout is not None:
                holdout.ask_the_original()
            saved = model.policy(runtime, own.processors[0])
            if holdout is not None:
                roundings = self._roundings(self._imitated[0], model) if self._is_imitated else {}
                figures |= holdout.errors(saved, own, roundings)
            figures |= measure_costs(self._original, saved, own, runtime)
        conditions = {"dtype": runtime.dtype, "folder": plan.deployed}
        # Success is measured without the holdout, so it stays valid when the holdout changes.
        is_played_alike = all(earlier.get(key) == value for key, value in conditions.items())
        played = {
            key: earlier.get(key) if is_played_alike else None
            for key in ("success_rate", "success")
        }
        size = read_manifest(path / MANIFEST).size + (path / MANIFEST).stat().st_size
        return (
            figures
            | played
            | conditions
            | {
                "device": runtime.device,
                "imitated": self._imitated[0] if self._is_imitated else None,
                "num_steps": model.num_steps,
                "bytes": size,
                "measured": self.key,
            }
        )

    @property
    def _is_imitated(self) -> bool:
        return bool(self._imitated) and self._plan.deployed == POLICY

    @cached_property
    def _original(self) -> PolicyModel:
        model, config = self._plan.model, self._plan.sources.config
        undone = {key: None for key in model.step_options if config.get(key)}
        return open_model(config | undone) if undone else model

    @cached_property
    def _holdout(self) -> Holdout | None:
        plan = self._plan
        if plan.sources.holdout is None:
            return None
        frames = plan.frames(plan.sources.config, held_out=True)
        return Holdout(self._original, plan.model, frames, self._runtime)

    def _roundings(self, target: str, compact: PolicyModel) -> Roundings:
        plan, types = self._plan, _types(compact)
        found = {
            name: plan.targets[target].input_rounding(plan.model, name, TYPES[types[name]])
            for name in types.keys() & plan.matrices.names
        }
        return {name: rounding for name, rounding in found.items() if rounding}

    def _plain(self, compact: PolicyModel, folder: Path) -> Stored:
        """The token table is the compact policy's, which is rounded to the nearest already."""
        plan, device = self._plan, self._runtime.device
        writer = CompactWriter(folder, plan.model.tensors, _types(compact))
        round_without_data(plan.model, writer, device)

        def stored(name: str) -> StoredArray:
            is_table = plan.model.tensors.stored_name(name) == plan.matrices.table
            return (compact.tensors if is_table else writer).stored(name)

        return stored


def _opened(path: Path) -> PolicyModel:
    return open_model({"plugin": "auto", "checkpoint": str(path)})


def _types(compact: PolicyModel) -> dict[str, str]:
    assert compact.checkpoint.compact is not None
    return compact.checkpoint.compact.types
