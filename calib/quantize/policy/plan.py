"""What a run will make, and where. Whatever can be refused without long work is refused here."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.paths import user_path
from calib.base.runtime import Runtime
from calib.base.version import __version__
from calib.files.code import fingerprint_code
from calib.files.compact import ROTATED, W8A8
from calib.files.fingerprints import checksum, fingerprint
from calib.files.publishing import output_folder
from calib.nn.blocks import INTEGER_TYPES, block_type
from calib.policy.recognition import open_model
from calib.policy.weights import check_weights
from calib.quantize.ggml.library import encoder_file
from calib.quantize.inputs import Frames
from calib.quantize.policy.allocation import Budget, budget_of_bits, budget_of_size
from calib.quantize.policy.compact import bytes_besides_weights, small_files, unread_bytes
from calib.quantize.policy.inputs import open_sources, processors
from calib.quantize.policy.recipe import (
    Matrices,
    Recipe,
    as_asked,
    parts_named,
    read_recipe,
    usual_parts,
)
from calib.quantize.policy.smoothing import FLOAT_PRODUCT
from calib.quantize.settings import QuantizeSettings
from calib.quantize.target import Target
from calib.sets.calibration_set import CalibrationSet

POLICY = "policy"
_USUAL_TABLE = "Q8_0"
_TEXT_BYTES, _FIGURES_BYTES, _EPISODE_BYTES = 4000, 800, 60


class PolicyPlan:
    def __init__(
        self,
        settings: QuantizeSettings,
        runtime: Runtime,
        in_sweep: bool,
        notes: Sequence[object] = (),
    ) -> None:
        """`notes` are further texts that the manifest will record. They count towards `size=`."""
        self.settings, self.runtime = settings, runtime
        self.rounder = settings.rounder
        self.method = self.rounder.name
        self.targets: dict[str, Target] = {
            name: registry.build("target", {"plugin": name}) for name in settings.target
        }
        self.deployed = next((n for n, one in self.targets.items() if one.is_policy), POLICY)
        """The folder that the report measures, plays, and says how to run."""
        self.sources = open_sources(settings)
        self.model = model = open_model(self.sources.config)
        # Some checkpoints keep their statistics among the weights, and the processor reads those.
        self.always_read = set(model.checkpoint.consulted)
        for target in self.targets.values():
            target.check(model)
        model.processor(next(iter(model.robots), None))
        self.original = model.checkpoint.describe()
        self.options = {"plugin": self.sources.config["plugin"], **model.options.identity()}
        self.asked = self._settle_types(self._provenance_bytes(notes))
        if isinstance(self.asked, Recipe):
            types = self.asked.types
            self.rounder.require_types(types[name] for name in types.keys() - {self.matrices.table})
        data_hash, self.hash = self._hashes()

        self.name = settings.name or f"{model.family}_{self.method}_{settings.label_for_policy()}"
        self.folder = output_folder(settings.output_dir, in_sweep, self.name, self.hash)
        self.policy = self.folder / POLICY
        self._require_original_elsewhere()
        measured = fingerprint(data_hash, self.matrices.names, torch.__version__)
        self.gradients = settings.cache / f"sensitivity-{measured[:16]}"

    def is_recipe_file(self, path: Path) -> bool:
        """Whether this is the recipe file that the run reads."""
        recipe = self.settings.recipe
        return recipe is not None and path.resolve() == user_path(recipe).resolve()

    @property
    def is_refined(self) -> bool:
        """Whether the gradients choose which of the W8A8 matrices are rotated or kept."""
        types = self.asked.types if isinstance(self.asked, Recipe) else {}
        return not self.settings.in_place_of_type and W8A8 in types.values()

    @cached_property
    def calibration(self) -> Frames:
        return self.frames(self.sources.config, held_out=False)

    def frames(self, config: Mapping[str, Any], held_out: bool) -> Frames:
        """One of the two sets, as the model of `config` prepares it."""
        sources = self.sources
        samples = sources.holdout if held_out else sources.calibration
        assert samples is not None
        indices = sources.unseen if held_out else None
        return Frames(samples, processors(config, samples), self.settings.batch_size, indices)

    @property
    def size(self) -> int:
        """About how many bytes the policy's folder will take."""
        matrices, asked = self.matrices, self.asked
        if isinstance(asked, Recipe):
            return self._besides + matrices.size(asked.types)
        shared = sum(matrices.nbytes(name, None) for name in asked.sizes)
        return self._besides + matrices.size(asked.fixed) - shared + asked.spent

    def described(self, recipe: Recipe | None) -> dict[str, Any]:
        """The fields that the report and the manifest share. `recipe` is None while a budget's
        types are not yet chosen."""
        settings, sources, matrices = self.settings, self.sources, self.matrices
        bits: float | None
        if recipe:
            table, bits = recipe.types.get(matrices.table), matrices.bits_per_weight(recipe.types)
        else:
            assert isinstance(self.asked, Budget)
            weights = sum(map(matrices.weights, self.asked.sizes))
            table = self.asked.fixed.get(matrices.table)
            bits = 8 * self.asked.spent / weights if table else None  # The table's type is open.
        return {
            "name": self.name,
            "family": self.model.family,
            "checkpoint": {k: self.original[k] for k in ("location", "commit", "fingerprint")},
            "set": _described(sources.calibration, sources.counts[0], with_episodes=True),
            "holdout": _described(sources.holdout, sources.counts[1]),
            "seed": settings.seed,
            "type": None if settings.in_place_of_type else settings.type,
            "bits": settings.bits,
            "size": settings.size,
            "recipe_file": settings.recipe,
            "table": table,
            "method": self.method,
            "method_options": self.rounder.options,
            "damping": self.settings.damping,
            "parts": matrices.parts,
            "exceptions": dict(recipe.exceptions) if recipe else {},
            "bits_per_weight": bits,
            "original_bytes": self.model.checkpoint.weight_bytes(),
            "unread_bytes": unread_bytes(matrices.tensors, matrices.read | self.always_read),
            "recipe": self.hash,
        }

    def _provenance_bytes(self, notes: Sequence[object]) -> int:
        """A bound on the manifest's provenance. It is rounded up to whole steps, so that the length
        of a path or a command changes a budget only if it is unusually long."""
        calibration, holdout = self.sources.calibration, self.sources.holdout
        texts = [self.original, self.options, self.settings.recipe, self.settings.name, *notes]
        texts += [self.rounder.options, _described(calibration, 0), _described(holdout, 0)]
        steps = math.ceil((len(json.dumps([texts], indent=1)) + _FIGURES_BYTES) / _TEXT_BYTES)
        episodes = calibration.record.num_episodes if calibration else self.sources.counts[0]
        return steps * _TEXT_BYTES + _EPISODE_BYTES * (episodes or 0)

    def _settle_types(self, provenance_bytes: int) -> Recipe | Budget:
        settings, network = self.settings, self.model.network()
        check_weights(network)
        # An export in floats is for other runtimes, which know no packed type.
        is_in_floats = settings.type == "F32" and self.deployed != POLICY
        table = block_type(settings.table or ("F32" if is_in_floats else _USUAL_TABLE)).name
        asked = read_recipe(user_path(settings.recipe), network) if settings.recipe else {}
        parts = parts_named(asked, network) if asked else settings.parts
        if parts is None and settings.type in INTEGER_TYPES:
            # These types are for speed, and a head that is left in floats costs time at every step.
            parts = usual_parts(network, FLOAT_PRODUCT * (self.model.num_steps or 1))
        self.matrices = matrices = Matrices(self.model, network, parts, self.targets)
        self.files = small_files(self.model)
        self._besides = provenance_bytes + bytes_besides_weights(
            matrices, self.files, self.always_read
        )
        if asked:
            if settings.table:
                asked.pop(matrices.table, None)
            return as_asked(asked, matrices, table)
        if not matrices.names:
            raise CalibError(f"This policy has no matrix to quantize in parts={matrices.parts}.")
        if settings.bits:
            return budget_of_bits(matrices, settings.bits, table)
        if settings.size:
            # Only the lookups' cost is measured, so a table that also gives logits keeps its type.
            fixed = table if settings.table or matrices.table_is_output else None
            return budget_of_size(matrices, settings.size, fixed, self._besides)
        # Only data can tell which layers do without the rotation.
        is_blind = settings.type == W8A8 and not self.rounder.needs
        return matrices.nearest_to(ROTATED if is_blind else str(settings.type), table)

    def _hashes(self) -> tuple[str, str]:
        """A hash of all that decides the gradients, and one of all that decides the policy."""
        original, asked, samples = self.original, self.asked, self.sources.calibration
        base = self.model.base and self.model.base.describe()["fingerprint"]
        data = fingerprint(
            [__version__, original["fingerprint"], original["commit"], base, self.options],
            fingerprint_code(type(self.model)),
            samples and samples.fingerprint(),
            [self.runtime.device.split(":")[0], self.runtime.dtype],
            [self.settings.seed, self.settings.batch_size],
        )
        if isinstance(asked, Recipe):
            types, budget = asked.types, None
        else:
            types, budget = asked.fixed, [asked.nbytes, [list(s) for s in asked.sizes.values()]]
        encoders = filter(None, map(encoder_file, sorted(set(types.values()))))
        how = [self.rounder.identity, self.settings.damping, self.is_refined]
        how += map(checksum, encoders)
        return data, fingerprint(data, self.matrices.parts, types, budget, how)

    def _require_original_elsewhere(self) -> None:
        places = [self.policy, *(self.folder / name for name in self.targets)]
        sources = (self.model.checkpoint, self.model.checkpoint.adapted, self.model.base)
        read = [Path(files.label) for files in sources if files]
        for place in places:
            if any(original.resolve().is_relative_to(place.resolve()) for original in read):
                raise CalibError(
                    f"{place} holds the checkpoint that is being read. Choose another output_dir."
                )


def _described(
    samples: CalibrationSet | None, frames: int, with_episodes: bool = False
) -> dict[str, Any] | None:
    """`calib evaluate` leaves out the episodes that are listed, wherever it meets them."""
    if samples is None:
        return {"frames": frames} if frames else None
    datasets = []
    for dataset in samples.record.provenance.datasets:
        episodes = {number: episode.fingerprint for number, episode in dataset.episodes.items()}
        listed = {"episodes": episodes} if with_episodes else {}
        datasets.append(
            {"location": dataset.location, "fingerprint": dataset.fingerprint, **listed}
        )
    return {
        "frames": frames,
        "episodes": samples.record.num_episodes,
        "id": samples.record.set.id,
        "location": str(samples.path),
        "datasets": datasets,
    }
