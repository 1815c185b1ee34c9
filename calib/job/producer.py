"""Makes the samples of one slice of the plan. An executor decides where that happens."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.base.spacing import evenly_spaced
from calib.contracts.model import Embedder, Feed, Inputs, Model, Moment
from calib.contracts.sample import COMPUTED, Content, Sample, Segment, sequence_length
from calib.files.arrays import BFLOAT16, Array
from calib.files.fingerprints import fingerprint
from calib.job.planning import Plan, Planned

_SAMPLES_PICTURED = 12
_THUMBNAIL_SIDE = 192
_THUMBNAILS_PER_SAMPLE = 3


@dataclass
class Slice:
    """A slice on its way to the set, with what the report needs to know of it."""

    plan: Sequence[Planned]
    inputs: list[Inputs] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    seq_len: list[int] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    looks: dict[str, str] = field(default_factory=dict)
    """Per camera, a hash of the one picture that it showed throughout; empty if it varied."""
    thumbnails: dict[str, list[str]] = field(default_factory=dict)
    batch_size: int = 0

    def note(self) -> dict[str, Any]:
        return {
            "seq_len": self.seq_len,
            "tally": dict(self.tally),
            "looks": self.looks,
            "thumbnails": self.thumbnails,
            "batch_size": self.batch_size,
        }


@dataclass
class Producer:
    """Can be pickled until it has loaded its weights."""

    model: Model
    plan: Plan
    content: Content
    runtime: Runtime

    def __post_init__(self) -> None:
        self._batch_size = self.runtime.batch_size
        self._pictured = set(evenly_spaced(range(len(self.plan)), _SAMPLES_PICTURED))

    @property
    def needs_embedder(self) -> bool:
        return self.content in COMPUTED

    @cached_property
    def embedder(self) -> Embedder:
        return self.model.embedder(self.runtime)

    def prepare(self, span: range) -> Slice:
        """Everything that needs no weights."""
        piece = Slice([self.plan[index] for index in span])
        episodes = defaultdict(list)
        for index, item in zip(span, piece.plan, strict=True):
            episodes[item.part, item.pick.episode].append(index)
        for indices in episodes.values():
            self._prepare_episode(indices, piece)
        return piece

    def _prepare_episode(self, indices: Sequence[int], piece: Slice) -> None:
        feed = self.plan.feeds[self.plan[indices[0]].part]
        moments = [self.plan.moment(self.plan[index]) for index in indices]
        frames = {} if self.content == "targets" else _decode(feed, moments, piece)
        for index, moment in zip(indices, moments, strict=True):
            views = feed.views(moment) if frames else []
            seen = [frames[view] for view in views]
            sample = feed.prepare(moment)
            piece.seq_len.append(sequence_length(sample))
            _count(piece.tally, sample, feed)
            pictures = [feed.picture(frame) for frame in seen]
            if index in self._pictured:
                piece.thumbnails[str(index)] = _thumbnails(pictures)
            if self.content == "inputs":
                sample = feed.policy_inputs(moment, seen)
            piece.inputs.append(Inputs(sample, pictures, [camera for camera, _ in views]))

    def embed(self, piece: Slice, advance: Callable[[int], object] = int) -> Slice:
        """Complete a prepared slice, calling `advance` with the size of each finished batch."""
        while batch := piece.inputs[: self._batch_size if self.needs_embedder else None]:
            added = self._embed_batch(batch) if self.needs_embedder else [{} for _ in batch]
            if added is None:
                continue
            for inputs, arrays in zip(batch, added, strict=True):
                self._require_finite(arrays, piece.plan[len(piece.samples)])
                piece.samples.append(inputs.sample | arrays)
            del piece.inputs[: len(batch)]
            advance(len(batch))
        piece.batch_size = self._batch_size
        return piece

    def _embed_batch(self, batch: Sequence[Inputs]) -> list[Sample] | None:
        """None if the batch did not fit, and the next try will be smaller."""
        import torch

        try:
            with torch.inference_mode():
                return self.embedder(batch)
        except torch.OutOfMemoryError:
            if not self.runtime.may_shrink or self._batch_size == 1:
                raise CalibError(
                    f"{self.runtime.device} ran out of memory at batch_size={self._batch_size}. "
                    "Lower it, or use dtype=bfloat16 or device=cpu."
                ) from None
        self._batch_size //= 2
        log.info("Out of memory; continuing with batch_size=%d.", self._batch_size)
        return None

    def _require_finite(self, arrays: Sample, item: Planned) -> None:
        for key, array in arrays.items():
            if not _is_finite(array):
                dataset = self.plan.feeds[item.part].dataset
                raise CalibError(
                    f"{key} is NaN or infinite for {dataset.name}, episode {item.pick.episode}, "
                    f"step {item.pick.step}. Check the checkpoint's weights and statistics."
                )


def _is_finite(array: Array) -> bool:
    if array.dtype == BFLOAT16:  # An exponent of all ones is infinity or NaN.
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7F80)
    return bool(np.isfinite(array).all())


def _decode(feed: Feed, moments: Sequence[Moment], piece: Slice) -> dict[tuple[str, int], Array]:
    """Each frame that picks of one episode need, decoded once."""
    wanted = defaultdict(set)
    for camera, step in (view for moment in moments for view in feed.views(moment)):
        wanted[camera].add(step)
    frames = {}
    for camera, steps in wanted.items():
        images = feed.dataset.upright_images(moments[0].pick.episode, sorted(steps), camera)
        label = f"{camera} of {feed.dataset.name}"
        for step, image in zip(sorted(steps), images, strict=True):
            frames[camera, step] = image
            piece.tally[f"frames:{label}"] += 1
            piece.tally[f"flat:{label}"] += _is_flat(image)
            look = fingerprint(image.tobytes())
            piece.looks[label] = look if piece.looks.get(label, look) == look else ""
    return frames


def _is_flat(image: Array) -> bool:
    """Whether a frame is one colour, but for what compression adds."""
    return all(int(np.ptp(part, axis=(0, 1)).max()) <= 2 for part in (image[::16, ::16], image))


def _count(tally: Counter[str], sample: Sample, feed: Feed) -> None:
    if "segments" in sample:
        for kind, rows in enumerate(np.bincount(sample["segments"]).tolist()):
            tally[f"rows:{Segment(kind).name.lower()}"] += rows
    if (clipped := feed.clipped(sample)) is not None:
        tally["actions:clipped"] += int(clipped.sum())
        tally["actions:all"] += clipped.size


def _thumbnails(pictures: Sequence[Array]) -> list[str]:
    """Base64 JPEGs of the first, the last and one between."""
    encoded = []
    for picture in evenly_spaced(pictures, _THUMBNAILS_PER_SAMPLE):
        image, buffer = Image.fromarray(picture), io.BytesIO()
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(buffer, "JPEG", quality=85)
        encoded.append(base64.b64encode(buffer.getvalue()).decode())
    return encoded
