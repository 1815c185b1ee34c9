"""Counts and warnings gathered while samples are made. They are journalled with each slice."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from calib.contracts.model import Feed
from calib.contracts.sample import Sample, Segment, sequence_length
from calib.files.arrays import Array
from calib.files.fingerprints import fingerprint
from calib.report.set_report import Thumbnails

_CLIPPED_SHARE = 0.1  # Quantile scaling clips 2% by design.
_KINDS = {segment.value: segment.name.lower() for segment in Segment}


@dataclass
class Findings:
    """The fields are plain JSON values, so that a resumed run can restore them from the journal."""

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
