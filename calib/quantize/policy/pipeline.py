"""The whole route, top to bottom: choose the types, round, measure, and write the targets."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log, recording, warn
from calib.base.runtime import Runtime, exact_float32, resolve_runtime
from calib.base.version import __version__
from calib.evaluate.results import Progress
from calib.files.compact import MANIFEST, read_manifest
from calib.files.documents import read_json
from calib.files.fingerprints import fingerprint
from calib.policy.memory import running
from calib.policy.recognition import open_model
from calib.policy.weights import read_tensor
from calib.quantize.drafts import drafting
from calib.quantize.outputs import Outputs, holding_outputs
from calib.quantize.policy.allocation import allocate
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.costs import unit_costs
from calib.quantize.policy.place import check_place, files_of_policy, require_room
from calib.quantize.policy.plan import POLICY, Plan
from calib.quantize.policy.quality import measure_costs, measure_errors
from calib.quantize.policy.recipe import Recipe, Types
from calib.quantize.policy.recipe_file import recipe_text
from calib.quantize.policy.reporting import how_to_run, write_figures, write_reports, write_target
from calib.quantize.policy.rounding import Rounding
from calib.quantize.policy.sensitivity import Sensitivity, measure_sensitivity
from calib.quantize.policy.success import ways_to_play
from calib.quantize.result import Result
from calib.quantize.settings import QuantizeSettings


def quantize(settings: QuantizeSettings, command: str, in_sweep: bool, report: Progress) -> Result:
    settings.check_for_policy(in_sweep)
    runtime = resolve_runtime(settings.device, settings.dtype, "auto", settings.threads)
    playing = ways_to_play(settings) if settings.simulator else []
    with recording() as warnings, exact_float32():
        plan = Plan(settings, runtime, in_sweep, [command, warnings])
        if settings.dry_run:
            recipe = plan.asked if isinstance(plan.asked, Recipe) else None
            known = {"bytes": plan.size, "allocation": recipe and plan.choices.listed(recipe)}
            return Result(plan.name, {POLICY: plan.policy}, plan.described(recipe) | known)
        with holding_outputs(plan.folder, plan.hash, settings.overwrite) as outputs:
            with running(runtime, batch=len(plan.calibration.spans[0])):
                result = _Run(plan, outputs, command, warnings).result()
            write_reports(plan, result, outputs, playing, report)
            return result


class _Run:
    def __init__(self, plan: Plan, outputs: Outputs, command: str, warnings: list[str]) -> None:
        self._plan, self._outputs, self._command, self._warnings = plan, outputs, command, warnings
        self._is_made, figures = check_place(plan, outputs), plan.file("quality.json")
        is_measured = self._is_made and outputs.is_current(figures.name)
        self._earlier = read_json(figures) if is_measured else {}

    def result(self) -> Result:
        plan, outputs = self._plan, self._outputs
        if self._is_made:
            log.info("%s is up to date.", plan.policy)
            recipe = self._recipe_of_policy()
            measured = self._measured(recipe.types, plan.policy)
        else:
            recipe, measured = self._make_policy()
        quality: dict[str, Any] = measured | plan.described(recipe) | how_to_run(plan.policy)
        quality |= {"allocation": plan.choices.listed(recipe), "deployment": []}
        quality |= {"command": self._command, "warnings": self._warnings}
        files = {POLICY: plan.policy, "recipe": plan.file("recipe.json")}
        files |= {name: plan.folder / name for name in plan.targets}
        result = Result(plan.name, files | {"figures": plan.file("quality.json")}, quality)
        if measured is not self._earlier:  # At once, so that a failing target does not cost them.
            write_figures(result, outputs)
        self._write_recipe(files["recipe"], recipe.types)
        for name in plan.targets:
            quality["deployment"] += write_target(plan, outputs, name)
        return result

    def _recipe_of_policy(self) -> Recipe:
        if isinstance(self._plan.asked, Recipe):
            return self._plan.asked
        manifest = read_manifest(self._plan.policy / MANIFEST)
        types = {name: record.type for name, record in manifest.tensors.items() if record.type}
        costs = {item["tensor"]: item["cost"] for item in self._earlier.get("allocation", ())}
        return Recipe(types, manifest.provenance["exceptions"], costs)

    def _write_recipe(self, path: Path, types: Types) -> None:
        """The file is there to be edited, so a rerun leaves it alone."""
        plan = self._plan
        if plan.is_given(path):
            return
        if plan.settings.overwrite or not path.exists():
            self._outputs.write(path.name, recipe_text(plan.choices, types))
        elif not self._outputs.is_current(path.name):
            log.info("%s was edited, and is kept. To use it, give it as recipe=.", path)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        """It does not depend on the types, so a sweep measures it once."""
        plan, names = self._plan, list(self._plan.choices.matrices)
        return measure_sensitivity(
            plan.model, plan.calibration, names, plan.runtime, plan.settings.seed, plan.gradients
        )

    def _make_policy(self) -> tuple[Recipe, dict[str, Any]]:
        """It is measured before it gets its name, so that one which fails there never does."""
        plan, recipe = self._plan, self._plan.asked
        require_room(plan)
        _require_finite_weights(plan)
        if not isinstance(recipe, Recipe):
            costs = unit_costs(plan.choices, self._sensitivity, plan.method, plan.damping)
            recipe = allocate(plan.choices, recipe, costs)
        key = fingerprint(plan.hash, recipe.types, torch.__version__)
        with drafting(plan.policy, key, self._place_policy) as draft:
            writer = CompactWriter(draft, plan.model.tensors, recipe.types, resumable=True)
            self._round(writer, recipe.types, plan.method)
            provenance = plan.described(recipe) | {
                "checkpoint": plan.original,
                "base": plan.model.base and plan.model.base.label,
                "calib": __version__,
                "command": self._command,
                "warnings": list(self._warnings),
            }
            writer.finish(
                plan.files, plan.choices.read | plan.always_read, plan.options, provenance
            )
            return recipe, self._measured(recipe.types, draft)

    def _round(self, writer: CompactWriter, types: Types, method: str) -> None:
        plan = self._plan
        rounding = Rounding(plan.model, types, writer, plan.runtime.device)
        rounding.round_table()
        if method == "plain":
            rounding.round_to_nearest()
            return
        sensitivity = self._sensitivity if method == "action" else None
        damping = None if method == "imatrix" else plan.damping
        scratch = writer.folder.with_name("activations")
        try:
            rounding.round_on(plan.calibration, damping, sensitivity, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _place_policy(self, draft: Path) -> None:
        plan, outputs = self._plan, self._outputs
        if plan.policy.exists() and not outputs.is_own(POLICY):
            for name in sorted(set(registry.names("target")) - plan.targets.keys()):
                if outputs.changed(name) if outputs.listed(name) else outputs.foreign(name):
                    warn(
                        f"{plan.folder / name} is kept, since it is not as calib wrote it. It may "
                        "hold the policy that was replaced."
                    )
        given = [path.name for path in plan.folder.iterdir() if plan.is_given(path)]
        outputs.remove_companions(POLICY, but=given)
        outputs.place(draft, POLICY, replacing=files_of_policy(plan, outputs))

    def _measured(self, types: Types, folder: Path) -> dict[str, Any]:
        """On the saved files, loaded as a user loads them."""
        plan, holdout = self._plan, self._plan.sources.holdout
        runtime = Runtime(
            plan.runtime.device, plan.settings.report_dtype, threads=plan.runtime.threads
        )
        key = fingerprint(plan.hash, holdout and holdout.fingerprint(), runtime.dtype)
        if self._earlier.get("measured") == key:
            return self._earlier
        compact = {"plugin": "auto", "checkpoint": str(folder)}
        own = plan.frames(compact, held_out=holdout is not None)
        figures: dict[str, Any] = {"relative_action_error": None}
        with running(runtime, batch=len(own.spans[0])):
            saved = open_model(compact).policy(runtime, own.processors[0])
            if holdout is not None:
                with drafting(plan.folder / "plain", place=lambda draft: None) as draft:
                    plain = None
                    if plan.method != "plain":
                        writer = CompactWriter(draft, plan.model.tensors, types)
                        self._round(writer, types, "plain")
                        plain = writer.stored
                    frames, seed = plan.frames(plan.sources.config, True), plan.settings.seed
                    figures = measure_errors(plan.model, frames, (saved, own), plain, runtime, seed)
            figures |= measure_costs(plan.model, saved, own, runtime)
        # Success is measured without the holdout, so it outlasts a change of that.
        played = self._earlier if self._earlier.get("dtype") == runtime.dtype else {}
        figures |= {name: played.get(name) for name in ("success_rate", "success")}
        size = read_manifest(folder / MANIFEST).size + (folder / MANIFEST).stat().st_size
        where = {"device": runtime.device, "dtype": runtime.dtype}
        return figures | where | {"bytes": size, "measured": key}


def _require_finite_weights(plan: Plan) -> None:
    """Later steps would find a NaN only after hours, and could not say where it came from."""
    for name in sorted(plan.choices.read):
        if not read_tensor(plan.model.tensors.stored(name)).isfinite().all():
            raise CalibError(
                f"{name} of {plan.model.checkpoint.label} holds NaN or infinity. Use a checkpoint "
                "from before its training diverged, or restore the file."
            )
