"""The route from top to bottom: export, importance matrix, llama-quantize, GPTQ, and the report."""

import shutil
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from calib.base.exhaustion import explaining_a_full_memory
from calib.base.notices import log, recording, warn
from calib.base.runtime import exact_float32, resolve_runtime
from calib.files.drafts import Draft, cache_entry
from calib.files.fingerprints import checksum, fingerprint
from calib.files.outputs import Outputs, holding_outputs
from calib.files.publishing import require_free
from calib.nn.blocks import KEPT
from calib.nn.layouts import LAYOUTS
from calib.quantize.language.calibration import compensate, write_imatrix
from calib.quantize.language.export import export_gguf
from calib.quantize.language.gguf_file import GgufFile, open_gguf
from calib.quantize.language.llama_cpp import fallbacks
from calib.quantize.language.plan import LanguagePlan
from calib.quantize.language.quality import summarize
from calib.quantize.language.report import language_model_report
from calib.quantize.result import Result
from calib.quantize.route import Figures, Route, require_room
from calib.quantize.settings import BY_LLAMA_QUANTIZE, EXPORT, QuantizeSettings
from calib.report.page import render_page


def quantize(settings: QuantizeSettings, in_sweep: bool = False) -> Result:
    settings = settings.for_embeddings(in_sweep)
    runtime = resolve_runtime(settings.device, settings.dtype, "auto")
    with recording() as warnings, exact_float32(), explaining_a_full_memory():
        plan = LanguagePlan(settings, runtime, in_sweep)
        key = fingerprint(plan.hash, plan.name)
        with holding_outputs(plan.folder, key, settings.overwrite) as outputs:
            if plan.program:
                return _LanguageRoute(plan, outputs, warnings).result()
            return Result(plan.name, _first_steps(plan, outputs))


class _LanguageRoute(Route):
    def __init__(self, plan: LanguagePlan, outputs: Outputs, warnings: list[str]) -> None:
        self._plan, self._settings, self._warnings = plan, plan.settings, warnings
        super().__init__(outputs, plan.name, f"{plan.name}.gguf")

    def result(self) -> Result:
        files = _first_steps(self._plan, self.outputs, self.is_made)
        quality = self.made_and_measured(self._plan.hash)
        self.write_figures(quality)
        result = Result(self.name, files | {"model": self.path, "report": self.page}, quality)
        self.outputs.write(self.page.name, render_page(language_model_report(result)))
        return result

    def check_place(self) -> bool:
        self.outputs.require_unchanged(self.path.name)
        return self.outputs.is_current(self.path.name)

    def round(self, draft: Draft, path: Path) -> None:
        plan, settings, stock = self._plan, self._settings, self._stock
        name, types = plan.rounder.name, stock.matrix_types(plan.model)
        if name not in BY_LLAMA_QUANTIZE and LAYOUTS.keys() & types:
            own = None if name == "compensated" else plan.rounder
            feed, damping = settings.feed, settings.damping
            compensate(plan.model, plan.samples, stock, path, feed, damping, draft, own, plan.dtype)
        else:
            shutil.copyfile(stock.path, path)

    def measure(self, path: Path) -> Figures:
        plan = self._plan
        asked = {"type": self._settings.type, "method": plan.rounder.name}
        if self.earlier and plan.holdout is None:
            return self.earlier  # An earlier run may have had a holdout, so its errors are kept.
        if changed := fallbacks(self._stock):
            counts = Counter(f"{item['asked']} to {item['got']}" for item in changed)
            listed = ", ".join(f"{count} from {change}" for change, count in counts.items())
            warn(f"Tensors whose rows do not divide into blocks fell back: {listed}.")
        figures = summarize(plan, self._stock.at(path)) | {"fallbacks": changed}
        return figures | asked | {"recipe": plan.hash, "warnings": self._warnings}

    @cached_property
    def _stock(self) -> GgufFile:
        """llama-quantize's own file. Warns if the method cannot do all its work on that."""
        plan, method, preset = self._plan, self._plan.rounder.name, str(self._settings.type)

        def make(path: Path) -> None:
            assert plan.program is not None
            source = open_gguf(_unquantized(plan))
            log.info("Running llama-quantize for %s.", preset)
            plan.program.quantize(source, plan.imatrix, preset, path)

        stock = open_gguf(_cached(plan.stock, make))
        types = set(stock.matrix_types(plan.model))
        if method not in BY_LLAMA_QUANTIZE and (others := sorted(types - {*LAYOUTS, *KEPT})):
            listed = ", ".join(others)
            warn(f"Tensors of type {listed} are not compensated: they use the matrix alone.")
        if method == "imatrix" and types <= {"Q8_0", "TQ1_0", "TQ2_0"}:
            warn(f"llama-quantize ignores the importance matrix for {preset}.")
        return stock


def _first_steps(plan: LanguagePlan, outputs: Outputs, is_made: bool = False) -> dict[str, Path]:
    """Check the room, and publish the export or the importance matrix if the run has one."""
    if not is_made:
        _require_room(plan, outputs)
    if plan.settings.type == EXPORT:
        return {"model": _publish_copy(outputs, _unquantized(plan), f"{plan.name}.gguf")}
    if plan.imatrix is None:
        return {}
    imatrix = _cached(
        plan.imatrix, partial(write_imatrix, plan.model, plan.samples, plan.samples.name)
    )
    return {"imatrix": _publish_copy(outputs, imatrix, f"{plan.name}_imatrix.gguf")}


def _require_room(plan: LanguagePlan, outputs: Outputs) -> None:
    if plan.imatrix and not plan.imatrix.is_file():  # Its activations go before the rest comes.
        require_room((plan.imatrix.parent, plan.activation_bytes))
    if plan.settings.type is None:
        return
    size = plan.gguf_bytes(plan.settings.type)
    is_streamed = plan.program and plan.rounder.name not in BY_LLAMA_QUANTIZE
    scratch = plan.activation_bytes if is_streamed else 0
    cached = {plan.source: plan.gguf_bytes("BF16"), plan.stock: size if plan.program else 0}
    missing = [(path.parent, nbytes) for path, nbytes in cached.items() if not path.is_file()]
    require_room((outputs.unfinished(f"{plan.name}.gguf"), size + scratch), *missing)


def _unquantized(plan: LanguagePlan) -> Path:
    is_given = plan.settings.gguf
    return plan.source if is_given else _cached(plan.source, partial(export_gguf, plan.model))


def _cached(path: Path, make: Callable[[Path], None]) -> Path:
    """`make` writes this file and any beside it, unless they are in the cache and intact."""
    with cache_entry(path.parent) as draft:
        if not draft.done:
            make(path)
            draft.commit(1, draft.folder.glob("[!.]*"))
    return path


def _publish_copy(outputs: Outputs, source: Path, name: str) -> Path:
    """The copy is recognised by its bytes and not recorded, since several results may share it."""
    path = outputs.folder / name
    if path.is_file() and checksum(path) == checksum(source):
        return path
    require_free(outputs.folder, [] if outputs.overwrite else [name])
    with outputs.drafting(name) as draft:
        copy = shutil.copyfile(source, draft.folder / name)
        outputs.remove_companions(name)
        copy.replace(path)
    return path
