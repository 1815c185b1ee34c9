"""What `<name>_quality.json` says of a GGUF file: its size, and its errors on the holdout."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.terminal import progress
from calib.contracts.language_model import Prediction
from calib.contracts.sample import Sample
from calib.files.fingerprints import checksum
from calib.policy.language_model import LanguageModel
from calib.quantize.language.gguf_file import GgufFile, matrix_names
from calib.quantize.language.plan import LanguagePlan
from calib.quantize.measures import MeanErrors, action_columns

_AT_ONCE = 64
"""How many samples are copied at a time, to look their text up in another token table."""


@dataclass(frozen=True)
class Errors:
    """docs/language-model.md defines these. None stands for a measure that does not apply."""

    kl: float | None = None
    hidden_error: float | None = None
    signal_error: float | None = None
    action_error: float | None = None
    action_error_by_dimension: list[float] | None = None
    value_error: float | None = None


def summarize(plan: LanguagePlan, file: GgufFile) -> dict[str, Any]:
    model, samples, holdout, errors = plan.model, plan.samples, plan.holdout, Errors()
    if holdout is not None:
        unseen, quantized = holdout[plan.unseen], file.applied_to(model)
        errors = measure(model, quantized, unseen, unseen.frames["task"].to_pylist())
        model.unload()
        quantized.unload()
        if errors.action_error is not None and "action_units" not in unseen[0]:
            warn("The holdout records no units, so action_error is in normalised ones.")
        if "input_ids" not in unseen[0]:
            warn("The holdout records no token ids, so the errors leave out the token table's.")
    width = len(errors.action_error_by_dimension or ())
    matrices = matrix_names(model.config.num_hidden_layers).values()
    return asdict(errors) | {
        "action_names": action_columns(holdout, width)[0] if holdout and width else None,
        "bits_per_weight": file.bits_per_weight(file.tensors),
        "layer_bits_per_weight": file.bits_per_weight(matrices),
        "bytes": file.path.stat().st_size,
        "xxh3_128": checksum(file.path),
        "tensor_types": dict(file.matrix_types(model)),
        "set": {"name": samples.name, "frames": len(samples)},
        "holdout": {"name": holdout.name, "frames": len(plan.unseen)} if holdout else None,
        "deployment": _deployment_needs(samples[0]),
    }


def measure(
    original: LanguageModel,
    quantized: LanguageModel,
    samples: Sequence[Sample],
    tasks: Sequence[str],
) -> Errors:
    samples, means = original.answered(samples), MeanErrors()
    error = energy = 0.0
    signals: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)
    with progress("Measuring", len(samples), "sample") as bar:
        for task, exact, rough in zip(
            tasks, original.predict(samples), _from_own_table(quantized, samples), strict=True
        ):
            if not _states(rough).isfinite().all():
                raise CalibError("The quantized model gives NaN or infinity. Choose a larger type.")
            for answer in ("logits", "actions", "values"):
                if getattr(exact, answer) is not None:
                    means.add(answer, *(getattr(p, answer).cpu().numpy() for p in (rough, exact)))
            wanted, found = (_states(p)[list(exact.readout_rows)] for p in (exact, rough))
            error += float((found - wanted).square().sum(1).cpu().double().sum())
            energy += float(wanted.square().sum(1).cpu().double().sum())
            pair = torch.stack([_states(p)[list(exact.signal_rows)] for p in (exact, rough)])
            signals[task, pair.shape[1]].append(pair.cpu())
            bar.update()
    signal_error = _signal_error([torch.stack(group) for group in signals.values()])
    hidden_error = (error / (energy or 1)) ** 0.5
    return Errors(**means.figures(), hidden_error=hidden_error, signal_error=signal_error)


def _from_own_table(model: LanguageModel, samples: Sequence[Sample]) -> Iterator[Prediction]:
    """A set's text was embedded by the original's token table, which a deployed file lacks."""
    for start in range(0, len(samples), _AT_ONCE):
        indices = range(start, min(start + _AT_ONCE, len(samples)))
        yield from model.predict([model.with_table(samples[index]) for index in indices])


def _states(prediction: Prediction) -> torch.Tensor:
    """What the answer is computed from: the final hidden states, or the KV cache."""
    return prediction.hidden if prediction.read is None else prediction.read


def _signal_error(groups: Sequence[torch.Tensor]) -> float | None:
    """The relative error of the states, once each instruction's mean over its frames is taken out.

    A group has one instruction's states, as [frames, original and quantized, tokens, width].
    """
    error = energy = 0.0
    for group in groups:
        exact, rough = (group - group.mean(dim=0)).unbind(dim=1)
        error += float((rough - exact).square().sum())
        energy += float(exact.square().sum())
    return float((error / energy) ** 0.5) if energy else None


def _deployment_needs(sample: Sample) -> list[str]:
    needs = [
        "The file holds only the language model. Deployment also needs the checkpoint's vision "
        "tower, its projectors and any action or value head, and a runtime that takes embeddings."
    ]
    allowed = sample["attention_allowed"]
    if not np.array_equal(allowed, np.tri(len(allowed), dtype=bool)):
        needs.append(
            "This model's attention is not causal. A runtime that cannot apply its mask gives "
            "other actions without any error."
        )
    return needs
