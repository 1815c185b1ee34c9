"""The whole route, top to bottom: what is refused, which steps run, and where their files go."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_a_full_memory
from calib.base.notices import log, recording, warn
from calib.base.paths import user_path
from calib.base.runtime import exact_float32, resolve_device
from calib.files.cache import cache_folder
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint
from calib.files.space import require_space
from calib.nn.blocks import KEPT
from calib.nn.layouts import LAYOUTS
from calib.quantize.drafts import cached_file, drafting, unfinished
from calib.quantize.holdout import unseen_frames
from calib.quantize.language.compensate import compensate
from calib.quantize.language.export import export_gguf, require_exportable
from calib.quantize.language.gguf_file import GgufFile, open_gguf, open_given_gguf
from calib.quantize.language.imatrix import write_imatrix
from calib.quantize.language.inputs import open_holdout, open_language_model, open_set
from calib.quantize.language.llama_cpp import LlamaQuantize, fallbacks
from calib.quantize.language.report import language_model_report
from calib.quantize.language.sizes import activation_bytes, gguf_bytes
from calib.quantize.language.summary import summarize
from calib.quantize.outputs import Outputs, holding_outputs, taken
from calib.quantize.result import Result
from calib.quantize.settings import EXPORT, QuantizeSettings
from calib.report.page import render_page


def quantize(settings: QuantizeSettings, in_sweep: bool = False) -> Result:
    settings = settings.for_embeddings(in_sweep)
    device = resolve_device(settings.device)
    with recording() as warnings, exact_float32(), explaining_a_full_memory():
        pipeline = _Pipeline(settings, device, in_sweep)
        key = fingerprint(pipeline.recipe, pipeline.name)
        with holding_outputs(pipeline.folder, key, settings.overwrite) as outputs:
            return pipeline.run(outputs, warnings)


class _Pipeline:
    def __init__(self, settings: QuantizeSettings, device: str, in_sweep: bool) -> None:
        """Everything that can be refused is refused here, before any long step."""
        self.settings, self.program = settings, None
        if settings.set is None:
            raise CalibError("Name the calibration set: calib quantize set=SET.")
        if settings.type is not None and settings.type != EXPORT:
            self.program = LlamaQuantize(settings.llama_cpp)
            self.program.require_preset(settings.type, settings.uses_imatrix)
        self.samples = open_set(settings.set, settings.attention)
        self.holdout = open_holdout(settings.holdout, self.samples) if settings.holdout else None
        self.unseen = unseen_frames(self.samples, self.holdout) if self.holdout else ()
        self.model, model_hash = open_language_model(
            self.samples, settings.checkpoint, settings.base, device
        )

        # Each step's file is cached under a hash of all that goes into it.
        self.cache = user_path(settings.cache_dir or cache_folder() / "quantize")
        self.source, source_hash = self._cached("export", model_hash), model_hash
        if settings.type and settings.gguf:
            self.source = open_given_gguf(settings.gguf, self.model).path
            source_hash = checksum(self.source)
        elif settings.type:
            require_exportable(self.model)
        set_hash = self.samples.fingerprint()
        self.imatrix = None
        if settings.uses_imatrix:
            self.imatrix = self._cached("imatrix", model_hash, set_hash, self.samples.name, device)
        stock_key = [source_hash, self.imatrix and self.imatrix.name, settings.type]
        stock_key.append(self.program.fingerprint if self.program else None)
        self.stock = self._cached("stock", *stock_key)
        self.recipe = fingerprint(
            stock_key, set_hash, settings.method, settings.feed, settings.damping
        )

        words = [settings.method, settings.type] if self.program else []
        self.name = settings.name or "_".join(map(str, [self.samples.name, *words]))
        self.folder = user_path(settings.output_dir or "outputs")
        if not settings.output_dir or in_sweep:
            self.folder /= f"{self.name}-{fingerprint(self.recipe, settings.holdout)[:12]}"

    def run(self, outputs: Outputs, warnings: list[str]) -> Result:
        result, target = Result(self.name), self._file(".gguf")
        figures, page = self._file("_quality.json"), self._file("_quality.html")
        if self.program:
            outputs.require_unchanged(target.name)
            outputs.require_free(figures.name, page.name)
        is_made = not self.settings.overwrite and outputs.is_current(target.name)
        if not is_made:
            self._require_space()
        if self.settings.type == EXPORT:
            result.files["model"] = self._deliver(outputs, self._export(), ".gguf")
        if self.imatrix:
            make = partial(write_imatrix, self.model, self.samples, self.samples.name, self.imatrix)
            matrix = cached_file(self.imatrix, make)
            result.files["imatrix"] = self._deliver(outputs, matrix, "_imatrix.gguf")
        if self.program is None:
            return result
        if is_made:
            log.info("%s is up to date.", target)
        if is_made and self.holdout is None and outputs.is_current(figures.name):
            quality = read_json(figures)  # Whatever was measured before is kept.
        else:
            quality = self._measured(outputs, is_made) | {"warnings": warnings}
        outputs.write(figures.name, json.dumps(quality, indent=2))
        result = Result(self.name, result.files | {"model": target, "report": page}, quality)
        outputs.write(page.name, render_page(language_model_report(result)))
        return result

    def _measured(self, outputs: Outputs, is_made: bool) -> dict[str, Any]:
        """A new file is measured before it gets its name, so that one which fails never does."""
        target, stock = self._file(".gguf"), self._stock()
        self._note_limits(stock)

        def measure(path: Path) -> dict[str, Any]:
            figures = summarize(
                self.model,
                stock.at(path),
                fallbacks(stock),
                self.samples,
                self.holdout,
                self.unseen,
            )
            asked = self.settings.model_dump(include={"type", "method"})
            return figures | asked | {"recipe": self.recipe}

        def place(draft: Path) -> None:
            outputs.remove_companions(target.name)
            outputs.place(draft, target.name)

        if is_made:
            return measure(target)
        with drafting(target, self.recipe, place) as draft:
            self._round(stock, draft)
            return measure(draft)

    def _export(self) -> Path:
        if self.settings.gguf:
            return self.source
        return cached_file(self.source, partial(export_gguf, self.model, self.source))

    def _stock(self) -> GgufFile:
        def make() -> None:
            assert self.program is not None
            source, preset = open_gguf(self._export()), str(self.settings.type)
            log.info("Running llama-quantize for %s.", preset)
            self.program.quantize(source, self.imatrix, preset, self.stock)

        return open_gguf(cached_file(self.stock, make, self.stock.with_suffix(".log")))

    def _note_limits(self, stock: GgufFile) -> None:
        settings, types = self.settings, set(stock.matrix_types(self.model))
        compensates = settings.method == "compensated"
        if compensates and (others := sorted(types - LAYOUTS.keys() - KEPT.keys())):
            warn(
                f"Tensors of type {', '.join(others)} are not compensated: "
                "they use the matrix alone."
            )
        if settings.method == "imatrix" and types <= {"Q8_0", "TQ1_0", "TQ2_0"}:
            warn(f"llama-quantize ignores the importance matrix for {settings.type}.")

    def _round(self, stock: GgufFile, path: Path) -> None:
        settings = self.settings
        if settings.method == "compensated" and LAYOUTS.keys() & stock.matrix_types(self.model):
            feed, damping = settings.feed, settings.damping
            compensate(self.model, self.samples, stock, path, feed, damping, resume=True)
        else:
            shutil.copyfile(stock.path, path)

    def _require_space(self) -> None:
        hidden, fix = activation_bytes(self.samples), "Choose another cache_dir or output_dir."
        if self.imatrix and not self.imatrix.is_file():
            require_space([(self.cache, hidden)], "The importance matrix", fix)
        if self.settings.type is None:
            return
        size = gguf_bytes(self.model, self.settings.type)
        needs = [] if unfinished(self._file(".gguf")).exists() else [(self.folder, size)]
        if not self.source.is_file():
            needs.append((self.cache, gguf_bytes(self.model, "BF16")))
        if self.program and not self.stock.is_file():
            needs.append((self.cache, size))
        if self.program and self.settings.method == "compensated":
            needs.append((self.folder, hidden))
        require_space(needs, "Quantizing", fix)

    def _cached(self, step: str, *key: object) -> Path:
        return self.cache / f"{step}-{fingerprint(key)[:16]}.gguf"

    def _file(self, suffix: str) -> Path:
        return self.folder / f"{self.name}{suffix}"

    def _deliver(self, outputs: Outputs, source: Path, suffix: str) -> Path:
        """A copy of a cached file, unless that is there already."""
        target = self._file(suffix)
        if target.is_file() and checksum(target) == checksum(source):
            return target
        if target.exists() and not self.settings.overwrite:
            raise taken(target)
        with drafting(target) as draft:
            shutil.copyfile(source, draft)
            outputs.remove_companions(target.name)
        return target
