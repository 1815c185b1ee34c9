"""From the settings of `calib evaluate` to its two files."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import recording
from calib.base.runtime import Runtime, resolve_runtime
from calib.base.version import __version__
from calib.contracts.opening import build_dataset
from calib.contracts.simulator import SimulatorOptions
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.open_loop import OpenLoop
from calib.evaluate.opening import open_policies
from calib.evaluate.provenance import default_name
from calib.evaluate.report import evaluation_report
from calib.evaluate.results import Evaluation, Progress
from calib.evaluate.settings import EvaluateSettings
from calib.files.documents import read_json
from calib.files.drafts import Draft
from calib.files.fingerprints import checksum, fingerprint
from calib.files.publishing import holding, keep_edited, output_folder, publish, require_free
from calib.files.sealed import is_sealed, write_sealed
from calib.policy.policy import Policy
from calib.report.page import render_page

_CPU_BATCH = 10
_PAGE = "page_xxh3_128"


def evaluate(
    settings: EvaluateSettings,
    *,
    policy: Policy | None = None,
    command: str = "",
    in_sweep: bool = False,
    report: Progress = lambda figures: None,
) -> Evaluation[Any, Any]:
    """`policy` is played in place of the one that `settings.model` would load."""
    with recording() as warnings:
        loop, place = choose_loop(settings, policy)
        identity = fingerprint([p.identity for p in loop.policies], loop.protocol)
        name = settings.name or default_name(loop.policies[0].model.checkpoint, place)
        key = fingerprint(identity, settings.margin)
        folder = output_folder(settings.output_dir, in_sweep, name, key)
        figures, page = (folder / f"{name}_evaluation.{suffix}" for suffix in ("json", "html"))
        waiting = f"Waiting for another evaluation that writes {figures}."
        with holding(folder, f".{name}_evaluation.lock", waiting):
            if not settings.overwrite and _earlier(figures).get("identity") != identity:
                require_free(folder, [figures.name, page.name])
            evaluation = loop.run(settings.margin, settings.reuse, report)
            evaluation.name, evaluation.command, evaluation.warnings = name, command, warnings
            evaluation.process_peak_bytes = _process_peak_bytes()
            evaluation.files = {"figures": figures, "report": page}
            _write(evaluation, identity, _earlier(figures))
    return evaluation


def _write(evaluation: Evaluation[Any, Any], identity: str, earlier: dict[str, Any]) -> None:
    """The figures are the manifest of the page. They are published first, because they are what
    shows that the page is calib's. `earlier` is the manifest that they replace."""
    figures, page = evaluation.files["figures"], evaluation.files["report"]
    with Draft(figures.with_name(f".{figures.stem}.unfinished")) as draft:
        (draft.folder / page.name).write_text(render_page(evaluation_report(evaluation)), "utf-8")
        document = evaluation.document() | {"identity": identity, "calib": __version__}
        document[_PAGE] = checksum(draft.folder / page.name)
        as_read = json.loads(json.dumps(document, allow_nan=False))
        write_sealed(draft.folder / figures.name, as_read, indent=2)
        if _PAGE in earlier and page.is_file() and checksum(page) != earlier[_PAGE]:
            keep_edited(page)
        if _PAGE in earlier and not is_sealed(earlier):
            keep_edited(figures)
        publish(draft.folder, figures.parent, [figures.name, page.name])


def evaluation_runtime(settings: EvaluateSettings) -> Runtime:
    runtime = resolve_runtime(
        settings.device, settings.dtype, settings.batch_size, settings.threads
    )
    if settings.batch_size == "auto" and runtime.device == "cpu":
        return replace(runtime, batch_size=_CPU_BATCH)
    return runtime


def choose_loop(
    settings: EvaluateSettings, policy: Policy | None = None
) -> tuple[ClosedLoop | OpenLoop, str]:
    """The loop that was asked for, and the name of its simulator or dataset."""
    if settings.simulator and settings.dataset:
        raise CalibError(
            "Both a simulator and a dataset are given. Keep simulator= for a success rate, or "
            "dataset.path= for the error against recorded actions."
        )
    if not (settings.simulator or settings.dataset):
        raise CalibError(
            "There is nothing to evaluate on. Add simulator=metaworld for a success rate, or "
            "dataset.path=FOLDER for the error against recorded actions."
        )
    runtime, seed, unpack = evaluation_runtime(settings), settings.seed, settings.unpack
    if settings.simulator:
        plugin, options = registry.parse("simulator", settings.simulator)
        assert isinstance(options, SimulatorOptions)
        policies = open_policies(settings, options.model_options or {}, is_loaded=bool(policy))
        loop = ClosedLoop(plugin(options), *policies, runtime, seed, unpack, policy)
        return loop, settings.simulator["plugin"]
    assert settings.dataset
    policies = open_policies(settings, {}, is_loaded=bool(policy))
    dataset, sampler = build_dataset(settings.dataset), registry.build("sampler", settings.sampler)
    include = settings.include_calibration or settings.sampler.get("part") == "calibration"
    model, baseline = policies
    grippers = settings.grippers
    return (
        OpenLoop(
            dataset, sampler, model, baseline, runtime, seed, grippers, unpack, include, policy
        ),
        dataset.name,
    )


def _earlier(figures: Path) -> dict[str, Any]:
    with suppress(CalibError, OSError):
        return read_json(figures)
    return {}


def _process_peak_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
