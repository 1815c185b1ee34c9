"""What calib prints: log lines and progress on stderr, results on stdout."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_exhaustion
from calib.base.notices import log

if TYPE_CHECKING:
    from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "CALIB_API_KEY")
_URL_SECRETS = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\?)[^\s'\"]*(?:[Ss]ignature|token)=[^\s'\"]*")


def printable(text: object) -> str:
    """Text that cannot steer a terminal and holds no credential."""
    cleaned = _URL_SECRETS.sub("***", _CONTROL_CHARACTERS.sub("?", str(text)))
    for variable in _SECRET_VARIABLES:
        if secret := os.environ.get(variable):
            cleaned = cleaned.replace(secret, "***")
    return cleaned


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(prefix + printable(self.format(record)), file=sys.stderr)


def show_log() -> None:
    """Send calib's log to stderr. Safe to call in every job of a sweep."""
    if not log.handlers:
        log.addHandler(_StderrHandler())
        log.setLevel(logging.INFO)
        log.propagate = False
    log.disabled = False  # Hydra's logging set-up disables loggers that exist already.


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """Turn a user's mistake into one message and an exit status."""
    try:
        with explaining_exhaustion():
            yield
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.exit(141)
    except (FileExistsError, NotADirectoryError) as error:
        sys.exit(f"error: A file is in the way of {printable(error.filename)}. Give a folder.")
    except (CalibError, OSError) as error:
        sys.exit(f"error: {printable(error)}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)


def progress(description: str, total: int, unit: str, done: int = 0) -> "tqdm[Any]":
    """A progress bar with time left, which quick work never shows and a log file shows rarely."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 15
    return tqdm(
        desc=description, total=total, initial=done, unit=unit, delay=1, mininterval=interval
    )


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print rows in columns. Cells are never read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=header is not None, pad_edge=False)
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    for title in header or [""] * len(cells[0]):
        table.add_column(title, overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def format_size(size: float) -> str:
    from rich.filesize import decimal

    return decimal(round(size))
