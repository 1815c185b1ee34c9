"""Steps 1 to 3. Each one's file is cached under a hash of what went into it."""

from pathlib import Path

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.files.cache import cache_folder
from calib.files.fingerprints import checksum, fingerprint
from calib.quantize.export import export_gguf, require_exportable
from calib.quantize.gguf_file import GgufFile, open_gguf, require_same_model
from calib.quantize.imatrix import write_imatrix
from calib.quantize.llama_cpp import LlamaQuantize
from calib.quantize.settings import QuantizeSettings
from calib.quantize.subject import Subject


class Steps:
    def __init__(self, subject: Subject, settings: QuantizeSettings) -> None:
        """Refuses a model that can be neither exported nor found in the user's file."""
        self._subject, self._settings = subject, settings
        self._given = self._given_gguf() if settings.type else None
        self.source_hash = checksum(self._given.path) if self._given else subject.model_hash
        self.cache = Path(settings.cache_dir or cache_folder() / "quantize").expanduser().absolute()

    @property
    def source_path(self) -> Path:
        return self._given.path if self._given else self._path("export", self.source_hash)

    @property
    def imatrix_path(self) -> Path:
        return self._path("imatrix", self._subject.model_hash, self._subject.set_hash)

    def stock_path(self, program: LlamaQuantize) -> Path:
        imatrix = self.imatrix_path.name if self._settings.uses_imatrix else None
        key = (self.source_hash, imatrix, self._settings.type, program.fingerprint)
        return self._path("stock", *key)

    def source(self) -> GgufFile:
        """The unquantized model."""
        if not self.source_path.is_file():
            export_gguf(self._subject.language_model, self.source_path)
        return open_gguf(self.source_path)

    def imatrix(self) -> Path:
        model, samples = self._subject.language_model, self._subject.samples
        if not self.imatrix_path.is_file():
            write_imatrix(model, samples, samples.name, self.imatrix_path)
        return self.imatrix_path

    def stock(self, program: LlamaQuantize) -> tuple[GgufFile, str]:
        """What llama-quantize makes of the model, and its log."""
        path, preset = self.stock_path(program), str(self._settings.type)
        if not path.is_file():
            imatrix = self.imatrix() if self._settings.uses_imatrix else None
            log.info("Running llama-quantize for %s.", preset)
            program.quantize(self.source(), imatrix, preset, path)
        return open_gguf(path), path.with_suffix(".log").read_text("utf-8")

    def _given_gguf(self) -> GgufFile | None:
        location, model = self._settings.gguf, self._subject.language_model
        if location is None:
            require_exportable(model)
            return None
        path = Path(location).expanduser().absolute()
        if not path.is_file():
            raise CalibError(f"gguf={location} is not a file. Correct the path.")
        file = open_gguf(path)
        require_same_model(file, model)
        return file

    def _path(self, kind: str, *key: object) -> Path:
        return self.cache / f"{kind}-{fingerprint(key)[:16]}.gguf"
