"""Writes a set so that it has its final names only when it is complete."""

import glob
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.contracts.checks import require_sound
from calib.contracts.format import Format, Place
from calib.contracts.sample import Content, Sample
from calib.files.drafts import Draft
from calib.files.fingerprints import fingerprint
from calib.files.publishing import (
    holding,
    keep_edited,
    publish,
    publishing_in,
    require_free,
    require_space,
)
from calib.files.sealed import FileRecord, write_sealed
from calib.sets.metadata import (
    FRAMES,
    REPORT,
    SCHEMA,
    Lengths,
    Metadata,
    Origin,
    SetRecord,
    metadata_files,
    read_metadata,
    set_id,
)
from calib.sets.verify import find_damage

if TYPE_CHECKING:
    import pyarrow as pa

SLICE = 16
"""Samples per slice: the unit of committing, resuming and sharing out work."""


class SetWriter:
    def __init__(
        self,
        place: Place,
        format_config: Mapping[str, Any],
        content: Content,
        samples_hash: str,
        *,
        overwrite: bool = False,
        conditions: Any = None,
    ) -> None:
        """A draft is resumed only by a run with the same `samples_hash` and `conditions`."""
        self.place, self.content, self.overwrite = place, content, overwrite
        self.format_name: str = format_config["plugin"]
        self.format: Format = registry.build("format", format_config)
        self.format.require_fit(self.format_name, content)
        self.id = set_id(samples_hash, self.format_name, place.name)
        self.path = place.file(".json")
        folder = place.folder / f".{place.name}.{self.id}.partial"
        self._staged = Place(folder, place.name, place.count)
        header_size = partial(self.format.header_size, self._staged)
        self.draft = Draft(folder, fingerprint(self.id, conditions), header_size)

    def existing(self) -> Metadata | None:
        """The metadata of the set that has this name now."""
        with suppress(CalibError, OSError):
            return read_metadata(self.path)
        return None

    def is_up_to_date(self) -> bool:
        existing = self.existing()
        same = existing is not None and existing.set.id == self.id
        return same and not self.overwrite and not find_damage(self.path)

    def check_target(self, names: Sequence[str] = ()) -> None:
        """Refuse to replace anything but an earlier, damaged copy of this same set."""
        existing = self.existing()
        is_same = existing is not None and existing.set.id == self.id
        # If the metadata itself is damaged, the id in the folder's name still identifies the set.
        has_own_folder = existing is None and self.place.folder.name.endswith(f"-{self.id}")
        if self.overwrite or has_own_folder:
            return
        wanted = {self.path.name, *self.format.claims(self.place.name), *names}
        own = {self.path.name, *existing.files} if existing and is_same else set()
        require_free(self.place.folder, wanted - own)

    def require_space(self, size: float) -> None:
        remaining = size * (1 - self.draft.done / self.place.count)
        fix = "Take fewer frames, or write to another disk."
        require_space([(self.place.folder, remaining)], "The set", fix)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the output against other runs. A failure with nothing to resume leaves no trace."""
        lock, waiting = f".{self.place.name}.lock", "Waiting for another run that writes this set."
        with holding(self.place.folder, lock, waiting), self.draft:
            if self.draft.sealed:  # An earlier run finished the files, and did not publish them.
                if not self._draft_is_damaged():
                    self._publish()
                self.draft.discard()
                self.draft.reopen()
            yield

    def append(
        self,
        samples: Sequence[Sample],
        note: Mapping[str, Any] | None = None,
        origin: Callable[[int], str] = "sample {}".format,
    ) -> None:
        """Check a slice and commit it. `origin` names a sample by its number, for an error."""
        start = self.draft.done
        for index, sample in enumerate(samples, start):
            require_sound(sample, origin(index))
        grown = list(self.format.append(self._staged, start, samples))
        self.draft.commit(start + len(samples), grown, note)

    def finish(self, frames: "pa.Table", origin: Origin, attachments: Mapping[str, bytes]) -> None:
        import pyarrow.parquet as pq  # A robot, which lacks it, imports this module too.

        if not self.draft.done == len(frames) == self.place.count:
            raise RuntimeError(f"{self.draft.done} of {self.place.count} samples were written.")
        metadata = self._describe(frames, origin)
        metadata.set.storage = self.format.finish(self._staged, frames, metadata.as_dict())
        pq.write_table(frames, self._staged.file(FRAMES))
        for suffix, data in attachments.items():
            self._staged.file(suffix).write_bytes(data)
        visible = sorted(self.draft.folder.glob("[!.]*"))
        metadata.files = {path.name: FileRecord.of(path) for path in visible}
        if self.path.name in metadata.files:
            raise CalibError(f"This format writes {self.path.name} itself. Choose another name.")
        write_sealed(self._staged.file(".json"), metadata.as_dict(), indent=2)
        self.draft.seal([*metadata.files, self.path.name])
        self._publish()

    def _describe(self, frames: "pa.Table", origin: Origin) -> Metadata:
        episodes = zip(frames["dataset"].to_pylist(), frames["episode"].to_pylist(), strict=True)
        fields: dict[str, Any] = dict(vars(origin))
        if not frames["episode"].null_count:
            fields["num_episodes"] = len(set(episodes))
        return Metadata(
            format=self.format.label,
            version=self.format.version,
            num_frames=len(frames),
            sequence_length_stats=Lengths.of(frames["seq_len"].to_pylist()),
            set=SetRecord(
                schema=SCHEMA,
                name=self.place.name,
                id=self.id,
                format=self.format_name,
                content=self.content,
                storage=None,
            ),
            files={},
            **fields,
        )

    def _draft_is_damaged(self) -> bool:
        """Checks a sealed draft. Once its files begin to move, they are checked where they land."""
        files = [self.draft.folder / name for name in self.draft.sealed]
        return all(map(Path.exists, files)) and bool(find_damage(files[-1]))

    def _publish(self) -> None:
        """Move the sealed files into place. The metadata goes last: it declares the set whole."""
        names, folder = self.draft.sealed, self.place.folder
        with publishing_in(folder):
            waiting = [name for name in names if (self.draft.folder / name).exists()]
            if waiting == names:
                self.check_target(names)
                self._keep_edited_report()
            else:  # A run was killed while moving, and another set may have come since.
                require_free(folder, [] if self.overwrite else waiting)
            publish(self.draft.folder, folder, names, self._replaced(names))
        self.draft.discard()
        if self.content != "targets":  # The name is taken now, so other drafts of it are useless.
            for stale in drafts(self.place):
                shutil.rmtree(stale, ignore_errors=True)

    def _keep_edited_report(self) -> None:
        existing, report = self.existing(), self.place.file(REPORT)
        written = existing and existing.files.get(report.name)
        if written and report.is_file() and written.damage(report):
            keep_edited(report)

    def _replaced(self, names: Sequence[str]) -> list[str]:
        """The files to remove: all of any set that shares a file name with this one."""
        doomed = [*self.format.claims(self.place.name), *names]
        for path in metadata_files(self.place.folder):
            with suppress(CalibError):
                theirs = [path.name, *read_metadata(path).files]
                doomed += theirs if set(theirs) & set(names) else []
        return doomed


def drafts(place: Place) -> list[Path]:
    """The unfinished sets of this name. Each has its own folder, so none costs another its work."""
    return list(place.folder.glob(f".{glob.escape(place.name)}.{'[0-9a-f]' * 12}.partial"))
