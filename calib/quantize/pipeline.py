"""Runs the steps that a request needs, and gives their files their names."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import log, recording, warn
from calib.files.cache import written_whole
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint
from calib.files.space import explaining_a_full_disk, require_space
from calib.quantize.compensate import compensate
from calib.quantize.gguf_file import UNQUANTIZED, GgufFile
from calib.quantize.llama_cpp import LlamaQuantize
from calib.quantize.packing import LAYOUTS
from calib.quantize.page import render_quality
from calib.quantize.settings import EXPORT, QuantizeSettings
from calib.quantize.sizes import activation_bytes, gguf_bytes
from calib.quantize.steps import Steps
from calib.quantize.subject import open_subject
from calib.quantize.summary import summarize


@dataclass
class Result:
    name: str
    files: dict[str, Path] = field(default_factory=dict)
    quality: dict[str, Any] | None = None
    """What `<name>_quality.json` holds; None if nothing was quantized."""


def quantize(settings: QuantizeSettings, in_sweep: bool = False) -> Result:
    with recording() as warnings:
        pipeline = _Pipeline(settings, in_sweep)
        with explaining_a_full_disk(f"{pipeline.folder} or {pipeline.steps.cache}"):
            return pipeline.run(warnings)


class _Pipeline:
    def __init__(self, settings: QuantizeSettings, in_sweep: bool) -> None:
        """Everything that can be refused is refused here, before any long step."""
        self.settings, self.program = settings, None
        if settings.type is not None and settings.type != EXPORT:
            self.program = LlamaQuantize(settings.llama_cpp)
            self.program.require_preset(settings.type, settings.uses_imatrix)
        self.subject = open_subject(settings)
        self.model = self.subject.language_model
        self.steps = Steps(self.subject, settings)
        inputs = [self.steps.source_hash, self.subject.set_hash]
        self.recipe = fingerprint(
            [*inputs, self.program and self.program.fingerprint],
            settings.model_dump(include={"type", "method", "feed", "damping"}),
        )
        words = [settings.method, settings.type] if self.program else []
        self.name = settings.name or "_".join(map(str, [self.subject.samples.name, *words]))
        self.folder = Path(settings.output_dir or "outputs").expanduser().absolute()
        if not settings.output_dir or in_sweep:
            self.folder /= f"{self.name}-{fingerprint(self.recipe, settings.holdout)[:12]}"
        self.is_made = self.program is not None and self._check_target()
        if not self.is_made:
            self._require_space()

    def run(self, warnings: list[str]) -> Result:
        result, target = Result(self.name), self._file(".gguf")
        if self.settings.type == EXPORT:
            result.files["model"] = self._deliver(self.steps.source().path, ".gguf")
        if self.settings.uses_imatrix:
            result.files["imatrix"] = self._deliver(self.steps.imatrix(), "_imatrix.gguf")
        if self.program is None:
            return result
        result.files |= {"model": target, "report": self._file("_quality.html")}
        if self.is_made:
            log.info("%s is up to date.", target)
        if self.is_made and self.subject.holdout is None:  # Keep whatever was measured before.
            result.quality = read_json(self._file("_quality.json"))
            return result
        stock, stock_log = self.steps.stock(self.program)
        # The file takes its name last, so that no failure leaves one without its report.
        with written_whole(target) as draft:
            self._make(stock, draft)
            result.quality = quality = summarize(self.subject, stock.at(draft), stock_log)
            quality |= self.settings.model_dump(include={"type", "method"})
            quality |= {"warnings": list(warnings), "recipe": self.recipe}
            self._file("_quality.json").write_text(json.dumps(quality, indent=2), "utf-8")
            result.files["report"].write_text(render_quality(self.name, quality), "utf-8")
        return result

    def _check_target(self) -> bool:
        """Whether the output is there already. Another model under its name is an error."""
        target, report = self._file(".gguf"), self._file("_quality.json")
        if self.settings.overwrite or not target.exists():
            return False
        earlier = read_json(report) if report.is_file() else {}
        if earlier.get("recipe") != self.recipe:
            raise _taken(target)
        return bool(earlier.get("xxh3_128") == checksum(target))

    def _require_space(self) -> None:
        steps, preset = self.steps, self.settings.type
        hidden, fix = (
            activation_bytes(self.subject.samples),
            "Choose another cache_dir or output_dir.",
        )
        if self.settings.uses_imatrix and not steps.imatrix_path.is_file():
            require_space([(steps.cache, hidden)], "The importance matrix", fix)
        if preset is None:
            return
        size = gguf_bytes(self.model, preset)
        needs = [(self.folder, size)]
        if not steps.source_path.is_file():
            needs.append((steps.cache, gguf_bytes(self.model, EXPORT)))
        if self.program and not steps.stock_path(self.program).is_file():
            needs.append((steps.cache, size))
        if self.program and self.settings.method == "compensated":
            needs.append((self.folder, hidden))
        require_space(needs, "Quantizing", fix)

    def _make(self, stock: GgufFile, path: Path) -> None:
        settings, types = self.settings, set(stock.matrix_types(self.model))
        compensates = settings.method == "compensated"
        if compensates and (others := sorted(types - LAYOUTS.keys() - set(UNQUANTIZED))):
            warn(
                f"Tensors of type {', '.join(others)} are not compensated: "
                "they use the matrix alone."
            )
        if settings.method == "imatrix" and types <= {"Q8_0", "TQ1_0", "TQ2_0"}:
            warn(f"llama-quantize ignores the importance matrix for {settings.type}.")
        if compensates and types & LAYOUTS.keys() and not self.is_made:
            samples = self.subject.samples
            compensate(self.model, samples, stock, path, settings.feed, settings.damping)
        else:
            shutil.copyfile(self._file(".gguf") if self.is_made else stock.path, path)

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
