"""An output folder with a record of what calib wrote there, so that calib deletes nothing else.

An *output* is a file or a folder directly in the output folder. A result has several, such as a
policy, its reports and its targets, and they all carry the result's key.
"""

import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.files.checksums import remembered_checksum
from calib.files.drafts import Draft, files_under
from calib.files.fingerprints import checksum
from calib.files.publishing import holding, keep_edited, require_free, written_whole
from calib.files.sealed import read_sealed, write_sealed

RECORD = "calib_written.json"


class _Output(BaseModel):
    key: str = ""
    checksums: dict[str, str] = {}
    """The checksum of each of its files, by the file's path within the output folder."""
    about: dict[str, Any] = {}


@contextmanager
def holding_outputs(folder: Path, key: str, overwrite: bool) -> Iterator["Outputs"]:
    """No other run changes the folder inside the block, so what is checked there stays true."""
    with holding(folder, ".quantizing", f"Waiting for another run that writes to {folder}."):
        yield Outputs(folder, key, overwrite)


class Outputs:
    def __init__(self, folder: Path, key: str, overwrite: bool) -> None:
        """`key` is a hash of all that decides the result of this run."""
        self.folder, self.key, self.overwrite = folder, key, overwrite
        self._record: dict[str, _Output] = {}
        with suppress(FileNotFoundError, DamagedDataError):  # Then nothing counts as calib's.
            stated = read_sealed(folder / RECORD, "")["outputs"]
            self._record = {name: _Output(**output) for name, output in stated.items()}

    def recorded(self, name: str) -> _Output:
        """What calib last wrote under this name. The record is empty if it wrote nothing."""
        return self._record.get(name, _Output())

    def is_own(self, name: str) -> bool:
        """Whether the output was written for this run's result."""
        return self.recorded(name).key == self.key

    def is_current(self, name: str) -> bool:
        """Whether the output was written for this run's result, and is still as it was written."""
        return self.is_own(name) and self._unchanged(name) == self.recorded(name).checksums.keys()

    def foreign(self, name: str) -> set[str]:
        """The files under this name that calib did not write, or that were changed since."""
        return self._files(name) - self._unchanged(name)

    def changed(self, name: str) -> set[str]:
        return self.foreign(name) & self.recorded(name).checksums.keys()

    def require_free(self, *names: str) -> None:
        """Refuse names that another result or another program has taken."""
        if not self.overwrite:
            require_free(self.folder, (n for n in names if self._files(n) and not self.is_own(n)))

    def require_unchanged(self, name: str) -> None:
        """Also refuse changed files. In weights, damage cannot be told from somebody's work."""
        self.require_free(name)
        if not self.overwrite:
            self._refuse_changed(self.changed(name))

    def unfinished(self, name: str) -> Path:
        """The hidden folder in which an output is made."""
        return self.folder / f".{name}.unfinished"

    @contextmanager
    def drafting(self, name: str, key: str = "") -> Iterator[Draft]:
        """A draft to work in. If the block fails, its commits stay for a run with the same key."""
        with Draft(self.unfinished(name), key) as draft:
            yield draft
            draft.discard()

    def publish(
        self, staged: Path, about: Mapping[str, Any] | None = None, replacing: Iterable[str] = ()
    ) -> None:
        """Move a file or a folder out of its draft, in place of the earlier output of its name.

        `about` is recorded with it. `replacing` names further files that are known to be calib's.
        """
        name, new = staged.name, files_under(staged, staged.parent)
        old = self._files(name)
        replaceable = self._unchanged(name) | (old & set(replacing))
        in_the_way = old & {name, *new} - replaceable
        if not self.overwrite:
            self._refuse_changed(in_the_way)
        checksums = {file: checksum(source) for file, source in new.items()}
        output = _Output(key=self.key, checksums=checksums, about=dict(about or {}))
        self._delete(name, replaceable | in_the_way, self._record | {name: output})
        if staged.is_dir() and (self.folder / name).exists():  # It still holds the user's files.
            for file, source in new.items():
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, self.folder / file)
        else:
            staged.replace(self.folder / name)

    def write(self, name: str, text: str) -> Path:
        """Publish a report or a recipe. An earlier one that was edited gets another name."""
        path, data = self.folder / name, text.encode("utf-8", "replace")
        if self.is_current(name) and path.read_bytes() == data:
            return path
        with self.drafting(name) as draft:
            (draft.folder / name).write_bytes(data)
            if self.changed(name):
                keep_edited(path)
            self.publish(draft.folder / name)
        return path

    def remove(self, name: str) -> None:
        if name in self._record:
            others = {other: output for other, output in self._record.items() if other != name}
            self._delete(name, self._unchanged(name), others)

    def remove_companions(self, name: str, but: Collection[str] = ()) -> None:
        """Remove the other outputs of a result that is about to be replaced, since they would pass
        for those of the new one. An output that the user changed stays whole."""
        if name in self._record and not self.is_own(name):
            for other in {path.name for path in self.folder.iterdir()} - {name, *but}:
                if self.recorded(other).key == self.recorded(name).key and not self.changed(other):
                    self.remove(other)

    def _delete(self, name: str, files: Iterable[str], record: dict[str, _Output]) -> None:
        """The new record is written before any file is deleted, so a full disk costs no file."""
        with written_whole(self.folder / RECORD) as draft:
            write_sealed(draft, {"outputs": {n: one.model_dump() for n, one in record.items()}})
            for file in files:
                (self.folder / file).unlink()
        self._record = record
        for folder in sorted([self.folder / name, *(self.folder / name).rglob("*")], reverse=True):
            with suppress(OSError):  # rmdir refuses a folder that is not empty.
                folder.rmdir()

    def _files(self, name: str) -> set[str]:
        return set(files_under(self.folder / name, self.folder))

    def _unchanged(self, name: str) -> set[str]:
        recorded = self.recorded(name).checksums
        found = recorded.keys() & self._files(name)
        return {file for file in found if recorded[file] == remembered_checksum(self.folder / file)}

    def _refuse_changed(self, files: Collection[str]) -> None:
        if files:
            raise CalibError(
                f"In {self.folder}, {shortlist(sorted(files), 3)} is not as calib wrote it. Move "
                "it away, or replace it with overwrite=true."
            )
