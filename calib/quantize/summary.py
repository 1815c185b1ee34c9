"""What `<name>_quality.json` says of a quantized file."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from calib.base.notices import warn
from calib.files.fingerprints import checksum
from calib.quantize.gguf_file import GgufFile
from calib.quantize.llama_cpp import fallbacks
from calib.quantize.names import matrix_names
from calib.quantize.page import deployment_needs
from calib.quantize.quality import Quality, measure
from calib.quantize.subject import Subject


def summarize(subject: Subject, file: GgufFile, stock_log: str) -> dict[str, Any]:
    model, samples, holdout = subject.language_model, subject.samples, subject.holdout
    if fell_back := fallbacks(stock_log, file):
        changes = Counter(f"{item.asked} to {item.got}" for item in fell_back)
        listed = ", ".join(f"{count} from {change}" for change, count in changes.items())
        warn(f"Tensors whose rows do not divide into blocks fell back: {listed}.")
    matrices = matrix_names(model.config.num_hidden_layers).values()
    return {
        **asdict(_quality(subject, file)),
        "bits_per_weight": file.bits_per_weight(file.tensors),
        "layer_bits_per_weight": file.bits_per_weight(matrices),
        "bytes": file.path.stat().st_size,
        "xxh3_128": checksum(file.path),
        "tensor_types": dict(file.matrix_types(model)),
        "fallbacks": [asdict(item) for item in fell_back],
        "set": {"name": samples.name, "frames": len(samples)},
        "holdout": None if holdout is None else {"name": holdout.name, "frames": len(holdout)},
        "deployment": deployment_needs(samples[0]),
    }


def _quality(subject: Subject, file: GgufFile) -> Quality:
    model, holdout = subject.language_model, subject.holdout
    if holdout is None:
        return Quality()
    quality = measure(model, file.applied_to(model), holdout, holdout.frames["task"].to_pylist())
    if quality.action_error is not None and "action_units" not in holdout.stored(0):
        warn("The holdout records no units, so action_error is in normalised ones.")
    return quality
