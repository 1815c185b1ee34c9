"""The whole route, top to bottom: what is refused, which steps run, and where their files go."""

import json
import shutil
from pathlib import Path

from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_a_full_disk, explaining_a_full_memory
from calib.base.notices import log, recording, warn
from calib.base.paths import user_path
from calib.base.runtime import exact_float32, resolve_device
from calib.files.cache import cache_folder
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint
from calib.files.space import require_space
from calib.nn.blocks import KEPT
from calib.nn.layouts import LAYOUTS
from calib.quantize.drafts import drafting
from calib.quantize.language.compensate import compensate
from calib.quantize.language.export import export_gguf, require_exportable
from calib.quantize.language.gguf_file import GgufFile, open_gguf, open_given_gguf
from calib.quantize.language.imatrix import write_imatrix
from calib.quantize.language.inputs import open_holdout, open_language_model, open_set
from calib.quantize.language.llama_cpp import LlamaQuantize, fallbacks
from calib.quantize.language.page import render_quality
from calib.quantize.language.sizes import activation_bytes, gguf_bytes
from calib.quantize.language.summary import summarize
from calib.quantize.result import Result
from calib.quantize.settings import EXPORT, QuantizeSettings


def quantize(settings: QuantizeSettings, in_sweep: bool = False) -> Result:
    settings = settings.for_embeddings()
    device = resolve_device(settings.device)
    with recording() as warnings, exact_float32(), explaining_a_full_memory():
        pipeline = _Pipeline(settings, device, in_sweep)
        with explaining_a_full_disk(f"{pipeline.folder} or {pipeline.cache}"):
            return pipeline.run(warnings)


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
            self.imatrix = self._cached("imatrix", model_hash, set_hash, device)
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
        self.is_made = self.program is not None and self._check_target()
        if not self.is_made:
            self._require_space()

    def run(self, warnings: list[str]) -> Result:
        result, target = Result(self.name), self._file(".gguf")
        if self.settings.type == EXPORT:
            result.files["model"] = self._deliver(self._export(), ".gguf")
        if self.imatrix:
            if not self.imatrix.is_file():
                write_imatrix(self.model, self.samples, self.samples.name, self.imatrix)
            result.files["imatrix"] = self._deliver(self.imatrix, "_imatrix.gguf")
        if self.program is None:
            return result
        result.files |= {"model": target, "report": self._file("_quality.html")}
        if self.is_made:
            log.info("%s is up to date.", target)
        if self.is_made and self.holdout is None:  # Keep whatever was measured before.
            result.quality = read_json(self._file("_quality.json"))
            return result
        if not self.stock.is_file():
            source, preset = open_gguf(self._export()), str(self.settings.type)
            log.info("Running llama-quantize for %s.", preset)
            self.program.quantize(source, self.imatrix, preset, self.stock)
        stock = open_gguf(self.stock)
        # The file takes its name last, so that no failure leaves one without its report.
        with drafting(target, self.recipe) as draft:
            self._round(stock, draft)
            result.quality = quality = summarize(
                self.model, stock.at(draft), fallbacks(stock), self.samples, self.holdout
            )
            quality |= self.settings.model_dump(include={"type", "method"})
            quality |= {"warnings": list(warnings), "recipe": self.recipe}
            self._file("_quality.json").write_text(json.dumps(quality, indent=2), "utf-8")
            result.files["report"].write_text(render_quality(self.name, quality), "utf-8")
        return result

    def _export(self) -> Path:
        if not self.source.is_file():
            export_gguf(self.model, self.source)
        return self.source

    def _round(self, stock: GgufFile, path: Path) -> None:
        settings, types = self.settings, set(stock.matrix_types(self.model))
        compensates = settings.method == "compensated"
        if compensates and (others := sorted(types - LAYOUTS.keys() - KEPT.keys())):
            warn(
                f"Tensors of type {', '.join(others)} are not compensated: "
                "they use the matrix alone."
            )
        if settings.method == "imatrix" and types <= {"Q8_0", "TQ1_0", "TQ2_0"}:
            warn(f"llama-quantize ignores the importance matrix for {settings.type}.")
        if compensates and types & LAYOUTS.keys() and not self.is_made:
            feed, damping = settings.feed, settings.damping
            compensate(self.model, self.samples, stock, path, feed, damping, resume=True)
        else:
            shutil.copyfile(self._file(".gguf") if self.is_made else stock.path, path)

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
        hidden, fix = activation_bytes(self.samples), "Choose another cache_dir or output_dir."
        if self.imatrix and not self.imatrix.is_file():
            require_space([(self.cache, hidden)], "The importance matrix", fix)
        if self.settings.type is None:
            return
        size = gguf_bytes(self.model, self.settings.type)
        needs = [(self.folder, size)]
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

    def _deliver(self, source: Path, suffix: str) -> Path:
        target = self._file(suffix)
        if target.exists() and not self.settings.overwrite and checksum(target) != checksum(source):
            raise _taken(target)
        with drafting(target) as draft:
            shutil.copyfile(source, draft)
        return target


def _taken(path: Path) -> CalibError:
    return CalibError(
        f"{path} exists and was made from other inputs. Choose another name or output_dir, "
        "or replace it with overwrite=true."
    )
