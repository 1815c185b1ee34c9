"""An output folder, with a record of what calib wrote there. Nothing else is ever deleted."""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.base.notices import log
from calib.files.checksums import remembered_checksum
from calib.files.fingerprints import checksum
from calib.files.publishing import holding, written_whole
from calib.files.sealed import read_sealed, sealed
from calib.quantize.drafts import drafting

RECORD = "calib_written.json"


class _Output(BaseModel):
    """A file or a folder directly in the output folder."""

    key: str
    """The hash of the result that it belongs to."""
    checksums: dict[str, str]
    """Of each of its files, by the path within the output folder."""
    about: dict[str, Any]


@contextmanager
def holding_outputs(folder: Path, key: str, overwrite: bool) -> Iterator["Outputs"]:
    """No other run changes the folder inside the block, so what is checked there stays true."""
    with holding(folder, ".quantizing", f"Waiting for another run that writes to {folder}."):
        yield Outputs(folder, key, overwrite)


class Outputs:
    def __init__(self, folder: Path, key: str, overwrite: bool) -> None:
        """`key` is the hash of the result that this run makes."""
        self.folder, self._key, self._overwrite = folder, key, overwrite
        self._record: dict[str, _Output] = {}
        with suppress(FileNotFoundError, DamagedDataError):  # Then nothing counts as calib's.
            stated = read_sealed(folder / RECORD, "")["outputs"]
            self._record = {name: _Output(**output) for name, output in stated.items()}

    def is_own(self, name: str) -> bool:
        """Whether it was written for this same result."""
        return name in self._record and self._record[name].key == self._key

    def is_current(self, name: str) -> bool:
        """Whether it is also still as it was written."""
        return self.is_own(name) and self._unchanged(name) == self.listed(name)

    def listed(self, name: str) -> set[str]:
        return set(self._record[name].checksums) if name in self._record else set()

    def about(self, name: str) -> dict[str, Any]:
        return self._record[name].about

    def foreign(self, name: str) -> set[str]:
        """The files under this name that calib did not write, or that were changed since."""
        return _files(self.folder, name).keys() - self._unchanged(name)

    def changed(self, name: str) -> set[str]:
        return self.foreign(name) & self.listed(name)

    def require_free(self, *names: str) -> None:
        """Refuse names that another result or another program has taken."""
        for name in () if self._overwrite else names:
            if _files(self.folder, name) and not self.is_own(name):
                raise taken(self.folder / name)

    def require_unchanged(self, name: str) -> None:
        """For weights, where damage cannot be told from somebody's work on them."""
        self.require_free(name)
        if not self._overwrite:
            self._refuse_changed(self.changed(name))

    def place(
        self,
        draft: Path,
        name: str,
        about: Mapping[str, Any] | None = None,
        replacing: Iterable[str] = (),
    ) -> None:
        """Give a file or a folder its name. `replacing` are further files known to be calib's."""
        path, old = self.folder / name, _files(self.folder, name)
        new = {
            name + file.removeprefix(draft.name): source
            for file, source in _files(draft.parent, draft.name).items()
        }
        doomed = self._unchanged(name) | (old.keys() & set(replacing))
        in_the_way = old.keys() & {name, *new} - doomed
        if not self._overwrite:
            self._refuse_changed(in_the_way)
        checksums = {file: checksum(source) for file, source in new.items()}
        output = _Output(key=self._key, checksums=checksums, about=dict(about or {}))
        self._delete(name, doomed | in_the_way, self._record | {name: output})
        if draft.is_dir() and path.exists():  # It still holds files of the user's.
            for file, source in new.items():
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, self.folder / file)
        else:
            draft.replace(path)

    def write(self, name: str, text: str) -> Path:
        """A report or a recipe. An earlier one that was edited is kept under another name."""
        path, data = self.folder / name, text.encode("utf-8", "replace")
        if self.is_current(name) and path.read_bytes() == data:
            return path
        with drafting(path, place=lambda draft: self.place(draft, name)) as draft:
            draft.write_bytes(data)
            if self.changed(name):
                kept = path.replace(path.with_stem(f"{path.stem}.edited-{checksum(path)[:6]}"))
                log.info("%s was edited, so it is kept as %s.", path, kept.name)
        return path

    def remove(self, name: str) -> None:
        if name in self._record:
            others = {other: output for other, output in self._record.items() if other != name}
            self._delete(name, self._unchanged(name), others)

    def remove_companions(self, name: str, but: Collection[str] = ()) -> None:
        """Before a result is replaced, since its reports and targets would pass for the new one's.

        One that was changed stays whole.
        """
        if name in self._record and not self.is_own(name):
            key = self._record[name].key
            for other in {path.name for path in self.folder.iterdir()} & self._record.keys():
                is_companion = self._record[other].key == key and other not in (name, *but)
                if is_companion and not self.changed(other):
                    self.remove(other)

    def _delete(self, name: str, files: Iterable[str], record: dict[str, _Output]) -> None:
        """The new record is written first, so that a full disk costs no file."""
        document = {"outputs": {key: output.model_dump() for key, output in record.items()}}
        with written_whole(self.folder / RECORD) as draft:
            draft.write_text(json.dumps(sealed(document), indent=1), "ascii")
            for file in files:
                (self.folder / file).unlink()
        self._record = record
        for folder in sorted([self.folder / name, *(self.folder / name).rglob("*")], reverse=True):
            with suppress(OSError):  # Only empty folders go.
                folder.rmdir()

    def _unchanged(self, name: str) -> set[str]:
        recorded = self._record[name].checksums if name in self._record else {}
        found = recorded.keys() & _files(self.folder, name).keys()
        return {file for file in found if recorded[file] == remembered_checksum(self.folder / file)}

    def _refuse_changed(self, files: Collection[str]) -> None:
        if files:
            raise CalibError(
                f"In {self.folder}, {shortlist(sorted(files), 3)} is not as calib wrote it. Move "
                "it away, or replace it with overwrite=true."
            )


def taken(path: Path) -> CalibError:
    return CalibError(
        f"{path} exists and was made from other inputs, or not by calib. Choose another "
        "output_dir, or replace it with overwrite=true."
    )


def _files(folder: Path, name: str) -> dict[str, Path]:
    """The file of this name, or those in the folder of this name, by their paths in `folder`."""
    paths = (folder / name, *(folder / name).rglob("*"))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
