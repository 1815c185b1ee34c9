"""The format contract: write a stream of samples slice by slice, and read them back by index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from calib.base import registry
from calib.base.errors import CalibError, DamagedDataError
from calib.base.options import Plugin
from calib.contracts.sample import Content, Sample

if TYPE_CHECKING:
    import pyarrow as pa

Reader = Callable[[int], Sample]

_DESCRIPTIONS: dict[Content, str] = {
    "embeddings": "a language model's input embeddings",
    "targets": "targets without embeddings",
    "inputs": "a policy's preprocessed inputs",
    "observations": "raw pictures, state and actions",
    "arrays": "named arrays that are not a token sequence",
}


@dataclass(frozen=True)
class Place:
    """Where a set's files lie, and how many samples it has when complete."""

    folder: Path
    name: str
    count: int

    def file(self, suffix: str) -> Path:
        if "/" in suffix or "\\" in suffix:
            raise DamagedDataError(f"'{suffix}' cannot be part of the name of a set's file.")
        return self.folder / f"{self.name}{suffix}"


class Format(Plugin, ABC):
    """A format keeps no state outside its files, and `append` only makes them longer.

    So an interrupted run resumes by cutting each file back to its last recorded size, once the
    bytes up to there have matched their checksums. Files whose names start with a dot are scratch
    space, and are not part of the finished set.
    """

    label: ClassVar[str]
    """The `format` key of `<name>.json`."""
    version: ClassVar[int] = 1
    holds: ClassVar[tuple[Content, ...]]
    widens: ClassVar[bool] = False
    """Whether bfloat16 is stored as float32."""

    @abstractmethod
    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> Iterable[Path]:
        """Write the samples numbered from `start`, and return the files that grew."""

    def finish(self, place: Place, frames: "pa.Table", metadata: Mapping[str, Any]) -> Any:
        """Complete the files, and return JSON data that `reader` gets as `storage`.

        If the process is killed, this runs again. The files are then as `append` left them, except
        that their headers may have been written.
        """
        return None

    def header_size(self, place: Place, path: Path) -> int:
        """How many bytes at the start of a growing file `finish` writes anew."""
        return 0

    @abstractmethod
    def reader(self, place: Place, storage: Any) -> Reader:
        """A function that reads a sample by its index, in the types in which it is stored."""

    def claims(self, name: str) -> list[str]:
        """The names of files that it writes and that another program may have left in the
        folder."""
        return []

    def adopt(self, path: Path) -> tuple[Place, dict[str, Any]] | None:
        """Recognise a set that another program wrote, and return its place and metadata."""
        return None

    def require_fit(self, name: str, content: Content) -> None:
        if content not in self.holds:
            formats = registry.names("format")
            fitting = [
                other for other in formats if content in registry.find("format", other).holds
            ]
            raise CalibError(
                f"The format '{name}' holds {_DESCRIPTIONS[self.holds[0]]}, and these samples are "
                f"{_DESCRIPTIONS[content]}. Use {' or '.join(f'format={f}' for f in fitting)}."
            )
