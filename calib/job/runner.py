"""Runs a job: plan, produce slice by slice, publish."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from calib.base.notices import log, recording, warn
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.format import Place
from calib.contracts.sample import COMPUTED
from calib.job.job import Job
from calib.job.producer import Slice
from calib.job.provenance import describe_job, library_versions
from calib.job.settings import Settings
from calib.report.findings import Findings
from calib.report.set_report import SetReport
from calib.sets.calibration_set import CalibrationSet
from calib.sets.frames import frame_row, frames_table
from calib.sets.locate import open_set
from calib.sets.metadata import REPORT, set_id
from calib.sets.writer import SLICE, SetWriter
from calib.tracking.runs import Tracker

_TARGETS_SLICE = 256  # Without pictures a slice is so quick that committing it would dominate.


@dataclass(frozen=True)
class Outcome:
    job: Job
    folder: Path
    size: float
    """Bytes on disk, estimated."""
    samples: CalibrationSet | None = None
    """None after a dry run."""
    made: int = 0
    """How many samples this run produced: none if the set was up to date."""
    seconds: float = 0.0
    report: SetReport | None = None


def run(settings: Settings, tracker: Tracker | None = None) -> Outcome:
    with recording() as warnings:
        job = Job(settings)
        with job.executor:
            asked = (settings.device, settings.dtype, settings.batch_size)
            runtime = job.executor.runtime(*asked) if job.content in COMPUTED else Runtime()
            writer = _writer(job, runtime)
            folder, size = writer.place.folder, job.estimated_size(runtime)
            if settings.dry_run:
                return Outcome(job, folder, size)
            with writer.opened():
                if writer.is_up_to_date() or _holds_these_targets(writer, job):
                    return Outcome(job, folder, size, open_set(writer.path))
                writer.check_target()
                writer.require_space(size)
                made = len(job.plan) - writer.draft.done
                seconds = _produce(job, runtime, writer)
                report = _finish(job, runtime, writer, warnings)
    return Outcome(job, folder, size, open_set(writer.path), made, seconds, report)


def _writer(job: Job, runtime: Runtime) -> SetWriter:
    settings, recipe = job.settings, job.recipe(runtime)
    folder = Path(settings.output_dir or "outputs").expanduser().absolute()
    if not settings.output_dir or settings.sweep:
        folder /= f"{settings.name}-{set_id(recipe, settings.format['plugin'], settings.name)}"
    place = Place(folder, settings.name, len(job.plan))
    return SetWriter(
        place,
        settings.format,
        job.content,
        recipe,
        overwrite=settings.overwrite,
        conditions=library_versions(),
    )


def _holds_these_targets(writer: SetWriter, job: Job) -> bool:
    """A full set of the same rows already has everything that `targets_only` would write."""
    existing = writer.existing()
    return (
        existing is not None
        and job.content == "targets"
        and not writer.overwrite
        and existing["provenance"].get("rows") == job.rows_hash
        and (existing["set"]["content"], existing["set"]["format"])
        == ("embeddings", writer.format_name)
    )


def _produce(job: Job, runtime: Runtime, writer: SetWriter) -> float:
    """Write the slices that the draft lacks, and return the seconds that took."""
    producer, total, done = job.producer(runtime), len(job.plan), writer.draft.done
    if producer.needs_embedder:
        job.model.fetch_weights()
        log.info(
            "Computing on %s in %s, %d a batch.", runtime.device, runtime.dtype, runtime.batch_size
        )
    if done:
        log.info("Resuming after %d of %d frames.", done, total)
    size = -(-SLICE // runtime.batch_size) * runtime.batch_size
    size = _TARGETS_SLICE if job.content == "targets" else size
    spans = [range(start, min(start + size, total)) for start in range(done, total, size)]
    started = time.perf_counter()
    with progress("Frames", total, "frame", done) as bar:
        _write_behind(job.executor.run(producer, spans, bar.update) if spans else (), writer)
    return time.perf_counter() - started


def _write_behind(pieces: Iterable[Slice], writer: SetWriter) -> None:
    """Write each piece while the next is being made."""
    with ThreadPoolExecutor(1, "calib-write") as thread:
        writing: Future[None] = thread.submit(lambda: None)
        for piece in pieces:
            writing.result()
            writing = thread.submit(writer.append, piece.samples, piece.note())
            del piece  # Or it would stay in memory until the next one is finished.
        writing.result()


def _finish(job: Job, runtime: Runtime, writer: SetWriter, warnings: list[str]) -> SetReport | None:
    findings = Findings([entry["note"] for entry in writer.draft.entries])
    for message in findings.warnings():
        warn(message)
    frames = frames_table(
        [
            frame_row(job.feeds[item.part].dataset.name, item.pick, item.task, rows)
            for item, rows in zip(job.plan, findings.seq_len, strict=True)
        ]
    )
    about = describe_job(job, runtime, findings.batch_size, warnings)
    report = None if job.content == "targets" else SetReport(job, about, findings)
    writer.finish(frames, about, {REPORT: report.html().encode()} if report else {})
    return report
