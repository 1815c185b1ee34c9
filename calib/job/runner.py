"""Runs a job: it makes the samples slice by slice, and publishes them with their provenance."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from calib.base.notices import log, recording, warn
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.base.version import __version__
from calib.contracts.format import Place
from calib.contracts.sample import COMPUTED
from calib.files.publishing import output_folder
from calib.job.figures import log_progress
from calib.job.job import Job
from calib.job.planning import UsableEpisodes
from calib.job.producer import Findings
from calib.job.settings import Settings
from calib.report.advice import advise
from calib.report.page import render_page
from calib.report.report import Report
from calib.report.set_report import set_report
from calib.sets.calibration_set import CalibrationSet
from calib.sets.coverage import SIGNALS, Survey, summarise, survey_set
from calib.sets.frames import frame_row, frames_table
from calib.sets.locate import open_set
from calib.sets.metadata import (
    REPORT,
    CheckpointRecord,
    DatasetRecord,
    ModelRecord,
    Origin,
    Provenance,
    set_id,
)
from calib.sets.verify import find_damage
from calib.sets.writer import SLICE, SetWriter
from calib.tracking.runs import Tracker

# Without pictures, committing a slice of the usual size would take longer than making it.
_TARGETS_SLICE = 256
_SECONDS_BETWEEN_REPORTS = 5
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "pillow", "simplejpeg", "av")


@dataclass(frozen=True)
class JobResult:
    job: Job
    folder: Path
    size: float
    """The set's estimated size on disk, in bytes."""
    samples: CalibrationSet | None = None
    """The set, or None after a dry run."""
    made: int = 0
    """How many samples this run produced: none if the set was up to date."""
    seconds: float = 0.0
    report: Report | None = None


def run(settings: Settings, tracker: Tracker | None = None) -> JobResult:
    with recording() as warnings:
        job = Job(settings)
        with job.executor:
            runtime = job.executor.runtime(settings) if job.content in COMPUTED else Runtime()
            writer = _writer(job, runtime)
            folder, size = writer.place.folder, job.estimated_size(runtime)
            if settings.dry_run:
                return JobResult(job, folder, size)
            with writer.opened():
                if writer.is_up_to_date() or _holds_these_targets(writer, job):
                    samples = open_set(writer.path)
                    for message in samples.record.provenance.warnings:  # Repeat the first run's.
                        warn(message)
                    return JobResult(job, folder, size, samples)
                writer.check_target()
                writer.require_space(size)
                made = len(job.plan) - writer.draft.done
                findings, seconds = _produce(job, runtime, writer, tracker or Tracker())
                report = _finish(job, runtime, writer, findings, warnings)
    return JobResult(job, folder, size, open_set(writer.path), made, seconds, report)


def _writer(job: Job, runtime: Runtime) -> SetWriter:
    settings, digest = job.settings, job.content_hash(runtime)
    key = set_id(digest, settings.format["plugin"], settings.name)
    folder = output_folder(settings.output_dir, bool(settings.sweep), settings.name, key)
    place = Place(folder, settings.name, len(job.plan))
    return SetWriter(
        place,
        settings.format,
        job.content,
        digest,
        overwrite=settings.overwrite,
        conditions=[_library_versions(), job.stamp],
    )


def _holds_these_targets(writer: SetWriter, job: Job) -> bool:
    """Whether the folder has a full set of the same samples, which includes their targets."""
    existing = writer.existing()
    return (
        existing is not None
        and job.content == "targets"
        and not writer.overwrite
        and existing.provenance.rows == job.samples_hash
        and (existing.set.content, existing.set.format) == ("embeddings", writer.format_name)
        and not find_damage(writer.path)
    )


def _produce(
    job: Job, runtime: Runtime, writer: SetWriter, tracker: Tracker
) -> tuple[Findings, float]:
    """Write the slices that the draft lacks. Return all slices' findings and the seconds taken."""
    producer, total, done = job.producer(runtime), len(job.plan), writer.draft.done
    if producer.needs_embedder:
        job.model.fetch_weights()
        log.info(
            "Computing on %s in %s, %d a batch.", runtime.device, runtime.dtype, runtime.batch_size
        )
    if done:
        log.info("Resuming after %d of %d frames.", done, total)
    findings = Findings()
    for entry in writer.draft.entries:
        _gather(findings, Findings(**entry["note"]))
    size = -(-SLICE // runtime.batch_size) * runtime.batch_size
    size = _TARGETS_SLICE if job.content == "targets" else size
    spans = [range(start, min(start + size, total)) for start in range(done, total, size)]
    started, next_report = time.perf_counter(), 0.0
    with progress("Frames", total, "frame", done) as bar, ThreadPoolExecutor(1) as thread:
        # A slice is written while the next one is made.
        writing: Future[None] = thread.submit(lambda: None)
        for made in job.executor.run(producer, spans, bar.update) if spans else ():
            writing.result()
            job.require_unchanged(range(writer.draft.done, writer.draft.done + len(made.samples)))
            note = vars(made.findings)
            writing = thread.submit(writer.append, made.samples, note, job.plan.origin)
            _gather(findings, made.findings)
            del made  # Otherwise the slice would stay in memory until the next one is finished.
            if (seconds := time.perf_counter() - started) >= next_report:
                log_progress(tracker, findings.seq_len, total)
                next_report = seconds + _SECONDS_BETWEEN_REPORTS
        writing.result()
    log_progress(tracker, findings.seq_len, total)
    return findings, time.perf_counter() - started


def _gather(findings: Findings, of_slice: Findings) -> None:
    """Add a slice's findings. Its warnings are given only now, so that their order is fixed."""
    findings.extend(of_slice)
    for message in of_slice.warnings:
        warn(message)


def _finish(
    job: Job, runtime: Runtime, writer: SetWriter, findings: Findings, warnings: list[str]
) -> Report | None:
    for message in findings.final_warnings():
        warn(message)
    datasets = [feed.dataset for feed in job.feeds]
    rows = [
        frame_row(datasets[item.part].name, item.pick, item.task, length)
        for item, length in zip(job.plan, findings.seq_len, strict=True)
    ]
    frames, surveys, report = frames_table(rows), [], None
    if job.content != "targets":  # A survey would take longer than making the targets did.
        pools = [usable.pool() for usable in job.plan.usable]
        surveys = survey_set(rows, datasets, pools, job.sampler)
    origin = _describe_job(job, runtime, findings.batch_size, warnings, surveys)
    if surveys:
        kinds, pictured = findings.counted("tokens"), findings.thumbnails
        report = set_report(job.settings.name, origin, frames, kinds, pictured, datasets, surveys)
    writer.finish(frames, origin, {REPORT: render_page(report).encode()} if report else {})
    return report


@cache
def _library_versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    return {"calib": __version__} | {name: installed(name) for name in _LIBRARIES}


def _describe_job(
    job: Job, runtime: Runtime, batch_size: int, warnings: Sequence[str], surveys: Sequence[Survey]
) -> Origin:
    """What the set records of how it was made, which depends on neither the time nor the folder.

    Without `surveys`, it records no coverage and no advice.
    """
    model, options = job.model, job.model.options.model_dump(mode="json")
    device = runtime.device.split(":")[0]
    computed = {"device": device, "dtype": runtime.dtype, "batch_size": batch_size}
    used = {(item.part, item.pick.episode) for item in job.plan}
    tasks = [(dataset, task) for dataset, task, *_ in job.plan.tasks()]
    checkpoint, base = (
        CheckpointRecord(**files.describe()) if files else None
        for files in (model.checkpoint, model.base)
    )
    provenance = Provenance(
        command=job.settings.command,
        config=job.settings.recorded,
        recipe=job.content_hash(runtime),
        rows=job.samples_hash,
        runtime=computed if job.content in COMPUTED else None,
        model=ModelRecord(
            plugin=job.model_plugin,
            options=options,
            layout=job.feeds[0].layout,
            checkpoint=checkpoint,
            base=base,
        ),
        datasets=[
            _describe_dataset(
                usable, job.settings.parts[part].dataset, sorted(e for p, e in used if p == part)
            )
            for part, usable in enumerate(job.plan.usable)
        ],
        coverage=summarise(surveys, tasks) if surveys else None,
        warnings=list(warnings),
        advice=advise(job.content, len(job.plan), surveys, job.settings.sampler) if surveys else [],
        versions=_library_versions(),
    )
    datasets = "+".join(feed.dataset.name for feed in job.feeds)
    return Origin(model.width, datasets, options.get("checkpoint") or job.model_plugin, provenance)


def _describe_dataset(
    usable: UsableEpisodes, reader: dict[str, Any], used: Sequence[int]
) -> DatasetRecord:
    dataset = usable.feed.dataset
    return DatasetRecord(
        name=dataset.name,
        location=dataset.source.label,
        commit=dataset.source.commit,
        split=dataset.split,
        reader=reader | dataset.options.model_dump(mode="json", exclude_defaults=True),
        fingerprint=dataset.index.fingerprint,
        total_episodes=len(dataset.episodes),
        fps=dataset.fps,
        convention=dataset.convention.name if dataset.convention else None,
        orientation=dataset.orientation,
        bgr=dataset.bgr_cameras,
        cameras=usable.feed.cameras,
        names={signal: dataset.names(signal) for signal in SIGNALS},
        choices=usable.feed.choices,
        notes=dataset.index.notes,
        left_out={
            "missing": dataset.index.missing,
            "damaged": dataset.index.damaged + usable.damage,
            "episodes_that": {why: found for why, found in usable.left_out.items() if found},
        },
        episodes={str(episode): usable.records[episode] for episode in used},
    )
