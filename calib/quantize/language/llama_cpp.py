"""Runs stock `llama-quantize`, and checks for each way in which it fails yet exits with 0."""

import errno
import os
import re
import shutil
import subprocess
from pathlib import Path

from calib.base.errors import CalibError, shortlist, suggest
from calib.base.paths import user_path
from calib.files.fingerprints import checksum, fingerprint
from calib.quantize.language.gguf_file import GgufFile

_PROGRAM = "llama-quantize"
_NEED_IMATRIX = re.compile(r"IQ[12]_|IQ3_X|Q2_K_S")
_LIBRARY = re.compile(r"(lib)?(llama|ggml-base).*\.(so|dylib|dll)")
_FAILED_WRITE = re.compile(r"iostream error|ios_base::clear")  # All that C++ says of a full disk.
_PRESET = re.compile(r"^\s*\d+\s+or\s+(\w+)\s*:", re.MULTILINE)
_FALLBACK = re.compile(
    r"(\S+\.weight)\s.*required for (?:type)?\s*(\w+)\)?[\s\S]*?falling back to\s+(\w+)"
)


class LlamaQuantize:
    def __init__(self, location: str | None) -> None:
        folder = user_path(location) if location else None
        folder = folder.parent if folder and folder.is_file() else folder
        places = folder and [folder, folder / "bin", folder / "build" / "bin"]
        found = shutil.which(_PROGRAM, path=os.pathsep.join(map(str, places)) if places else None)
        if found is None:
            raise CalibError(
                f"{_PROGRAM} is not {f'in {folder}' if folder else 'on PATH'}. Install llama.cpp "
                "(conda install -c conda-forge llama.cpp, or brew install llama.cpp), or give its "
                "folder as llama_cpp=DIR. type=null needs no llama.cpp."
            )
        self.program = Path(found).absolute()
        self.fingerprint = fingerprint([checksum(file) for file in _code_of(self.program)])

    def require_preset(self, preset: str, has_imatrix: bool) -> None:
        """The program itself would take an unknown preset for a file name."""
        usage = self._run(["--help"], Path.cwd()).stdout
        presets = _PRESET.findall(usage)
        if not presets:
            raise CalibError(f"{self.program} does not run: {_tail(usage)}\nInstall it again.")
        if preset not in presets:
            raise CalibError(f"{_PROGRAM} has no type {preset}. {suggest(preset, presets)}")
        if not has_imatrix and _NEED_IMATRIX.match(preset):
            raise CalibError(f"{preset} needs an importance matrix. Use method=imatrix.")

    def quantize(self, source: GgufFile, imatrix: Path | None, preset: str, path: Path) -> None:
        """The program's log goes beside the file."""
        path.unlink(missing_ok=True)
        # The importance matrix goes by its bare name, since the program copies that into the file.
        options = ["--imatrix", imatrix.name] if imatrix else []
        result = self._run(
            [*options, str(source.path), str(path), preset], (imatrix or path).parent
        )
        if result.returncode and _FAILED_WRITE.search(result.stdout):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if result.returncode or not path.is_file():
            raise CalibError(f"{_PROGRAM} failed:\n{_tail(result.stdout)}")
        if ignored := re.findall(r"did not find weights for (blk\.\S+)", result.stdout):
            raise CalibError(
                f"{_PROGRAM} ignored the importance matrix for {shortlist(ignored)}. "
                "Check that gguf= is this checkpoint's language model."
            )
        path.with_suffix(".log").write_text(result.stdout, "utf-8")

    def _run(self, arguments: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.program, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
            restore_signals=False,  # A limit on file sizes then fails a write, as a full disk does.
        )


def fallbacks(stock: GgufFile) -> list[dict[str, str]]:
    """Tensors whose rows do not divide into the blocks of the type that the preset asked for."""
    log = stock.path.with_suffix(".log").read_text("utf-8")
    found = {name: asked.upper() for name, asked, _ in _FALLBACK.findall(log)}
    return [
        {"tensor": name, "asked": asked, "got": stock.tensors[name].type}
        for name, asked in found.items()
    ]


def _code_of(program: Path) -> list[Path]:
    """The program, which may be a mere launcher, and the libraries that hold the quantizer."""
    if ldd := shutil.which("ldd"):
        listing = subprocess.run([ldd, program], capture_output=True, check=False).stdout
        files = [Path(path) for path in re.findall(r"=> (/.*) \(0x", os.fsdecode(listing))]
    else:  # On macOS and Windows, libraries lie beside the program or in its installation.
        folders = (program.parent, program.resolve().parent)
        files = [
            file for f in folders for place in (f, f.parent / "lib") for file in place.glob("*")
        ]
    libraries = {file.resolve() for file in files if _LIBRARY.match(file.name) and file.is_file()}
    return [program, *sorted(libraries, key=lambda file: file.name)]


def _tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-6:])
