"""Step 5: how far a quantized model is from the unquantized one, on held-out samples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from calib.base.errors import CalibError
from calib.base.terminal import progress
from calib.contracts.language_model import Prediction
from calib.contracts.sample import Sample
from calib.policy.language_model import LanguageModel

_AT_ONCE = 64  # samples that are copied to look their text up again


@dataclass(frozen=True)
class Quality:
    """None stands for a measure that does not apply."""

    kl: float | None = None
    """Nats from the unquantized model, averaged over the positions that predict the answer."""
    hidden_error: float | None = None
    """Relative L2 error of what the answer is read from: final states, or keys and values."""
    signal_error: float | None = None
    """The same for their part that varies between the frames of one instruction."""
    action_error: float | None = None
    """Mean absolute error, in the dataset's units."""
    action_error_by_dimension: list[float] | None = None
    value_error: float | None = None
    """Mean absolute error, in seconds."""


def measure(
    original: LanguageModel,
    quantized: LanguageModel,
    samples: Sequence[Sample],
    tasks: Sequence[str],
) -> Quality:
    samples = original.answered(samples)
    found: dict[str, list[torch.Tensor]] = defaultdict(list)
    signals: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)
    with progress("Measuring", len(samples), "sample") as bar:
        for task, exact, rough in zip(
            tasks, original.predict(samples), _from_own_table(quantized, samples), strict=True
        ):
            if not _read(rough).isfinite().all():
                raise CalibError("The quantized model gives NaN or infinity. Choose a larger type.")
            for name, value in _compare(exact, rough).items():
                found[name].append(value.cpu().double())
            rows = list(exact.signal_rows)
            signals[task, len(rows)].append(
                torch.stack([_read(exact)[rows], _read(rough)[rows]]).cpu()
            )
            bar.update()
    means = {name: torch.cat(values).mean(dim=0) for name, values in found.items()}
    actions = means.get("actions")
    return Quality(
        kl=float(means["kl"]) if "kl" in means else None,
        hidden_error=float((means["error"] / means["energy"]).sqrt()),
        signal_error=_signal_error([torch.stack(group) for group in signals.values()]),
        action_error=None if actions is None else float(actions.mean()),
        action_error_by_dimension=None if actions is None else actions.tolist(),
        value_error=float(means["values"]) if "values" in means else None,
    )


def _from_own_table(model: LanguageModel, samples: Sequence[Sample]) -> Iterator[Prediction]:
    """A set's text rows came from the original's token table, which a deployed file lacks."""
    for start in range(0, len(samples), _AT_ONCE):
        indices = range(start, min(start + _AT_ONCE, len(samples)))
        yield from model.predict([model.with_table(samples[index]) for index in indices])


def _read(prediction: Prediction) -> torch.Tensor:
    return prediction.hidden if prediction.read is None else prediction.read


def _compare(exact: Prediction, rough: Prediction) -> dict[str, torch.Tensor]:
    """Each measure with one entry per row, step or frame."""
    rows = list(exact.readout_rows)
    found = {
        "error": (_read(rough)[rows] - _read(exact)[rows]).square().sum(dim=1),
        "energy": _read(exact)[rows].square().sum(dim=1),
    }
    if exact.logits is not None and rough.logits is not None:
        p, q = (one.cpu().double().log_softmax(dim=1) for one in (exact.logits, rough.logits))
        found["kl"] = (p.exp() * (p - q)).sum(dim=1)
    for name in ("actions", "values"):
        if getattr(exact, name) is not None:
            found[name] = (getattr(rough, name) - getattr(exact, name)).abs()
    return found


def _signal_error(groups: Sequence[torch.Tensor]) -> float | None:
    """Groups are [frames, 2, rows, width]. At 1, the error is as large as all that a frame adds."""
    error = energy = 0.0
    for group in groups:
        exact, rough = (group - group.mean(dim=0)).unbind(dim=1)
        error += float((rough - exact).square().sum())
        energy += float(exact.square().sum())
    return float((error / energy) ** 0.5) if energy else None
