"""The route from top to bottom: choose the types, round, measure, and write the targets."""

import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log, recording, warn
from calib.base.runtime import Runtime, exact_float32, resolve_runtime
from calib.base.version import __version__
from calib.evaluate.results import Progress
from calib.files.compact import MANIFEST, Manifest, read_manifest, verify_compact
from calib.files.drafts import Draft
from calib.files.fingerprints import fingerprint
from calib.files.outputs import Outputs, holding_outputs
from calib.files.publishing import keep_edited, require_free
from calib.nn.blocks import INTEGER_TYPES
from calib.policy.memory import running
from calib.policy.weights import read_tensor, release, streamed
from calib.quantize.ggml.algebra import is_finite
from calib.quantize.policy.allocation import allocate, unit_costs
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.measuring import Measuring
from calib.quantize.policy.plan import POLICY, PolicyPlan
from calib.quantize.policy.recipe import Recipe, recipe_text
from calib.quantize.policy.reporting import (
    how_to_run,
    is_up_to_date,
    notes_of,
    ways_to_play,
    write_reports,
    write_target,
)
from calib.quantize.policy.rounding import Rounding, add_nearest, round_without_data, scratch_bytes
from calib.quantize.policy.sensitivity import Sensitivity, measure_sensitivity, sensitivity_bytes
from calib.quantize.policy.smoothing import Smoothing
from calib.quantize.result import Result
from calib.quantize.route import Figures, Route, require_room
from calib.quantize.settings import QuantizeSettings
from calib.quantize.stacks import Stack, find_stacks


def quantize(settings: QuantizeSettings, command: str, in_sweep: bool, report: Progress) -> Result:
    settings.check_for_policy(in_sweep)
    runtime = resolve_runtime(settings.device, settings.dtype, "auto", settings.threads)
    playing = ways_to_play(settings) if settings.simulator else []
    with recording() as warnings:
        plan = PolicyPlan(settings, runtime, in_sweep, [command, warnings])
        if settings.dry_run:
            recipe = plan.asked if isinstance(plan.asked, Recipe) else None
            known = {"bytes": plan.size, "allocation": recipe and plan.matrices.listed(recipe)}
            return Result(plan.name, {POLICY: plan.policy}, plan.described(recipe) | known)
        with holding_outputs(plan.folder, plan.hash, settings.overwrite) as outputs:
            route = _PolicyRoute(plan, outputs, command, warnings)
            with running(runtime, batch=max(map(len, plan.calibration.spans))):
                result = route.result()
            write_reports(plan, route, result, playing, report)
            return result


class _PolicyRoute(Route):
    def __init__(
        self, plan: PolicyPlan, outputs: Outputs, command: str, warnings: list[str]
    ) -> None:
        self._plan, self._command, self._warnings = plan, command, warnings
        self._measuring = Measuring(plan, outputs)
        super().__init__(outputs, plan.name, POLICY)

    def result(self) -> Result:
        plan = self._plan
        if not self.is_made:
            self._require_room()
            _require_finite_weights(plan)
        with exact_float32():  # The targets are outside it, since torch.export fails inside.
            recipe = self._recipe
            key = fingerprint(plan.hash, recipe.types, torch.__version__)
            measured = self.made_and_measured(key)
        if (folder := plan.folder / plan.deployed) != plan.policy:
            is_rewritten = not is_up_to_date(plan, self.outputs, plan.deployed)
            write_target(plan, self.outputs, plan.deployed)
            if is_rewritten or measured is not self.earlier:
                measured = measured | self._measuring.headline(folder, self.earlier)
        if plan.method == "plain" and "yardsticks" in measured:
            measured["yardsticks"]["plain"] = measured["relative_action_error"]
        quality: Figures = measured | plan.described(recipe) | how_to_run(folder)
        quality |= {"allocation": plan.matrices.listed(recipe), "deployment": []}
        quality |= {"command": self._command, "warnings": self._warnings}
        if measured is not self.earlier:  # Saved now, so that a failing target does not cost them.
            self.write_figures(quality)
        files = {POLICY: plan.policy, "recipe": self._write_recipe()}
        for name in plan.targets:
            if name != plan.deployed:
                write_target(plan, self.outputs, name)
            quality["deployment"] += notes_of(self.outputs, name)
            files[name] = plan.folder / name
        return Result(plan.name, files | {"figures": self.figures}, quality)

    def check_place(self) -> bool:
        plan, outputs, manifest = self._plan, self.outputs, self._manifest()
        if manifest is None:
            outputs.require_free(POLICY)
        elif manifest.provenance.get("recipe") != plan.hash and not outputs.overwrite:
            require_free(plan.folder, [POLICY])
        for name in plan.targets:
            outputs.require_unchanged(name)
        endings = ["evaluation.json", "evaluation.html"] if plan.settings.simulator else []
        endings += [] if plan.is_recipe_file(self.file("recipe.json")) else ["recipe.json"]
        outputs.require_free(*(self.file(ending).name for ending in endings))
        with suppress(CalibError, OSError):
            return not outputs.overwrite and bool(verify_compact(self.path))
        return False

    def round(self, draft: Draft, path: Path) -> None:
        plan = self._plan
        writer = CompactWriter(path, plan.model.tensors, self._recipe.types, draft)
        self._round(writer)
        provenance = plan.described(self._recipe) | {
            "checkpoint": plan.original,
            "base": plan.model.base and plan.model.base.label,
            "calib": __version__,
            "command": self._command,
            "warnings": list(self._warnings),
        }
        writer.finish(plan.files, plan.matrices.read | plan.always_read, plan.options, provenance)

    def measure(self, path: Path) -> Figures:
        """If a target is the folder to be run, its own figures are added once it is written."""
        measuring, earlier = self._measuring, self.earlier
        if earlier.get("measured") == measuring.key:
            return earlier
        headline = measuring.headline(path, earlier) if self._plan.deployed == POLICY else {}
        return headline | measuring.explanations(path)

    def publish(self, path: Path) -> None:
        plan, outputs, manifest = self._plan, self.outputs, self._manifest()
        if plan.policy.exists() and not outputs.is_own(POLICY):
            for name in sorted(set(registry.names("target")) - plan.targets.keys()):
                if outputs.changed(name) if outputs.recorded(name).key else outputs.foreign(name):
                    warn(
                        f"{plan.folder / name} is kept, since it is not as calib wrote it. It may "
                        "hold the policy that was replaced."
                    )
        given = [file.name for file in plan.folder.iterdir() if plan.is_recipe_file(file)]
        outputs.remove_companions(POLICY, but=given)
        for file in map(plan.folder.joinpath, sorted(outputs.changed(POLICY))):
            if file.name.startswith("weights-"):
                log.info("%s is damaged, and is replaced.", file)
            else:
                keep_edited(file)
        # A policy whose weights were changed does not load, so even those can be replaced.
        listed = [f"{POLICY}/{name}" for name in (*manifest.files, MANIFEST)] if manifest else []
        outputs.publish(path, replacing=[*outputs.recorded(POLICY).checksums, *listed])

    def _manifest(self) -> Manifest | None:
        """The manifest of whichever policy is in the output folder now."""
        with suppress(CalibError, OSError):
            return read_manifest(self.path / MANIFEST)
        return None

    def _require_room(self) -> None:
        """The activations are gone before the plain yardstick and the targets take their room."""
        plan, scratch = self._plan, 0
        if plan.rounder.needs:
            streams = 2 if "shortfall" in plan.rounder.needs else 1
            scratch = scratch_bytes(self._stacks, plan.matrices, plan.calibration, streams)
        has_yardstick = plan.method != "plain" and plan.sources.holdout is not None
        afterwards = plan.size * max(has_yardstick, len(plan.targets))
        needs = [(self.outputs.unfinished(POLICY), plan.size + max(scratch, afterwards))]
        if plan.rounder.needs_gradients or plan.is_refined or not isinstance(plan.asked, Recipe):
            shapes = map(plan.model.tensors.shape, plan.matrices.names)
            needs.append((plan.gradients, sensitivity_bytes(shapes, plan.calibration)))
        require_room(*needs)

    @cached_property
    def _recipe(self) -> Recipe:
        plan = self._plan
        if isinstance(plan.asked, Recipe):
            if not plan.is_refined:
                return plan.asked
            if not self.is_made:
                return self._smoothing.refined(plan.asked, self._sensitivity)
        elif not self.is_made:
            needs, damping = plan.rounder.needs, plan.settings.damping
            costs = unit_costs(plan.matrices, self._sensitivity, needs, damping)
            return allocate(plan.matrices, plan.asked, costs)
        manifest = read_manifest(self.path / MANIFEST)
        costs = {item["tensor"]: item["cost"] for item in self.earlier.get("allocation", ())}
        return Recipe(manifest.types, manifest.provenance["exceptions"], costs)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        """The gradients do not depend on the types, so the jobs of a sweep share them."""
        plan, names = self._plan, self._plan.matrices.names
        return measure_sensitivity(
            plan.model, plan.calibration, names, plan.runtime, plan.settings.seed, plan.gradients
        )

    @cached_property
    def _smoothing(self) -> Smoothing:
        plan = self._plan
        types = plan.asked.types if isinstance(plan.asked, Recipe) else {}
        names = [name for name, kind in types.items() if kind in INTEGER_TYPES]
        return Smoothing(plan.model, plan.calibration, names, plan.runtime.device)

    @cached_property
    def _stacks(self) -> list[Stack]:
        plan = self._plan
        network = streamed(plan.model.network("calibrate"), Runtime(plan.runtime.device))
        stacks = find_stacks(network, plan.calibration.inputs(0))
        release(network)
        return stacks

    def _round(self, writer: CompactWriter) -> None:
        plan, device, rounder = self._plan, self._plan.runtime.device, self._plan.rounder
        # The token table is rounded without data, since any instruction must still work.
        add_nearest([plan.matrices.table], writer, device)
        if not rounder.needs:
            round_without_data(plan.model, writer, device, rounder)
            return
        sensitivity = self._sensitivity if rounder.needs_gradients else None
        scratch = writer.folder.with_name("activations")
        has_forms = not INTEGER_TYPES.keys().isdisjoint(writer.types.values())
        forms = self._smoothing.forms(writer.types) if has_forms else {}
        try:
            Rounding(plan, writer, sensitivity, scratch, forms).run(self._stacks)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _write_recipe(self) -> Path:
        """The file is there to be edited, so a rerun leaves it alone."""
        plan, path = self._plan, self.file("recipe.json")
        if plan.is_recipe_file(path):
            return path
        if self.outputs.overwrite or not path.exists():
            self.outputs.write(path.name, recipe_text(plan.matrices, self._recipe.types))
        elif not self.outputs.is_current(path.name):
            log.info("%s was edited, and is kept. To use it, give it as recipe=.", path)
        return path


def _require_finite_weights(plan: PolicyPlan) -> None:
    """Later steps would find a NaN only after hours, and could not say where it came from."""
    for name in sorted(plan.matrices.read):
        if not is_finite(read_tensor(plan.model.tensors.stored(name))):
            raise CalibError(
                f"{name} of {plan.model.checkpoint.label} holds NaN or infinity. Use a checkpoint "
                "from before its training diverged, or restore the file."
            )
