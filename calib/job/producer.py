"""Makes the samples of one slice of the plan. An executor decides where that happens."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from calib.base.exhaustion import FullMemoryError
from calib.base.notices import log, recording
from calib.base.runtime import Runtime, exact_float32, using_threads
from calib.base.spacing import evenly_spaced
from calib.contracts.model import Embedder, Feed, Frames, Inputs, Model, Moment
from calib.contracts.sample import COMPUTED, Content, Sample, Segment, sequence_length
from calib.files.arrays import Array
from calib.files.fingerprints import fingerprint
from calib.job.planning import Plan
from calib.policy.feed import PolicyFeed
from calib.report.set_report import SAMPLES_PICTURED, Thumbnails
from calib.report.thumbnails import thumbnails
from calib.sets.calibration_set import as_sample

_CLIPPED_SHARE = 0.1  # Quantile scaling clips 2% by design.
_KINDS = {segment.value: segment.name.lower() for segment in Segment}


@dataclass
class Findings:
    """Counts and warnings that are gathered while samples are made.

    The fields are plain JSON values, so that a resumed run can restore them from the journal.
    """

    seq_len: list[int] = field(default_factory=list)
    tally: dict[str, int] = field(default_factory=Counter)
    picture_hashes: dict[str, str] = field(default_factory=dict)
    """For each camera, the hash of its picture if all were the same, or else an empty text."""
    thumbnails: list[Thumbnails] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """The warnings that the dataset and the model gave."""
    batch_size: int = 0

    def note_frame(self, camera: str, image: Array) -> None:
        self.tally[f"frames:{camera}"] += 1
        self.tally[f"flat:{camera}"] += _is_flat(image)
        self._note_hash(camera, fingerprint(image.tobytes()))

    def note_sample(self, sample: Sample, feed: Feed) -> None:
        self.seq_len.append(sequence_length(sample))
        for kind, tokens in tokens_by_kind(sample).items():
            self.tally[f"tokens:{kind}"] += tokens
        if (clipped := feed.clipped(sample)) is not None:
            self.tally["actions:clipped"] += int(clipped.sum())
            self.tally["actions:all"] += clipped.size

    def extend(self, later: "Findings") -> None:
        self.seq_len += later.seq_len
        self.thumbnails += later.thumbnails
        self.batch_size = min(self.batch_size or later.batch_size, later.batch_size)
        for key, count in later.tally.items():
            self.tally[key] += count
        for camera, digest in later.picture_hashes.items():
            self._note_hash(camera, digest)

    def counted(self, kind: str) -> dict[str, int]:
        prefix = f"{kind}:"
        found = ((key, count) for key, count in self.tally.items() if key.startswith(prefix))
        return {key.removeprefix(prefix): count for key, count in found if count}

    def final_warnings(self) -> Iterator[str]:
        """The warnings that can be given only once every sample has been seen."""
        flat = self.counted("flat")
        for camera, frames in self.counted("frames").items():
            if camera in flat:
                how = f"is one constant colour in {flat[camera]} of {frames} frames"
            elif frames > 1 and self.picture_hashes[camera]:
                how = f"is constant: all {frames} frames show the same picture"
            else:
                continue
            yield f"Camera {camera} {how}. Choose another with dataset.cameras."
        actions = self.counted("actions")
        if (share := actions.get("clipped", 0) / actions.get("all", 1)) > _CLIPPED_SHARE:
            yield (
                f"{share:.0%} of the action values are clipped by the normalisation. "
                "Check that the statistics belong to this dataset (model.statistics)."
            )

    def _note_hash(self, camera: str, digest: str) -> None:
        is_same = self.picture_hashes.get(camera, digest) == digest
        self.picture_hashes[camera] = digest if is_same else ""


def tokens_by_kind(sample: Sample) -> dict[str, int]:
    counts = np.bincount(sample["segments"]).tolist() if "segments" in sample else []
    return {_KINDS[kind]: count for kind, count in enumerate(counts) if count}


def _is_flat(image: Array) -> bool:
    """Whether a frame is one colour, apart from compression noise. A sparse grid is tried first."""
    return all(int(np.ptp(part, axis=(0, 1)).max()) <= 2 for part in (image[::16, ::16], image))


@dataclass
class Slice:
    """Consecutive picks. `Producer.prepare` fills `inputs`, and `embed` turns them into
    `samples`."""

    inputs: list[Inputs] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)


@dataclass
class Producer:
    """Makes slices. It can be pickled, for Ray's workers, until it has loaded its weights."""

    model: Model
    plan: Plan
    content: Content
    runtime: Runtime

    def __post_init__(self) -> None:
        self._batch_size = self.runtime.batch_size
        self._pictured = set(evenly_spaced(range(len(self.plan)), SAMPLES_PICTURED))
        self._loading_warnings: list[str] = []

    @property
    def needs_embedder(self) -> bool:
        return self.content in COMPUTED

    @cached_property
    def embedder(self) -> Embedder:
        with recording(quiet=True) as self._loading_warnings:
            return self.model.embedder(self.runtime)

    def prepare(self, span: range) -> Slice:
        """Decode and preprocess a slice, which needs no weights."""
        made = Slice()
        with recording(quiet=True) as made.findings.warnings:
            for _, indices in groupby(
                span, lambda i: (self.plan[i].part, self.plan[i].pick.episode)
            ):
                self._prepare_episode(list(indices), made)
        return made

    def _prepare_episode(self, indices: Sequence[int], made: Slice) -> None:
        feed = self.plan.feeds[self.plan[indices[0]].part]
        moments = [self.plan.moment(self.plan[index]) for index in indices]
        frames = {} if self.content == "targets" else feed.frames(moments)
        for (_, camera, _), image in frames.items():
            made.findings.note_frame(f"{camera} of {feed.dataset.name}", image)
        for index, moment in zip(indices, moments, strict=True):
            views = feed.views(moment) if frames else []
            seen = [frames[moment.pick.episode, camera, step] for camera, step in views]
            sample = feed.prepare(moment)
            made.findings.note_sample(sample, feed)
            if self.content == "observations":
                sample, seen = _observe(feed, moment, frames)
            elif self.content == "inputs":
                sample = feed.policy_inputs(moment, seen)
            is_pictured = index in self._pictured
            pictures = list(map(feed.picture, seen)) if self.needs_embedder or is_pictured else []
            if pictures and is_pictured:
                caption = (moment.task, moment.pick.episode, moment.pick.step)
                made.findings.thumbnails.append((*caption, thumbnails(pictures)))
            made.inputs.append(Inputs(sample, pictures, [name for name, _ in views], feed.pixels))

    def embed(self, made: Slice, advance: Callable[[int], object] = int) -> Slice:
        """Complete a prepared slice, calling `advance` with the size of each finished batch."""
        with recording(quiet=True) as warnings:
            while batch := made.inputs[: self._batch_size if self.needs_embedder else None]:
                added = self._embed_batch(batch) if self.needs_embedder else [{} for _ in batch]
                if added is None:
                    continue
                made.samples += [i.sample | arrays for i, arrays in zip(batch, added, strict=True)]
                del made.inputs[: len(batch)]
                advance(len(batch))
        made.findings.warnings += [*self._loading_warnings, *warnings]
        made.findings.batch_size = self._batch_size
        return made

    def _embed_batch(self, batch: Sequence[Inputs]) -> list[Sample] | None:
        """Embed a batch. If memory runs out, halve the batch size and return None."""
        import torch

        from calib.policy.memory import running

        embedder = self.embedder  # Loading is outside `try`, since no smaller batch would help it.
        try:
            with (
                running(self.runtime, batch=self._batch_size),
                torch.inference_mode(),
                exact_float32(),
                using_threads(self.runtime.threads),
            ):
                return embedder(batch)
        except FullMemoryError:
            if not self.runtime.may_shrink or self._batch_size == 1:
                raise
        self._batch_size //= 2
        log.info("Out of memory; continuing with batch_size=%d.", self._batch_size)
        return None


def _observe(feed: Feed, moment: Moment, frames: Frames) -> tuple[Sample, list[Array]]:
    """The sample for a set of observations, and each camera's latest frame for the thumbnails."""
    assert isinstance(feed, PolicyFeed)
    processor, observation = feed.processor, feed.observation(moment, frames)
    latest = {camera: history[-1] for camera, history in observation.images.items()}
    sample = as_sample(
        observation if processor.takes_history else replace(observation, images=latest)
    )
    if processor.answer == "actions" and moment.signals.action is not None:
        sample["actions"], sample["action_is_pad"] = feed.recorded(moment)
    if (noise := feed.noise(moment)) is not None:
        sample["noise"] = noise
    return sample, list(latest.values())
