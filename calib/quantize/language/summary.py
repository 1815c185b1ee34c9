"""What `<name>_quality.json` says of a quantized file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from calib.base.notices import warn
from calib.files.fingerprints import checksum
from calib.policy.language_model import LanguageModel
from calib.quantize.holdout import action_columns
from calib.quantize.language.gguf_file import GgufFile
from calib.quantize.language.names import matrix_names
from calib.quantize.language.page import deployment_needs
from calib.quantize.language.quality import Quality, measure
from calib.sets.calibration_set import CalibrationSet
from calib.sets.rows import Selection


def summarize(
    model: LanguageModel,
    file: GgufFile,
    fallbacks: list[dict[str, str]],
    samples: CalibrationSet,
    holdout: CalibrationSet | None,
    unseen: Sequence[int],
) -> dict[str, Any]:
    if fallbacks:
        changes = Counter(f"{item['asked']} to {item['got']}" for item in fallbacks)
        listed = ", ".join(f"{count} from {change}" for change, count in changes.items())
        warn(f"Tensors whose rows do not divide into blocks fell back: {listed}.")
    matrices = matrix_names(model.config.num_hidden_layers).values()
    quality = Quality() if holdout is None else _quality(model, file, holdout[unseen])
    errors = quality.action_error_by_dimension
    return {
        **asdict(quality),
        "action_names": action_columns(holdout, len(errors))[0] if holdout and errors else None,
        "bits_per_weight": file.bits_per_weight(file.tensors),
        "layer_bits_per_weight": file.bits_per_weight(matrices),
        "bytes": file.path.stat().st_size,
        "xxh3_128": checksum(file.path),
        "tensor_types": dict(file.matrix_types(model)),
        "fallbacks": fallbacks,
        "set": {"name": samples.name, "frames": len(samples)},
        "holdout": None if holdout is None else {"name": holdout.name, "frames": len(unseen)},
        "deployment": deployment_needs(samples[0]),
    }


def _quality(model: LanguageModel, file: GgufFile, holdout: Selection) -> Quality:
    quality = measure(model, file.applied_to(model), holdout, holdout.frames["task"].to_pylist())
    if quality.action_error is not None and "action_units" not in holdout[0]:
        warn("The holdout records no units, so action_error is in normalised ones.")
    if "input_ids" not in holdout[0]:
        warn("The holdout records no token ids, so the errors leave out the token table's.")
    return quality
