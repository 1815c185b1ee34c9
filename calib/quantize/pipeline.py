"""Runs the steps in order. Each step's file is cached under a hash of what went into it."""

import json
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from calib.errors import CalibError
from calib.files.cache import cache_folder, written_whole
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint
from calib.notices import log, recording, warn
from calib.quantize.compensate import compensate
from calib.quantize.export import export_gguf, require_exportable
from calib.quantize.gguf_file import UNQUANTIZED, GgufFile, open_gguf, require_same_model
from calib.quantize.imatrix import write_imatrix
from calib.quantize.llama_cpp import LlamaQuantize, fallbacks
from calib.quantize.names import matrix_names
from calib.quantize.packing import LAYOUTS
from calib.quantize.page import deployment_needs, render_quality
from calib.quantize.quality import Quality, measure
from calib.quantize.settings import EXPORT, QuantizeSettings
from calib.quantize.subject import open_subject


@dataclass
class Result:
    name: str
    files: dict[str, Path] = field(default_factory=dict)
    quality: dict[str, Any] | None = None
    """What `<name>_quality.json` holds; None if nothing was quantized."""


def quantize(settings: QuantizeSettings, in_sweep: bool = False) -> Result:
    with recording() as warnings:
        return _Pipeline(settings, in_sweep).run(warnings)


class _Pipeline:
    def __init__(self, settings: QuantizeSettings, in_sweep: bool) -> None:
        """Everything that can be refused is refused here, before any long step."""
        self.settings, self.preset = settings, settings.type
        self.program = None
        if self.preset not in (None, EXPORT):
            self.program = LlamaQuantize(settings.llama_cpp)
            self.program.require_preset(str(self.preset), settings.method != "plain")
        self.subject = open_subject(settings)
        self.model = self.subject.language_model
        self.given = self._given_gguf() if self.preset else None
        self.source_hash = checksum(self.given.path) if self.given else self.subject.model_hash
        self.cache = Path(settings.cache_dir or cache_folder() / "quantize").expanduser().absolute()
        self.recipe = fingerprint(
            [self.source_hash, self.subject.set_hash, self.program and self.program.fingerprint],
            settings.model_dump(include={"type", "method", "feed", "damping"}),
        )
        words = [settings.method, self.preset] if self.program else []
        self.name = settings.name or "_".join(map(str, [self.subject.samples.name, *words]))
        self.folder = Path(settings.output_dir or "outputs").expanduser().absolute()
        if not settings.output_dir or in_sweep:
            self.folder /= f"{self.name}-{fingerprint(self.recipe, settings.holdout)[:12]}"
        self.is_made = self.program is not None and self._check_target()

    def run(self, warnings: list[str]) -> Result:
        result = Result(self.name)
        if self.preset == EXPORT:
            result.files["model"] = self._deliver(self._source().path, ".gguf")
            return result
        imatrix = None
        if self.preset is None or self.settings.method != "plain":
            imatrix = self._imatrix()
            result.files["imatrix"] = self._deliver(imatrix, "_imatrix.gguf")
        if self.program is None:
            return result
        stock, log_text = self._stock(self.program, imatrix)
        target = self._file(".gguf")
        if self.is_made:
            log.info("%s is up to date.", target)
        result.files |= {"model": target, "report": self._file("_quality.html")}
        if self.is_made and self.subject.holdout is None:  # Keep whatever was measured before.
            result.quality = read_json(self._file("_quality.json"))
            return result
        # The file takes its name last, so that no failure leaves one without its report.
        with written_whole(target) as draft:
            self._make(stock, draft)
            result.quality = self._report(stock.at(draft), log_text, warnings)
            for suffix, text in (
                ("_quality.json", json.dumps(result.quality, indent=2)),
                ("_quality.html", render_quality(self.name, result.quality)),
            ):
                self._file(suffix).write_text(text, "utf-8")
        return result

    def _given_gguf(self) -> GgufFile | None:
        if self.settings.gguf is None:
            require_exportable(self.model)
            return None
        path = Path(self.settings.gguf).expanduser().absolute()
        if not path.is_file():
            raise CalibError(f"gguf={self.settings.gguf} is not a file. Correct the path.")
        file = open_gguf(path)
        require_same_model(file, self.model)
        return file

    def _check_target(self) -> bool:
        """Whether the output is there already. Another model under its name is an error."""
        target, report = self._file(".gguf"), self._file("_quality.json")
        if self.settings.overwrite or not target.exists():
            return False
        earlier = read_json(report) if report.is_file() else {}
        if earlier.get("recipe") != self.recipe:
            raise _taken(target)
        return bool(earlier.get("xxh3_128") == checksum(target))

    def _source(self) -> GgufFile:
        if self.given:
            return self.given
        return open_gguf(
            self._step("export", [self.source_hash], lambda p: export_gguf(self.model, p))
        )

    def _imatrix(self) -> Path:
        subject = self.subject
        key = [subject.model_hash, subject.set_hash]
        return self._step(
            "imatrix",
            key,
            lambda p: write_imatrix(self.model, subject.samples, subject.samples.name, p),
        )

    def _stock(self, program: LlamaQuantize, imatrix: Path | None) -> tuple[GgufFile, str]:
        def make(path: Path) -> None:
            log.info("Running llama-quantize for %s.", self.preset)
            program.quantize(self._source(), imatrix, str(self.preset), path)

        key = [self.source_hash, imatrix and imatrix.name, self.preset, program.fingerprint]
        path = self._step("stock", key, make)
        return open_gguf(path), path.with_suffix(".log").read_text("utf-8")

    def _make(self, stock: GgufFile, path: Path) -> None:
        types = self._types(stock)
        compensates = self.settings.method == "compensated"
        if compensates and (others := sorted(types.keys() - LAYOUTS.keys() - set(UNQUANTIZED))):
            warn(
                f"Tensors of type {', '.join(others)} are not compensated: "
                "they use the matrix alone."
            )
        if self.settings.method == "imatrix" and types.keys() <= {"Q8_0", "TQ1_0", "TQ2_0"}:
            warn(f"llama-quantize ignores the importance matrix for {self.preset}.")
        if compensates and types.keys() & LAYOUTS.keys() and not self.is_made:
            compensate(
                self.model,
                self.subject.samples,
                stock,
                path,
                self.settings.feed,
                self.settings.damping,
            )
        else:
            shutil.copyfile(self._file(".gguf") if self.is_made else stock.path, path)

    def _report(self, file: GgufFile, log_text: str, warnings: list[str]) -> dict[str, Any]:
        holdout, quality, fell_back = self.subject.holdout, Quality(), fallbacks(log_text, file)
        if fell_back:
            changes = Counter(f"{item.asked} to {item.got}" for item in fell_back)
            listed = ", ".join(f"{count} from {change}" for change, count in changes.items())
            warn(f"Tensors whose rows do not divide into blocks fell back: {listed}.")
        if holdout is not None:
            tasks = holdout.frames["task"].to_pylist()
            quality = measure(self.model, file.applied_to(self.model), holdout, tasks)
            if quality.action_error is not None and "action_units" not in holdout.stored(0):
                warn("The holdout records no units, so action_error is in normalised ones.")
        return {
            **asdict(quality),
            "bits_per_weight": file.bits_per_weight(file.tensors),
            "layer_bits_per_weight": file.bits_per_weight(self._matrices()),
            "bytes": file.path.stat().st_size,
            "type": self.preset,
            "method": self.settings.method,
            "tensor_types": dict(self._types(file)),
            "fallbacks": [asdict(item) for item in fell_back],
            "set": {"name": self.subject.samples.name, "frames": len(self.subject.samples)},
            "holdout": None if holdout is None else {"name": holdout.name, "frames": len(holdout)},
            "warnings": list(warnings),
            "deployment": deployment_needs(self.subject.samples[0]),
            "recipe": self.recipe,
            "xxh3_128": checksum(file.path),
        }

    def _matrices(self) -> list[str]:
        return list(matrix_names(self.model.config.num_hidden_layers).values())

    def _types(self, file: GgufFile) -> Counter[str]:
        return Counter(file.tensors[name].type for name in self._matrices())

    def _step(self, kind: str, key: list[Any], make: Callable[[Path], None]) -> Path:
        path = self.cache / f"{kind}-{fingerprint(key)[:16]}.gguf"
        if not path.is_file():
            make(path)
        return path

    def _file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}{suffix}"

    def _deliver(self, source: Path, suffix: str) -> Path:
        target = self._file(suffix)
        if target.exists() and not self.settings.overwrite and checksum(target) != checksum(source):
            raise _taken(target)
        with written_whole(target) as draft:
            shutil.copyfile(source, draft)
        return target


def _taken(path: Path) -> CalibError:
    return CalibError(
        f"{path} exists and was made from other inputs. Choose another name or output_dir, "
        "or replace it with overwrite=true."
    )
