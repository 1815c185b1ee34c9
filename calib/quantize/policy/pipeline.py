"""The whole route, top to bottom: choose the types, round, measure, and write the targets."""

import json
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_a_full_disk, explaining_a_full_memory
from calib.base.notices import log, recording, warn
from calib.base.runtime import Runtime, exact_float32, resolve_runtime
from calib.base.version import __version__
from calib.files.compact import MANIFEST, read_manifest
from calib.files.documents import read_json
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole
from calib.policy.recognition import open_model
from calib.quantize.drafts import drafting
from calib.quantize.policy.allocation import allocate
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.costs import unit_costs
from calib.quantize.policy.frames import Frames
from calib.quantize.policy.inputs import processors
from calib.quantize.policy.plan import POLICY, Plan
from calib.quantize.policy.quality import measure_costs, measure_errors
from calib.quantize.policy.recipe import Recipe, Types
from calib.quantize.policy.recipe_file import write_recipe
from calib.quantize.policy.rounding import Rounding
from calib.quantize.policy.sensitivity import Sensitivity, measure_sensitivity
from calib.quantize.result import Result
from calib.quantize.settings import QuantizeSettings
from calib.sets.calibration_set import CalibrationSet


def quantize(settings: QuantizeSettings, command: str = "", in_sweep: bool = False) -> Result:
    runtime = resolve_runtime(settings.device, settings.dtype, "auto")
    with recording() as warnings, exact_float32(), explaining_a_full_memory():
        plan = Plan(settings, runtime, in_sweep)
        if settings.dry_run:
            recipe = plan.asked if isinstance(plan.asked, Recipe) else None
            known = {"bytes": plan.size, "allocation": recipe and plan.choices.listed(recipe)}
            return Result(plan.name, {POLICY: plan.policy}, plan.described(recipe) | known)
        with explaining_a_full_disk(f"{plan.folder} or {plan.cache}"):
            return _Run(plan, command, warnings).result()


class _Run:
    def __init__(self, plan: Plan, command: str, warnings: list[str]) -> None:
        self._plan, self._command, self._warnings = plan, command, warnings
        self._compact = {"plugin": "auto", "checkpoint": str(plan.policy)}
        self._earlier: dict[str, Any] = {}
        with suppress(CalibError, OSError):
            if plan.is_made and (earlier := read_json(plan.figures)).get("recipe") == plan.hash:
                self._earlier = earlier

    def result(self) -> Result:
        plan, recipe = self._plan, self._recipe()
        if plan.is_made:
            log.info("%s is up to date.", plan.policy)
        else:
            self._make_policy(recipe)
        files = {POLICY: plan.policy, "recipe": plan.folder / f"{plan.name}_recipe.json"}
        given = plan.settings.recipe
        if not (given and files["recipe"].resolve() == Path(given).expanduser().resolve()):
            write_recipe(files["recipe"], plan.choices, recipe.types)
        quality = self._measured(recipe.types) | plan.described(recipe)
        files |= {name: plan.folder / name for name in plan.targets} | {"figures": plan.figures}
        quality |= {
            "allocation": plan.choices.listed(recipe),
            "deployment": [note for name in plan.targets for note in self._write_target(name)],
            "command": self._command,
            "warnings": list(self._warnings),
        }
        with written_whole(plan.figures) as draft:
            draft.write_text(json.dumps(quality, indent=2), "utf-8")
        return Result(plan.name, files, quality)

    def _recipe(self) -> Recipe:
        plan = self._plan
        if isinstance(plan.asked, Recipe):
            return plan.asked
        if not plan.is_made:
            costs = unit_costs(plan.choices, self._sensitivity, plan.method, plan.damping)
            return allocate(plan.choices, plan.asked, costs)
        manifest = read_manifest(plan.policy / MANIFEST)
        types = {name: record.type for name, record in manifest.tensors.items() if record.type}
        costs = {item["tensor"]: item["cost"] for item in self._earlier.get("allocation", ())}
        return Recipe(types, manifest.provenance["exceptions"], costs)

    @cached_property
    def _calibration(self) -> Frames:
        sources = self._plan.sources
        assert sources.calibration is not None
        return _frames(sources.calibration, sources.config)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        """It does not depend on the types, so a sweep measures it once."""
        plan, names = self._plan, list(self._plan.choices.matrices)
        folder = plan.cache / f"sensitivity-{fingerprint(plan.data_hash, names)[:16]}"
        return measure_sensitivity(
            plan.model, self._calibration, names, plan.runtime, plan.settings.seed, folder
        )

    def _make_policy(self, recipe: Recipe) -> None:
        plan, model, types = self._plan, self._plan.model, recipe.types
        is_replaced = plan.policy.exists()
        with drafting(plan.policy, fingerprint(plan.hash, types)) as draft:
            writer = CompactWriter(draft, model.tensors, types)
            rounding = Rounding(model, types, writer, plan.runtime.device)
            rounding.round_table()
            if plan.method == "plain":
                rounding.round_to_nearest()
            else:
                sensitivity = self._sensitivity if plan.method == "action" else None
                damping = None if plan.method == "imatrix" else plan.damping
                shutil.rmtree(scratch := draft.with_name("activations"), ignore_errors=True)
                rounding.round_on(self._calibration, damping, sensitivity, scratch)
            provenance = plan.described(recipe) | {
                "checkpoint": plan.original,
                "base": model.base and model.base.label,
                "calib": __version__,
                "command": self._command,
                "warnings": list(self._warnings),
            }
            writer.finish(
                plan.files, plan.choices.read | plan.always_read, plan.options, provenance
            )
            if plan.settings.size and (size := _size_of(draft)) > plan.settings.size:
                warn(f"The policy takes {size:,} bytes, as its provenance is unusually long.")
        others = {path.name for path in plan.folder.iterdir()} - plan.targets.keys()
        for name in sorted(others & set(registry.names("target"))) if is_replaced else ():
            warn(f"{plan.folder / name} holds the policy that was replaced. Add target={name}.")

    def _measured(self, types: Types) -> dict[str, Any]:
        """On the saved files, loaded as a user loads them."""
        plan, holdout, dtype = self._plan, self._plan.sources.holdout, self._plan.settings.dtype
        runtime = Runtime(plan.runtime.device, "float32" if dtype == "auto" else dtype)
        key = fingerprint(plan.hash, holdout and holdout.fingerprint(), runtime.dtype)
        if self._earlier.get("measured") == key:
            return self._earlier
        own = _frames(holdout or self._calibration.samples, self._compact)
        saved = open_model(self._compact).policy(runtime, own.processors[0])
        figures: dict[str, Any] = {"relative_action_error": None}
        if holdout is not None:
            with drafting(plan.folder / "plain", keep=False) as draft:
                plain = None
                if plan.method != "plain":
                    writer = CompactWriter(draft, plan.model.tensors, types)
                    rounding = Rounding(plan.model, types, writer, runtime.device)
                    rounding.round_table()
                    rounding.round_to_nearest()
                    plain = writer.stored
                frames, seed = _frames(holdout, plan.sources.config), plan.settings.seed
                figures = measure_errors(plan.model, frames, (saved, own), plain, runtime, seed)
        figures |= measure_costs(plan.model, saved, own, runtime)
        where = {"device": runtime.device, "dtype": runtime.dtype}
        if self._earlier.get("dtype") == runtime.dtype:  # Its success owes nothing to a holdout.
            figures |= {name: self._earlier.get(name) for name in ("success_rate", "success")}
        return figures | where | {"bytes": _size_of(plan.policy), "measured": key}

    def _write_target(self, name: str) -> list[str]:
        plan = self._plan
        with drafting(plan.folder / name) as draft:
            draft.mkdir()
            notes = plan.targets[name].write(open_model(self._compact), plan.model, draft)
        return [note.replace("{folder}", shlex.quote(str(plan.folder / name))) for note in notes]


def _frames(samples: CalibrationSet, config: Mapping[str, Any]) -> Frames:
    return Frames(samples, processors(config, samples))


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
