"""The record by which a set or a compact policy knows its checkpoint's files again."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.files.arrays import index_safetensors
from calib.files.checksums import checksum_of_samples, remembered_checksum
from calib.files.fingerprints import fingerprint
from calib.files.model_folders import INDEX, WEIGHTS
from calib.files.source import Source, Subfolder

ADAPTED = "adapter_base"
"""The key under which an adapter's record holds that of its base."""
_LEFT_BY_TRAINERS = re.compile(
    r"model-\d+-of-\d+\.safetensors|(optimizer|scheduler|metadata|rng_state)(_\w+)?\.\w+"
)


def describe_files(
    source: Source, used: Iterable[str], weights: Collection[str], adapted: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`weights` are the files that decide the tensors. `adapted` describes an adapter's base."""
    names = {*used, *(() if source.commit else _intact(source, _candidates(source, weights)))}
    files = {name: remembered_checksum(source.path(name)) for name in sorted(names)}
    # A commit stands for the weights that were not read, but not for which folder's they are.
    folder = source.label if isinstance(source, Subfolder) else None
    others = [source.commit, folder] if source.commit else []
    others += [adapted["fingerprint"]] if adapted else []
    return {
        "location": source.label,
        "commit": source.commit,
        "fingerprint": fingerprint(files, *others),
        "files": files,
        **({ADAPTED: dict(adapted)} if adapted else {}),
    }


def require_same_files(
    source: Source, described: Mapping[str, Any], weights: Collection[str]
) -> None:
    # Earlier releases recorded the optimizer's state too, which people delete to save space.
    seen = {name: digest for name, digest in described["files"].items() if name != "optimizer.pt"}
    paths = {name: source.path(name) for name in seen if source.has(name)}
    unequal = {name for name, path in paths.items() if remembered_checksum(path) != seen[name]}
    sampled = {name for name in unequal if checksum_of_samples(paths[name]) == seen[name]}
    changed = (seen.keys() - paths.keys()) | (unequal - sampled)
    if INDEX in seen and WEIGHTS in weights:  # It was made from shards that are no longer read.
        changed.add(WEIGHTS)
    if changed:
        raise another_checkpoint(source.label, described, shortlist(sorted(changed)))
    if source.commit and source.commit == described["commit"]:
        return
    if sampled:
        warn(
            f"An earlier calib recorded only samples of {shortlist(sorted(sampled))}. They match, "
            "but a change between them would not show. Make the set or policy again to be sure."
        )
    tensors = {name for name in _candidates(source, weights) if name.endswith(".safetensors")}
    if unseen := sorted(tensors - seen.keys()):
        warn(f"The set was made without {shortlist(unseen)}, so those could not be compared.")


def another_checkpoint(label: str, described: Mapping[str, Any], difference: str) -> CalibError:
    return CalibError(
        f"{label} is not the checkpoint that the set was made from ({described['location']}): "
        f"they differ in {difference}. Give the original as checkpoint=PATH, or make the set again."
    )


def recorded_adapter_base(described: Mapping[str, Any]) -> str | None:
    """Where an adapter's base lay, as `model.adapter_base` takes it."""
    base = described.get(ADAPTED)
    return "@".join(filter(None, (base["location"], base["commit"]))) if base else None


def _candidates(source: Source, weights: Collection[str]) -> set[str]:
    """The files that may hold weights. A plugin may read any that is not a trainer's leftover."""
    beside = (name for name in source.walk(depth=1) if name.endswith((".safetensors", ".pt")))
    return {*weights, *(name for name in beside if not _LEFT_BY_TRAINERS.fullmatch(name))}


def _intact(source: Source, names: Iterable[str]) -> Iterator[str]:
    """Leave out the shards that a partial clone holds only as pointers or stubs."""
    for name in names:
        with suppress(CalibError):
            path = source.path(name)
            if name.endswith(".safetensors"):
                index_safetensors(path)
            yield name
