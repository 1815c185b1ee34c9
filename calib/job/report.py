"""The report of building a set.

The set's page is one of its files, and must not depend on the run that made it. So the page has
a report of its own, `set_report`, and this one adds what was true only of the run.
"""

from calib.base.terminal import format_size
from calib.job.figures import length_figures
from calib.job.runner import JobResult
from calib.report.comparison import figures
from calib.report.report import Report, Table, numbers
from calib.report.set_report import advice_of
from calib.sets.metadata import REPORT


def build_report(result: JobResult) -> Report:
    job, samples = result.job, result.samples
    tasks = Table(["dataset", "task", "episodes", "frames"], job.plan.tasks())
    report = Report(job.settings.name)
    if samples is None:
        frames, size, folder = len(job.plan), format_size(result.size), result.folder
        plan = f"Dry run: {frames} frames, about {size} on disk, would go to {folder}"
        report.add("", tasks, plan, printed=True)
        report.row = {"frames": frames, "size": size, "result": str(folder)}
        return report
    record, provenance = samples.record, samples.record.provenance
    what = (
        f"{len(samples)} frames from {record.num_episodes} episodes and {len(tasks.rows)} tasks, "
        f"{format_size(record.size)}"
    )
    seconds, page = result.seconds, samples.place.file(REPORT)
    report.lead = f"The set is up to date: {what}."
    if seconds:
        report.lead = f"Wrote {what}, in {seconds:.1f} s."
    report.verdicts, report.artifact = advice_of(provenance), samples.metadata_path
    report.files = {"set": samples.path} | ({"report": page} if page.is_file() else {})
    report.logged = {
        "num_frames": len(samples),
        "num_episodes": record.num_episodes,
        "bytes": record.size,
        "warnings": len(provenance.warnings),
        "advice": len(provenance.advice),
        **numbers(provenance.coverage.as_dict() if provenance.coverage else {}, "coverage/"),
        **length_figures(samples.frames["seq_len"].to_pylist()),
        "frames_per_task": tasks,
        **({"throughput/frames_per_second": result.made / seconds} if result.made else {}),
        **(result.report.logged if result.report else {}),
    }
    if job.settings.sweep:  # The row may take a survey of the dataset.
        report.row = figures(samples)
    return report
