"""Where a policy came from: its run's name, and the episodes that it was calibrated on."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log, recording, warn
from calib.contracts.dataset import Dataset
from calib.contracts.filters import EpisodeFilter
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.files.checkpoint import Checkpoint
from calib.files.documents import read_json
from calib.sets.metadata import metadata_files, read_metadata

_EXPANDED = "quantization.json"
_COMMON_FOLDERS = {"policy", "onnx", "checkpoint", "checkpoints", "pretrained_model"}
_STEP = re.compile(r"last|(checkpoint-)?\d+")
_LONGEST_WORD = 48
_ANYWAY = "To score it on those all the same, add include_calibration=true."


def provenance_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a compact policy's manifest says of how it was made. It is empty for any other."""
    return checkpoint.compact.provenance if checkpoint.compact else {}


def _provenance_of_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """Like `provenance_of`, but also for the expanded copy that `target=checkpoint` writes."""
    if checkpoint.compact or not checkpoint.source.has(_EXPANDED):
        return provenance_of(checkpoint)
    return dict(read_json(checkpoint.source.path(_EXPANDED)).get("provenance", {}))


def keys_given(provenance: dict[str, Any]) -> dict[str, str]:
    """The keys of the command that made the policy, with their values as they were typed."""
    words = (word.lstrip("+").partition("=") for word in shlex.split(provenance.get("command", "")))
    return {key: value for key, _, value in words}


def _calibration_datasets(provenance: dict[str, Any]) -> list[dict[str, Any]]:
    """The datasets that a policy was calibrated on.

    Each has a `location` and a `fingerprint`. If they are known, `episodes` maps the number of each
    episode that was used to its fingerprint. calib 1.1 listed those only in the calibration set,
    which may still lie where it was.
    """
    described = provenance.get("set") or {}
    datasets = list(described.get("datasets", ()))
    if all("episodes" in dataset for dataset in datasets):
        return datasets
    for path in metadata_files(Path(described["location"])):
        with suppress(CalibError, OSError):
            if (metadata := read_metadata(path)).set.id == described["id"]:
                return [
                    {
                        "location": record.location,
                        "fingerprint": record.fingerprint,
                        "episodes": {n: one.fingerprint for n, one in record.episodes.items()},
                    }
                    for record in metadata.provenance.datasets
                ]
    return datasets


def default_name(checkpoint: Checkpoint, place: str) -> str:
    """Name an evaluation after the run, since trainers give every result the same folder name."""
    words: list[str] = []
    for folder in reversed(PurePath(checkpoint.label).parts):
        if folder not in _COMMON_FOLDERS:
            words.insert(0, folder)
            if not _STEP.fullmatch(folder):
                break
    run, made = "_".join(words), provenance_of(checkpoint).get("name", "")
    texts = (run, "" if made in run else made, PurePath(place).name)
    safe = (re.sub(r"[^\w.-]+", "_", text).strip("._") for text in texts)
    return "_".join(text.encode()[:_LONGEST_WORD].decode(errors="ignore") for text in safe if text)


class UnseenEpisodes(Sampler):
    """Lets another sampler pick, from the episodes that none of the policies was calibrated on.

    An episode is known by its number if the dataset is unchanged, and otherwise by its content,
    which finds it in a copy that was added to, cut down or converted.
    """

    def __init__(
        self, sampler: Sampler, dataset: Dataset, checkpoints: Sequence[Checkpoint]
    ) -> None:
        super().__init__(EpisodeFilter())
        self._sampler, self._dataset = sampler, dataset
        self._numbers: set[int] = set()
        self._contents: set[str] = set()
        self._left_some_out = False
        for checkpoint in checkpoints:
            for used in _calibration_datasets(_provenance_of_weights(checkpoint)):
                self._exclude(checkpoint, used)

    @property
    def outcome(self) -> str:
        """What became of the calibration episodes, for the report."""
        return "left out" if self._left_some_out else "none picked"

    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        """Only the episodes that get picked are read, since the others may need a download."""
        (pool,) = pools
        while True:
            with recording(quiet=True) as shortages:
                picks = self._choose(pool, seed)
            seen = set(filter(self._was_seen, {pick.episode for pick in picks}))
            if not seen:
                break
            self._left_some_out = True
            seen |= self._numbers
            usable = [() if number in seen else steps for number, steps in enumerate(pool.usable)]
            pool = replace(pool, usable=usable)
        for message in shortages:  # It is no fault that few episodes are left.
            (log.info if self._left_some_out else warn)(message)
        return [picks]

    def _choose(self, pool: Pool, seed: int) -> list[Pick]:
        try:
            picks = self._sampler.choose([pool], seed)[0]
        except CalibError:
            if not self._left_some_out:
                raise
            picks = []
        if self._left_some_out and not picks:
            raise CalibError(
                f"The policy or its baseline was calibrated on every episode of {pool.name} that "
                "the sampler may pick, so its error there would look too small. Give other "
                f"episodes. {_ANYWAY}"
            )
        return picks

    def _was_seen(self, episode: int) -> bool:
        if self._contents and episode not in self._numbers:
            with self._dataset.tolerating([]):  # The plan leaves out an episode that is damaged.
                return self._dataset.episode_fingerprint(episode) in self._contents
        return episode in self._numbers

    def _exclude(self, checkpoint: Checkpoint, used: dict[str, Any]) -> None:
        dataset = self._dataset
        is_unchanged = used["fingerprint"] == dataset.index.fingerprint
        if "episodes" in used:
            self._contents.update(used["episodes"].values())
            self._numbers.update(map(int, used["episodes"]) if is_unchanged else ())
        elif is_unchanged and (held := _holdout(_provenance_of_weights(checkpoint), dataset)):
            self._numbers.update(set(range(len(dataset.episodes))) - held)
        elif is_unchanged or used["location"] == dataset.source.label:
            raise CalibError(
                f"{checkpoint.label} was calibrated on episodes of {dataset.name}, and the set "
                "that said which is gone. Give another dataset, or quantize again, which records "
                f"them. {_ANYWAY}"
            )
        else:
            log.info(
                "%s does not list its calibration episodes, which were of another dataset (%s).",
                *(checkpoint.label, used["location"]),
            )


def _holdout(provenance: dict[str, Any], dataset: Dataset) -> set[int]:
    """The episodes that `calib quantize` held out, if it is known to have split the dataset."""
    keys = keys_given(provenance)
    seed = keys.get("sampler.split_seed", "0")
    is_told_elsewhere = keys.keys() & {"set", "holdout", "experiment", "--config-dir"}
    if is_told_elsewhere or not (provenance.get("holdout") and seed.isdecimal()):
        return set()
    options = {"plugin": "stratified", "part": "holdout", "split_seed": int(seed)}
    usable = [episode.steps for episode in dataset.episodes]
    pool = Pool(dataset.name, dataset.episodes, usable, dataset.trajectory)
    return set(registry.build("sampler", options).open_to(pool))
