"""The whole route, top to bottom: what is refused, which steps run, and where their files go."""

import json
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log, recording
from calib.base.paths import user_path
from calib.base.runtime import Runtime, exact_float32, resolve_runtime
from calib.base.version import __version__
from calib.files.cache import cache_folder, written_whole
from calib.files.compact import MANIFEST, read_manifest, verify_compact
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint
from calib.files.space import explaining_a_full_disk, require_space
from calib.policy.recognition import open_model
from calib.policy.weights import check_weights
from calib.quantize.drafts import drafting
from calib.quantize.ggml import encoder_file
from calib.quantize.memory import explaining_a_full_memory
from calib.quantize.policy.compact import CompactWriter, small_files
from calib.quantize.policy.effects import row_effects
from calib.quantize.policy.frames import Frames
from calib.quantize.policy.inputs import open_sources, processors
from calib.quantize.policy.quality import measure_costs, measure_errors
from calib.quantize.policy.recipe import make_recipe
from calib.quantize.policy.rounding import Rounding
from calib.quantize.result import Result
from calib.quantize.settings import QuantizeSettings
from calib.quantize.target import Target
from calib.sets.calibration_set import CalibrationSet

POLICY = "policy"


def quantize(settings: QuantizeSettings, command: str = "", in_sweep: bool = False) -> Result:
    runtime = resolve_runtime(settings.device, settings.dtype, "auto")
    with recording() as warnings, exact_float32(), explaining_a_full_memory(runtime.device):
        pipeline = _Pipeline(settings, runtime, in_sweep)
        with explaining_a_full_disk(f"{pipeline.folder} or {pipeline.cache}"):
            return pipeline.plan() if settings.dry_run else pipeline.run(command, warnings)


class _Pipeline:
    def __init__(self, settings: QuantizeSettings, runtime: Runtime, in_sweep: bool) -> None:
        """Everything that can be refused is refused here, before any long step."""
        self.settings, self.runtime = settings, runtime
        self.method = "action" if settings.method == "auto" else settings.method
        asked = settings.type_of_policy()
        self.targets: dict[str, Target] = {
            name: registry.build("target", {"plugin": name}) for name in settings.target
        }
        self.cache = user_path(settings.cache_dir or cache_folder() / "quantize")
        self.sources = open_sources(settings, self.cache)
        self.model = model = open_model(self.sources.config)
        self.always_read = set(model.checkpoint.consulted)  # Some keep statistics among weights.
        for target in self.targets.values():
            target.check(model)
        model.processor(next(iter(model.robots), None))
        self.network = model.network()
        check_weights(self.network)
        self.recipe = make_recipe(
            model, self.network, asked, settings.table, settings.parts, self.targets
        )
        self.files = small_files(model)
        self.size = self.recipe.size(self.network) + sum(
            f.stat().st_size for f in self.files.values()
        )

        self.original = model.checkpoint.describe()
        self.options = {"plugin": self.sources.config["plugin"], **model.options.identity()}
        base = model.base and model.base.describe()["fingerprint"]
        samples = self.sources.calibration
        self.data_hash = fingerprint(
            [
                __version__,
                self.original["fingerprint"],
                self.original["commit"],
                base,
                self.options,
            ],
            samples and samples.fingerprint(),
            [runtime.device.split(":")[0], runtime.dtype, settings.seed],
        )
        encoders = filter(None, map(encoder_file, sorted(set(self.recipe.types.values()))))
        self.hash = fingerprint(
            self.data_hash,
            self.recipe.types,
            self.method,
            settings.damping,
            list(map(checksum, encoders)),
        )
        self.name = settings.name or f"{model.family}_{self.method}_{asked}"
        self.folder = user_path(settings.output_dir or "outputs")
        if not settings.output_dir or in_sweep:
            self.folder /= f"{self.name}-{self.hash[:12]}"
        self.policy = self.folder / POLICY
        self.is_made = self._check_place()
        needs = self.size * (2 + 4 * len(self.targets))
        require_space([(self.folder, needs)], "Quantizing", "Choose another output_dir.")

    def plan(self) -> Result:
        return Result(self.name, {POLICY: self.policy}, self._planned() | {"bytes": self.size})

    def run(self, command: str, warnings: list[str]) -> Result:
        if self.is_made:
            log.info("%s is up to date.", self.policy)
        else:
            self._make_policy(command, warnings)
        result = Result(self.name, {POLICY: self.policy})
        result.quality = quality = self._planned() | self._measured()
        notes = [note for name in self.targets for note in self._write_target(name, result)]
        run = ["calib", "evaluate", f"model.checkpoint={self.policy}", "simulator=metaworld"]
        quality |= {"deployment": notes, "run": shlex.join(run), "command": command}
        quality |= {"warnings": list(warnings)}
        result.files["figures"] = self._figures_file
        with written_whole(self._figures_file) as draft:
            draft.write_text(json.dumps(quality, indent=2), "utf-8")
        return result

    @property
    def _figures_file(self) -> Path:
        return self.folder / f"{self.name}_quality.json"

    def _check_place(self) -> bool:
        """Whether the policy is there already. Anything else in its place is an error."""
        originals = [
            Path(files.label) for files in (self.model.checkpoint, self.model.base) if files
        ]
        for place in (self.policy, *(self.folder / name for name in self.targets)):
            if any(original.resolve().is_relative_to(place.resolve()) for original in originals):
                raise CalibError(
                    f"{place} holds the checkpoint that is being read. Choose another output_dir."
                )
        with suppress(CalibError, OSError):
            is_ours = read_manifest(self.policy / MANIFEST).provenance["recipe"] == self.hash
            if is_ours and not self.settings.overwrite:
                with suppress(CalibError):
                    return bool(verify_compact(self.policy))
                return False
        taken = [self.policy, self._figures_file, *(self.folder / name for name in self.targets)]
        if (place := next(filter(Path.exists, taken), None)) and not self.settings.overwrite:
            raise CalibError(
                f"{place} exists and was made from other inputs. Choose another output_dir, "
                "or replace it with overwrite=true."
            )
        return False

    def _make_policy(self, command: str, warnings: list[str]) -> None:
        assert self.sources.calibration is not None
        with drafting(self.policy, self.hash) as draft:
            writer = CompactWriter(draft, self.model.tensors, self.recipe.types)
            rounding = Rounding(
                self.model,
                self.recipe.types,
                writer,
                self.runtime.device,
                self.method,
                self.settings.damping,
            )
            rounding.round_table()
            if self.method == "plain":
                rounding.round_to_nearest()
            else:
                frames = self._frames(self.sources.calibration, self.sources.config)
                effects = self._effects(frames) if self.method == "action" else {}
                shutil.rmtree(scratch := draft.with_name("activations"), ignore_errors=True)
                rounding.round_on(frames, effects, scratch)
            read = {self.network.tensors.stored_name(n) for n, _ in self.network.named_parameters()}
            provenance = self._planned() | {"checkpoint": self.original, "command": command}
            provenance |= {"base": self.model.base and self.model.base.label, "calib": __version__}
            provenance |= {"warnings": list(warnings)}
            writer.finish(self.files, read | self.always_read, self.options, provenance)

    def _effects(self, frames: Frames) -> Mapping[str, Tensor]:
        """They do not depend on the types, so a sweep measures them once."""
        names = sorted(self.recipe.types.keys() - {self.model.tensors.table})
        path = self.cache / f"effects-{fingerprint(self.data_hash, names)[:16]}.safetensors"
        if not path.is_file():
            with written_whole(path) as draft:
                save_file(
                    row_effects(self.model, frames, names, self.runtime, self.settings.seed), draft
                )
        return load_file(path)

    def _planned(self) -> dict[str, Any]:
        settings, sources = self.settings, self.sources
        sets = zip((sources.calibration, sources.holdout), sources.counts, strict=True)
        calibration, holdout = (_described(samples, count) for samples, count in sets)
        tensors = self.model.tensors
        return {
            "family": self.model.family,
            "checkpoint": {
                key: self.original[key] for key in ("location", "commit", "fingerprint")
            },
            "set": calibration,
            "holdout": holdout,
            "seed": settings.seed,
            "type": settings.type,
            "table": settings.table,
            "method": self.method,
            "damping": settings.damping,
            "parts": list(self.recipe.parts),
            "exceptions": dict(self.recipe.exceptions),
            "bits_per_weight": self.recipe.bits_per_weight(self.network),
            "original_bytes": tensors.checkpoint.weight_bytes(),
            "recipe": self.hash,
        }

    def _measured(self) -> dict[str, Any]:
        """On the saved files, loaded as a user loads them."""
        holdout, dtype = self.sources.holdout, self.settings.dtype
        runtime = Runtime(self.runtime.device, "float32" if dtype == "auto" else dtype)
        key = fingerprint(self.hash, holdout and holdout.fingerprint(), runtime.dtype)
        with suppress(CalibError, OSError):
            earlier = read_json(self._figures_file)
            if self.is_made and earlier.get("measured") == key:
                return earlier
        config = {"plugin": "auto", "checkpoint": str(self.policy)}
        assert self.sources.calibration is not None
        own = self._frames(holdout or self.sources.calibration, config)
        saved = open_model(config).policy(runtime, own.processors[0])
        figures: dict[str, Any] = {"relative_action_error": None}
        if holdout is not None:
            frames = self._frames(holdout, self.sources.config)
            with drafting(self.folder / "plain", keep=False) as draft:
                plain = None if self.method == "plain" else self._rounded_plainly(draft).stored
                figures = measure_errors(
                    self.model, frames, (saved, own), plain, runtime, self.settings.seed
                )
        size = sum(path.stat().st_size for path in self.policy.rglob("*") if path.is_file())
        figures |= measure_costs(self.model, saved, own, runtime)
        return figures | {
            "bytes": size,
            "device": runtime.device,
            "dtype": runtime.dtype,
            "measured": key,
        }

    def _rounded_plainly(self, folder: Path) -> CompactWriter:
        writer = CompactWriter(folder, self.model.tensors, self.recipe.types)
        rounding = Rounding(self.model, self.recipe.types, writer, self.runtime.device)
        rounding.round_table()
        rounding.round_to_nearest()
        return writer

    def _write_target(self, name: str, result: Result) -> list[str]:
        folder = result.files[name] = self.folder / name
        compact = open_model({"plugin": "auto", "checkpoint": str(self.policy)})
        with drafting(folder) as draft:
            draft.mkdir()
            notes = self.targets[name].write(compact, self.model, draft)
        return [note.replace("{folder}", shlex.quote(str(folder))) for note in notes]

    @staticmethod
    def _frames(samples: CalibrationSet, config: Mapping[str, Any]) -> Frames:
        return Frames(samples, processors(config, samples))


def _described(samples: CalibrationSet | None, frames: int) -> dict[str, Any] | None:
    if samples is None:
        return {"frames": frames} if frames else None
    datasets = samples.record.provenance.datasets
    return {
        "frames": frames,
        "episodes": samples.record.num_episodes,
        "id": samples.record.set.id,
        "location": str(samples.path),
        "datasets": [{"location": d.location, "fingerprint": d.fingerprint} for d in datasets],
    }
