"""Indexing, filtering, batching and display, for a set and for any selection from it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from html import escape
from operator import index as as_index
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, cast, overload

import numpy as np

from calib.base.errors import CalibError, suggest
from calib.contracts.filters import matching
from calib.contracts.observation import Observation
from calib.contracts.sample import Attention, Sample
from calib.files.arrays import Array
from calib.sets.metadata import Metadata

if TYPE_CHECKING:
    import pyarrow as pa
    import torch
    from torch.utils.data import DataLoader

IMAGES = "images."
"""How the key of each camera's frames begins, in a set of observations."""
_TASKS_SHOWN = 10


class WholeSet(Protocol):
    """What a selection needs of the `CalibrationSet` that it was made from."""

    record: Metadata

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> Path: ...
    @property
    def frames(self) -> "pa.Table": ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Sample: ...
    def labels(self, index: int) -> dict[str, Any]: ...
    def pictures(self, index: int, dataset: str | PathLike[str] | None) -> dict[str, Array]: ...
    def require_replayable(self) -> None: ...
    def pattern_for_batches(self, attention: Attention | None) -> Attention | None: ...


class LabelledSample(dict[str, Array]):
    """A sample's arrays. Labels such as `sample["task"]` can be looked up too, but are not keys."""

    def __init__(self, arrays: Sample, source: WholeSet, row: int) -> None:
        super().__init__(arrays)
        self.source, self.row = source, row

    def __missing__(self, key: str) -> Any:
        return self.source.labels(self.row)[key]

    def observation(self) -> Observation:
        if self.source.record.set.content != "observations":
            raise CalibError(f"{self.source.name} holds no observations. Add content=observations.")
        task = self.source.labels(self.row)["task"]
        images = {k.removeprefix(IMAGES): a for k, a in self.items() if k.startswith(IMAGES)}
        return Observation(images, self.get("state"), task, self.get("noise"))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Selection(Sequence[Sample]):
    """Some samples of one set, read on demand. A whole set is the selection of all of them."""

    def __init__(self, source: WholeSet, rows: Sequence[int]) -> None:
        self._source, self._rows = source, rows

    @property
    def source(self) -> WholeSet:
        """The whole set."""
        return self._source

    @property
    def rows(self) -> Sequence[int]:
        """Each sample's number in the whole set."""
        return self._rows

    @property
    def frames(self) -> "pa.Table":
        """A table that says where each sample came from."""
        return self.source.frames.take(np.array(self.rows, np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Sample]:
        # Sequence's own iterator would take a damaged file's IndexError for the end of the set.
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: SupportsIndex) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "SampleList": ...
    @overload
    def __getitem__(self, index: Sequence[int]) -> "Selection": ...
    def __getitem__(self, index: Any) -> "Sample | Selection":
        if isinstance(index, slice):
            return SampleList((self[n] for n in range(len(self))[index]), self.source)
        if isinstance(index, str):
            raise TypeError(f"A set is indexed by row. For a column, use frames[{index!r}].")
        if np.ndim(index):
            chosen = np.asarray(index) if len(index) else np.zeros(0, np.int64)
            return Selection(self.source, np.array(self.rows, np.int64)[chosen].tolist())
        return self._sample(as_index(index))

    def _sample(self, index: int) -> Sample:
        return self.source[self.rows[index]]

    def observation(self, index: int) -> Observation:
        """A sample as a policy takes it. The set must be made with `content=observations`."""
        return cast(LabelledSample, self[index]).observation()

    def where(self, **labels: Any) -> "Selection":
        """The samples whose labels all match. Give each label a value, several values or a
        function.

        A task is a text or a pattern, as for `sampler.tasks`.
        """
        frames, kept = self.frames, np.ones(len(self), bool)
        for label, wanted in labels.items():
            if label not in frames.column_names:
                raise CalibError(
                    f"There is no label '{label}'. {suggest(label, frames.column_names)}"
                )
            matches = wanted if callable(wanted) else self._matcher(label, wanted)
            kept &= np.array([matches(value) for value in frames[label].to_pylist()], bool)
        return Selection(self.source, np.array(self.rows, np.int64)[kept].tolist())

    def _matcher(self, label: str, wanted: Any) -> Callable[[Any], bool]:
        is_several = isinstance(wanted, Collection) and not isinstance(wanted, str)
        values = list(wanted) if is_several else [wanted]
        if label != "task":
            return values.__contains__
        known = self.source.frames["task"].drop_null().unique().to_pylist()
        return matching(list(map(str, values)), known, "where(task=…)").__contains__

    def row(self, index: int, dataset: str | PathLike[str] | None = None) -> dict[str, Any]:
        """A sample's labels, with its number as `row` and each camera's frame in `pictures`.

        Unless the set holds observations, the pictures are read from its dataset. Give `dataset` if
        that has moved.
        """
        row = self.rows[index]
        return self.source.labels(row) | {"pictures": self.source.pictures(row, dataset)}

    def dataloader(
        self,
        dtype: "torch.dtype | str | None" = None,
        *,
        batch_size: int = 1,
        device: "torch.device | str" = "cpu",
        attention: Attention | None = None,
        targets: bool = False,
        rows: bool = False,
    ) -> "DataLoader[Any]":
        """Batches of keyword arguments for a transformers language model, in float32 by default.

        `targets` adds the samples' other arrays, such as `actions`, and `rows` their numbers.
        """
        from calib.sets.dataloader import Batcher

        pattern = self.source.pattern_for_batches(attention)
        return Batcher(dtype, device, pattern, targets, rows).loader(self, batch_size)

    def __repr__(self) -> str:
        return f"<{len(self)} of the {len(self.source)} samples of {self.source.name}>"

    def _repr_html_(self) -> str:
        from calib.sets.frames import count_tasks

        record, frames = self.source.record, self.frames
        labels = (frames[key].to_pylist() for key in ("dataset", "task", "episode"))
        tasks = sorted(count_tasks(zip(*labels, strict=True)), key=lambda task: -task[3])
        part = f"{len(self)} of " if len(self) != len(self.source) else ""
        lines = [f"{record.model} on {record.dataset}, in {self.source.path}"]
        if len(tasks) > _TASKS_SHOWN:
            lines.append(f"The largest {_TASKS_SHOWN} of {len(tasks)} tasks are shown.")
        if not part:
            lines += [f"Warning: {warning}" for warning in record.provenance.warnings]
            lines += [f"Advice: {advice}" for advice in record.provenance.advice]
        cells = "".join(
            f"<tr><td>{escape(task or '(no instruction)')}</td><td>{episodes}</td><td>{n}</td></tr>"
            for _, task, episodes, n in tasks[:_TASKS_SHOWN]
        )
        return (  # The classes keep a notebook from setting text between dollar signs as formulas.
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.source.name)}</b>: {part}{len(self.source)} frames of "
            f"{record.set.content}<br>{'<br>'.join(map(escape, lines))}</p>"
            f"<table><tr><th>Task</th><th>Episodes</th><th>Frames</th></tr>{cells}</table></div>"
        )


class SampleList(list[Sample], Selection):
    """The result of slicing a set. It is a real `list`, whose samples have been read already."""

    __getitem__ = Selection.__getitem__

    def __init__(self, samples: Iterable[Sample], source: WholeSet) -> None:
        super().__init__(samples)
        self._source = source

    @property
    def rows(self) -> Sequence[int]:
        rows = [s.row for s in self if isinstance(s, LabelledSample) and s.source is self._source]
        if len(rows) < len(self):
            raise CalibError(f"This list has samples that are not rows of {self._source.name}.")
        return rows

    def _sample(self, index: int) -> Sample:
        return list.__getitem__(self, index)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
