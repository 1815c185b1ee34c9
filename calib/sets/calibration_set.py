"""A set, opened: a sequence of samples that maps its files instead of reading them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from calib.base import limits, registry
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.format import Place, Reader
from calib.contracts.observation import Observation
from calib.contracts.sample import (
    Attention,
    Content,
    Sample,
    attention_allowed,
    attention_blocks,
)
from calib.files.arrays import widened
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.sets.metadata import FRAMES, Metadata
from calib.sets.observations import as_observation
from calib.sets.verify import find_damage

if TYPE_CHECKING:
    import pyarrow as pa
    import torch
    from torch.utils.data import DataLoader


class CalibrationSet(Sequence[Sample]):
    def __init__(
        self,
        place: Place,
        record: Metadata,
        metadata_path: Path | None,
        attention: Attention | None = None,
    ) -> None:
        self.place, self.attention = place, attention
        self.record = record
        """`metadata`, typed."""
        self.metadata_path = metadata_path
        """None for a set from the original script, which records no checksums or provenance."""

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
        """Where each sample came from."""
        import pyarrow.parquet as pq

        from calib.sets.frames import unknown_frames

        with self._reading():
            if self.metadata_path is None:
                return unknown_frames(self.record.dataset, self.record.set.storage)
            frames = pq.ParquetFile(self.place.file(FRAMES)).read()
            if len(frames) != len(self):
                raise ValueError(f"it has {len(self)} samples and {len(frames)} rows of frames")
            return frames

    def __len__(self) -> int:
        return self.place.count

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        sample = {key: widened(array) for key, array in self.stored(index).items()}
        if "attention_blocks" in sample:
            with self._reading():
                rows = len(sample["attention_blocks"])
                limits.require_within(rows, limits.ROWS, f"The length of a sample of {self.name}")
                sample["attention_allowed"] = attention_allowed(sample["attention_blocks"])
        return sample

    def __iter__(self) -> Iterator[Sample]:
        # Sequence's own would take an IndexError from a damaged file for the end of the set.
        return (self[index] for index in range(len(self)))

    def stored(self, index: int) -> Sample:
        """A sample in its stored types, with the attention pattern left compact."""
        position = range(len(self))[index]
        with self._reading():
            sample = self._reader(position)
        if self.attention and "inputs_embeds" in sample and "attention_blocks" not in sample:
            rows = len(sample["inputs_embeds"])
            sample["attention_blocks"] = attention_blocks(self.attention, rows)
        return sample

    def observation(self, index: int) -> Observation:
        """What a policy takes, from a set made with `content=observations`."""
        if self.content != "observations":
            raise CalibError(f"{self.name} holds no observations. Add content=observations.")
        return as_observation(self.stored(index), self.frames["task"][index].as_py())

    def fingerprint(self) -> str:
        """A hash of the files' content, and of any attention pattern given for them."""
        files = self.metadata["files"]
        content = files if self.metadata_path else fingerprint_files([self.path / n for n in files])
        return fingerprint(content, self.attention)

    def require_replayable(self) -> None:
        """Refuse a set whose samples cannot be run through a language model."""
        if self.content != "embeddings":
            raise CalibError(
                f"{self.name} holds no embeddings. Make it from a token model, with "
                "format=bin or format=safetensors and content=embeddings, without targets_only."
            )
        if "attention_blocks" not in self.stored(0):
            raise CalibError(
                f"{self.name} does not record its attention pattern. Give attention=bidirectional "
                "(OpenVLA-OFT) or attention=causal (plain OpenVLA) where you open it."
            )

    def dataloader(
        self,
        dtype: "torch.dtype | str | None" = None,
        *,
        batch_size: int = 1,
        device: "torch.device | str" = "cpu",
        attention: Attention | None = None,
    ) -> "DataLoader[Any]":
        """Batches of keyword arguments for a transformers language model, in float32 by default."""
        from calib.sets.dataloader import make_dataloader

        samples = CalibrationSet(
            self.place, self.record, self.metadata_path, attention or self.attention
        )
        samples.require_replayable()
        return make_dataloader(samples, dtype, batch_size, device)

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
            # What calib's own readers raise on intact files comes from the metadata.
            is_ours = registry.find("format", self.record.set.format).__module__.startswith(
                "calib."
            )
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
        return {key: value for key, value in vars(self).items() if key != "_reader"}

    def __repr__(self) -> str:
        return f"<CalibrationSet {self.name}: {len(self)} samples in {self.path}>"
