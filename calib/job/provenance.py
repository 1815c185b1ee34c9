"""What a set records of how it was made. Nothing here depends on the time or the output folder."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from calib.base.runtime import Runtime
from calib.base.version import __version__
from calib.contracts.sample import COMPUTED
from calib.job.job import Job
from calib.job.planning import UsableEpisodes
from calib.report.advice import advise
from calib.sets.coverage import SIGNALS, Survey, summarise
from calib.sets.metadata import CheckpointRecord, DatasetRecord, ModelRecord, Origin, Provenance

_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "pillow", "simplejpeg", "av")


@cache
def library_versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    return {"calib": __version__} | {name: installed(name) for name in _LIBRARIES}


def describe_job(
    job: Job, runtime: Runtime, batch_size: int, warnings: Sequence[str], surveys: Sequence[Survey]
) -> Origin:
    """Without `surveys`, the set records no coverage and no advice."""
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
        versions=library_versions(),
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
