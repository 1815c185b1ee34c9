"""An opened set, which is a sequence of samples that are read from its files on demand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from calib.base import limits, registry
from calib.base.errors import CalibError, DamagedDataError
from calib.base.notices import warn
from calib.contracts.format import Place, Reader
from calib.contracts.observation import Observation
from calib.contracts.sample import (
    Attention,
    Content,
    Sample,
    attention_allowed,
    attention_blocks,
)
from calib.files.arrays import Array, widened
from calib.files.checksums import fingerprint_contents
from calib.files.fingerprints import fingerprint
from calib.sets.metadata import FRAMES, Metadata
from calib.sets.rows import IMAGES, LabelledSample, Selection
from calib.sets.verify import find_damage

if TYPE_CHECKING:
    import pyarrow as pa

    from calib.contracts.dataset import Dataset


class CalibrationSet(Selection):
    def __init__(
        self,
        place: Place,
        record: Metadata,
        metadata_path: Path | None,
        attention: Attention | None = None,
    ) -> None:
        _require_pattern(attention)
        self.place, self.attention = place, attention
        self.record = record
        """The same as `metadata`, as typed objects."""
        self.metadata_path = metadata_path
        """The path of `<name>.json`. It is None for a bare `.bin` from the original script."""
        self._datasets: dict[tuple[str, object], Dataset] = {}

    @property
    def source(self) -> "CalibrationSet":
        return self

    @property
    def rows(self) -> Sequence[int]:
        return range(self.place.count)

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def path(self) -> Path:
        """The folder that holds the set."""
        return self.place.folder

    @property
    def content(self) -> Content:
        return self.record.set.content

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What `<name>.json` holds."""
        return self.record.as_dict()

    @property
    def provenance(self) -> dict[str, Any]:
        return dict(self.metadata.get("provenance", {}))

    @cached_property
    def frames(self) -> "pa.Table":
        """A table that says where each sample came from."""
        import pyarrow.parquet as pq

        from calib.sets.frames import frames_table

        with self._reading():
            if self.metadata_path is None:  # The original script records only lengths.
                dataset, lengths = self.record.dataset, self.record.set.storage["rows"]
                return frames_table([{"dataset": dataset, "seq_len": n} for n in lengths])
            frames = pq.ParquetFile(self.place.file(FRAMES)).read()
            if len(frames) != len(self):
                raise ValueError(f"it has {len(self)} samples and {len(frames)} rows of frames")
            return frames

    def _sample(self, index: int) -> Sample:
        sample = {key: widened(array) for key, array in self.stored(index).items()}
        if "attention_blocks" in sample:
            with self._reading():
                tokens = len(sample["attention_blocks"])
                limits.require_within(tokens, limits.ROWS, f"The length of a sample of {self.name}")
                sample["attention_allowed"] = attention_allowed(sample["attention_blocks"])
        return LabelledSample(sample, self, self.rows[index])

    def stored(self, index: int) -> Sample:
        """A sample in its stored types, with the attention pattern left compact."""
        position = range(len(self))[index]
        with self._reading():
            sample = self._reader(position)
        if self.attention and "inputs_embeds" in sample and "attention_blocks" not in sample:
            tokens = len(sample["inputs_embeds"])
            sample["attention_blocks"] = attention_blocks(self.attention, tokens)
        return sample

    def labels(self, index: int) -> dict[str, Any]:
        """A sample's row of `frames`, and its number as `row`."""
        row = self.rows[index]
        return {"row": row, **self.frames.slice(row, 1).to_pylist()[0]}

    def pictures(self, index: int, dataset: str | PathLike[str] | None = None) -> dict[str, Array]:
        """Each camera's upright uint8 frame, before any resizing; [T, H, W, 3] for a window."""
        from calib.sets.sources import reopen

        if self.content == "observations":
            return dict(self.observation(index).images)
        labels, provenance = self.labels(index), self.record.provenance
        record = next((d for d in provenance.datasets if d.name == labels["dataset"]), None)
        if record is None or labels["episode"] is None:
            raise CalibError(f"{self.name} does not record which steps its samples come from.")
        if (key := (record.name, dataset)) not in self._datasets:
            try:
                self._datasets[key] = reopen(record, provenance, dataset)
            except CalibError as error:
                raise CalibError(f"{error} Say where that data is now: dataset=FOLDER.") from None
        steps, pictures = labels.get("steps"), {}
        for name, camera in record.cameras.items():
            read = self._datasets[key].upright_images
            frames = read(labels["episode"], steps or [labels["step"]], camera)
            pictures[name] = frames if steps else frames[0]
        return pictures

    def fingerprint(self) -> str:
        """A hash of the files' content, and of any attention pattern given for them."""
        files = self.metadata["files"]
        content = (
            files if self.metadata_path else fingerprint_contents(self.path / n for n in files)
        )
        return fingerprint(content, self.attention)

    def require_replayable(self, attention: Attention | None = None) -> None:
        """Refuse a set whose samples cannot be run through a language model."""
        if self.content != "embeddings":
            raise CalibError(
                f"{self.name} holds no embeddings. Make it from a token model, with "
                "format=bin or format=safetensors and content=embeddings, without targets_only."
            )
        if not attention and "attention_blocks" not in self.stored(0):
            raise CalibError(
                f"{self.name} does not record its attention pattern. Give attention=bidirectional "
                "(OpenVLA-OFT) or attention=causal (plain OpenVLA) where you open it."
            )

    def recorded_blocks(self) -> Array | None:
        """The first sample's attention pattern, if the files have one."""
        with self._reading():
            return self._reader(0).get("attention_blocks")

    def contradicts(self, attention: Attention) -> bool:
        blocks = self.recorded_blocks()
        return blocks is not None and bool(
            (blocks != attention_blocks(attention, len(blocks))).any()
        )

    def pattern_for_batches(self, attention: Attention | None) -> Attention | None:
        """The attention pattern to give the samples, or None if they record their own."""
        _require_pattern(attention)
        self.require_replayable(attention)
        if attention and self.contradicts(attention):
            warn(f"{self.name} records another pattern, so attention={attention} is ignored.")
        return attention if self.recorded_blocks() is None else None

    @cached_property
    def _reader(self) -> Reader:
        format = registry.build("format", {"plugin": self.record.set.format})
        reader: Reader = format.reader(self.place, self.record.set.storage)
        return reader

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (CalibError, MemoryError):
            raise
        except Exception as error:  # The parsers of zip, npy and parquet share no base class.
            # If the files are intact, a plugin's reader has a bug. One of calib's own readers can
            # then only have been misled by the metadata.
            format = registry.find("format", self.record.set.format)
            is_ours = format.__module__.startswith("calib.")
            if not is_ours and self.metadata_path and not find_damage(self.metadata_path):
                error.add_note(
                    f"The files of {self.name} are intact, so check its format's reader."
                )
                raise
            raise DamagedDataError(
                f"The set {self.name} in {self.path} cannot be read ({error!r}). "
                "`calib verify` names the damaged file."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if key != "_reader"}
        return kept | {"_datasets": {}}

    def __repr__(self) -> str:
        return f"<CalibrationSet {self.name}: {len(self)} samples in {self.path}>"


def _require_pattern(attention: object) -> None:
    if attention not in (None, *get_args(Attention)):
        raise CalibError(f"attention={attention} is not valid. Use causal or bidirectional.")


def as_sample(observation: Observation) -> Sample:
    """The arrays that a set stores for an observation. Its task goes into the frames table."""
    sample = {IMAGES + camera: frames for camera, frames in observation.images.items()}
    if observation.state is not None:
        sample["state"] = np.asarray(observation.state, np.float32)
    return sample
