"""What a policy's linear layers are given on a set."""

from collections.abc import Iterator, Sequence
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.observation import Observation
from calib.contracts.sample import Inputs, Sample
from calib.nn.network import Network
from calib.policy.policy import Policy, in_batches
from calib.policy.watching import Watcher
from calib.sets.rows import LabelledSample, WholeSet


def activations(
    policy: Policy,
    samples: Sequence[Sample | Observation],
    layers: str | Sequence[str],
    segments: bool,
    batch_size: int | None,
) -> Iterator[Any]:
    """Mistakes are refused by this call, and not only once its result is iterated."""
    patterns = [layers] if isinstance(layers, str) else list(layers)
    if not patterns:
        raise CalibError("layers is empty. Give a pattern, such as '*.mlp.down_proj'.")
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise CalibError(f"batch_size={batch_size} is not valid. Give a count of at least 1.")
    if not isinstance(samples, Sequence) or isinstance(samples, str) or not samples:
        raise CalibError("There are no samples to run. Give a set, or a slice or a filter of one.")
    network = policy.network
    watcher = Watcher(network, patterns, policy.origin.runtime.threads if policy.origin else None)
    first = samples[0]
    if isinstance(first, LabelledSample) and first.source.record.set.content != "observations":
        _require_own_embeddings(network, first.source, first)
        inputs = (Inputs(dict(sample)) for sample in samples)  # type: ignore[arg-type]
    else:
        inputs = (policy.inputs(sample) for sample in samples)
    return watcher.watch(in_batches(inputs, batch_size), segments)


def _require_own_embeddings(network: Network, source: WholeSet, sample: Sample) -> None:
    source.require_replayable()
    checkpoint, made = network.tensors.checkpoint, source.record.provenance.model
    width, wanted = sample["inputs_embeds"].shape[1], network.language.config.hidden_size
    fix = "Make the set from this checkpoint, or with content=observations."
    if width != wanted:
        raise CalibError(
            f"{source.name} holds embeddings of width {width}, and {checkpoint.label} takes "
            f"{wanted}. {fix}"
        )
    if made and made.checkpoint:
        try:
            checkpoint.require_same(made.checkpoint.as_dict())
        except CalibError:
            warn(
                f"{source.name} was embedded by {made.checkpoint.location}, whose files are not "
                f"those of {checkpoint.label}. Unless the two differ only from the language "
                f"model on, these activations are not this policy's. {fix}"
            )
