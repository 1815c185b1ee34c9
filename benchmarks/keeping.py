"""Folders that a benchmark makes once and keeps, such as the last release's source."""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORK = Path("outputs/benchmarks").absolute()
RELEASE = "11c32f5"
DONE = ".done"


def made(folder: Path, make: Callable[[Path], object]) -> Path:
    """`make` fills an empty folder, unless an earlier run has finished doing so."""
    if not (done := folder / DONE).exists():
        print(f"Making {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with redirect_stdout(sys.stderr):  # Only the table goes to the standard output.
            make(folder)
        done.touch()
    return folder


def source_at(commit: str, work: Path = WORK) -> Path:
    """A folder with calib as it was at this commit. It is named by the hash, since a name such as
    HEAD moves."""
    command = ["git", "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if found.returncode:
        raise SystemExit(f"{commit} is no commit of {ROOT}. Give a hash, a tag or a branch.")

    def unpack(folder: Path) -> None:
        archive = subprocess.check_output(["git", "archive", found.stdout.strip()], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)

    return made(work / found.stdout[: len(RELEASE)], unpack)


def todays_code() -> str:
    """A hash for the folders that calib makes, so that no older code's result is measured."""
    files = sorted(file for name in ("calib", "plugins") for file in (ROOT / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
