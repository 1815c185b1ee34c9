"""From the settings of `calib evaluate` to its two files."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError, DamagedDataError
from calib.base.notices import log, recording
from calib.base.paths import user_path
from calib.base.runtime import Runtime, resolve_runtime
from calib.base.version import __version__
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.open_loop import OpenLoop
from calib.evaluate.page import render_page
from calib.evaluate.results import Evaluation, Progress
from calib.evaluate.settings import EvaluateSettings
from calib.files.documents import read_json
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole
from calib.job.datasets import build_dataset
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model, open_original

_CPU_BATCH = 5


def evaluate(
    settings: EvaluateSettings,
    *,
    command: str = "",
    in_sweep: bool = False,
    report: Progress = lambda figures: None,
) -> Evaluation[Any, Any]:
    with recording() as warnings:
        loop, place = choose_loop(settings)
        identity = fingerprint([c.identity for c in loop.contenders], loop.protocol)
        name = settings.name or _default_name(loop.contenders[0].location, place)
        folder = user_path(settings.output_dir or "outputs")
        if not settings.output_dir or in_sweep:
            folder /= f"{name}-{fingerprint(identity, settings.margin)[:12]}"
        figures, page = (folder / f"{name}_evaluation.{suffix}" for suffix in ("json", "html"))
        if not settings.overwrite:
            _refuse_to_replace(figures, identity)
        folder.mkdir(parents=True, exist_ok=True)
        evaluation = loop.run(settings.margin, settings.reuse, report)
    evaluation.name, evaluation.command, evaluation.warnings = name, command, warnings
    evaluation.process_peak_bytes = _process_peak_bytes()
    evaluation.files = {"figures": figures, "report": page}
    document = evaluation.document() | {"identity": identity, "calib": __version__}
    with written_whole(page) as draft:
        draft.write_text(render_page(evaluation), "utf-8")
    with written_whole(figures) as draft:
        draft.write_text(json.dumps(document, indent=2, allow_nan=False))
    return evaluation


def evaluation_runtime(settings: EvaluateSettings) -> Runtime:
    runtime = resolve_runtime(settings.device, settings.dtype, settings.batch_size)
    if settings.batch_size == "auto" and runtime.device == "cpu":
        return replace(runtime, batch_size=_CPU_BATCH)
    return runtime


def choose_loop(settings: EvaluateSettings) -> tuple[ClosedLoop | OpenLoop, str]:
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
    model = open_model(settings.model)
    baseline = _open_baseline(settings, model)
    if settings.dataset:
        model, baseline = _with_only_robot(model), baseline and _with_only_robot(baseline)
    contest = (model, baseline, evaluation_runtime(settings), settings.seed)
    if settings.simulator:
        simulator = registry.build("simulator", settings.simulator)
        return ClosedLoop(simulator, *contest, settings.unpack), settings.simulator["plugin"]
    assert settings.dataset
    dataset, sampler = build_dataset(settings.dataset), registry.build("sampler", settings.sampler)
    return OpenLoop(dataset, sampler, *contest, settings.grippers, settings.unpack), dataset.name


def _with_only_robot(model: PolicyModel) -> PolicyModel:
    implied = model.implied_options
    return type(model)(model.options.model_copy(update=implied)) if implied else model


def _open_baseline(settings: EvaluateSettings, model: PolicyModel) -> PolicyModel | None:
    """It takes the policy's options, but for where it lies."""
    if settings.baseline == "auto":
        try:
            return open_original(model) if model.original else None
        except CalibError:
            log.info(
                "The original, %s, is not at hand or has changed. To compare, add baseline=PATH.",
                model.original,
            )
            return None
    if settings.baseline is None:
        return None
    if model.original:
        with suppress(CalibError):  # Any other checkpoint has its own defaults.
            return open_original(model, settings.baseline)
    try:
        return open_model({**settings.model, "checkpoint": settings.baseline, "revision": None})
    except CalibError as error:
        raise CalibError(f"baseline={settings.baseline} cannot be opened. {error}") from error


def _default_name(checkpoint: str, place: str) -> str:
    words = (
        re.sub(r"[^\w.-]+", "_", Path(text).name)[:24].strip(".") for text in (checkpoint, place)
    )
    return "_".join(words)


def _refuse_to_replace(figures: Path, identity: str) -> None:
    with suppress(DamagedDataError):
        if figures.exists() and read_json(figures).get("identity") != identity:
            raise CalibError(
                f"{figures} holds an evaluation of another policy or with other settings. "
                "Choose another name or output_dir, or add overwrite=true."
            )


def _process_peak_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
