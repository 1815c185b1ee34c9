"""Writes the samples of existing sets again, slice by slice."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.terminal import progress
from calib.contracts.format import Place
from calib.files.arrays import widened
from calib.files.fingerprints import fingerprint
from calib.sets.calibration_set import CalibrationSet
from calib.sets.locate import open_set
from calib.sets.metadata import REPORT, Origin, Provenance
from calib.sets.verify import require_intact
from calib.sets.writer import SLICE, SetWriter


def convert(
    source: CalibrationSet, folder: Path, format_name: str, overwrite: bool = False
) -> CalibrationSet:
    require_sources_intact([source])
    report = source.place.file(REPORT)
    attachments = {REPORT: report.read_bytes()} if report.is_file() else {}
    place, origin = Place(folder, source.name, len(source)), origin_of(source)
    return rewrite([source], place, format_name, overwrite, source.frames, origin, attachments)


def require_sources_intact(sources: Sequence[CalibrationSet]) -> None:
    """Checked first, since the new set's checksums would otherwise vouch for damaged data."""
    for source in sources:
        require_intact(source.metadata_path)


def origin_of(source: CalibrationSet) -> Origin:
    record, made = source.record, source.record.provenance
    if source.metadata_path is None:
        made = Provenance(recipe=source.fingerprint())
    elif source.attention and source.recorded_blocks() is None:
        # The attention pattern that the user named is written into the new samples.
        made = made.model_copy(update={"recipe": fingerprint(made.recipe, source.attention)})
    return Origin(record.hidden_dim, record.dataset, record.model, made, record.num_episodes)


def rewrite(
    sources: Sequence[CalibrationSet],
    place: Place,
    format_name: str,
    overwrite: bool,
    frames: pa.Table,
    origin: Origin,
    attachments: Mapping[str, bytes],
) -> CalibrationSet:
    if any((s.path.resolve(), s.name) == (place.folder.resolve(), place.name) for s in sources):
        raise CalibError(f"{place.folder} holds the set that is being read. Choose another folder.")
    samples_hash, content = origin.provenance.recipe, sources[0].content
    writer = SetWriter(place, {"plugin": format_name}, content, samples_hash, overwrite=overwrite)
    with writer.opened():
        if writer.is_up_to_date():
            log.info("%s is up to date.", writer.path)
            return open_set(writer.path)
        writer.check_target()
        arrays = sources[0].stored(0).values()
        as_stored = map(widened, arrays) if writer.format.widens else arrays
        writer.require_space(place.count * sum(array.nbytes for array in as_stored))
        done = writer.draft.done
        remaining = islice(((s, index) for s in sources for index in range(len(s))), done, None)
        with progress("Writing", place.count, "sample", done) as bar:
            while samples := [source.stored(index) for source, index in islice(remaining, SLICE)]:
                writer.append(samples)
                bar.update(len(samples))
        writer.finish(frames, origin, attachments)
    return open_set(writer.path)
