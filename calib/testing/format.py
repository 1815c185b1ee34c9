"""The promises of a format."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import numpy as np

from calib.contracts.format import Format, Place
from calib.contracts.sample import Content, Sample, Segment, runs, sequence_length, token_rows
from calib.contracts.sampler import Pick
from calib.files.arrays import BFLOAT16, widened
from calib.sets.frames import frame_row, frames_table
from calib.testing.promises import PluginUnderTest, require, require_same

_COUNT, _SLICE = 5, 2


def check_format(
    plugin: type[Format] | str, samples: Sequence[Sample] = (), **options: Any
) -> None:
    """Writes made-up samples of each content that it holds, or else `samples`, and reads them."""
    subject = PluginUnderTest("format", plugin, options)
    with subject.promises("it has a `label`, and `holds` names its contents"):
        holds, known = subject.plugin.holds, get_args(Content)
        require(isinstance(subject.plugin.label, str), "its label is no text")
        require(holds and set(holds) <= set(known), f"{holds} is not a choice out of {known}")
    for written in [samples] if samples else [_made_up(content) for content in holds]:
        with TemporaryDirectory() as folder:
            _check_samples(subject, written, Path(folder))


def _check_samples(subject: PluginUnderTest, samples: Sequence[Sample], root: Path) -> None:
    whole, resumed = (Place(root / name, "set", len(samples)) for name in ("whole", "resumed"))
    starts = range(0, len(samples), _SLICE)
    with subject.promises("`append` only makes files longer, and gives each file that grew"):
        format = subject.build()
        for start in starts:
            _append(format, whole, start, samples[start : start + _SLICE])
    with subject.promises("`finish` gives JSON data, and rewrites no more than `header_size`"):
        appended = _files(whole, hidden=True)
        storage, files = _finish(format, whole, samples), _files(whole)
        for name, data in appended.items():
            header = format.header_size(whole, path := whole.folder / name)
            require(path.read_bytes()[header : len(data)] == data[header:], f"it rewrote {name}")
    with subject.promises("`finish` may be run twice, with the files cut back in between"):
        for path in list(whole.folder.iterdir()):
            if path.name in appended:
                os.truncate(path, len(appended[path.name]))
            else:
                path.unlink()
        again = _finish(format, whole, samples)
        require((again, _files(whole)) == (storage, files), "the second result differs")
    with subject.promises("a resumed run gives the same bytes, as all state is in the files"):
        for start in starts:
            _append(subject.build(), resumed, start, samples[start : start + _SLICE])
        require(_finish(subject.build(), resumed, samples) == storage, "`finish` gave other data")
        require(_files(resumed) == files, "the files differ")
    with subject.promises("`reader` gives each sample back, under the default options"):
        moved = replace(whole, folder=whole.folder.rename(root / "moved"))
        for scratch in moved.folder.glob(".*"):
            scratch.unlink()
        read = subject.plugin(subject.plugin.options_class()()).reader(moved, storage)
        for index in [*reversed(range(len(samples))), 0]:
            found, expected = read(index), samples[index]
            if format.widens:
                found, expected = ({k: widened(s[k]) for k in s} for s in (found, expected))
            require_same(found, expected, f"sample {index}")


def _append(format: Format, place: Place, start: int, samples: Sequence[Sample]) -> None:
    place.folder.mkdir(exist_ok=True)
    before = _files(place, hidden=True)
    grown = list(format.append(place, start, samples))
    require(all(path.parent == place.folder for path in grown), "it writes outside place.folder")
    after = _files(place, hidden=True)
    for name in sorted(before | after):
        path, old, new = place.folder / name, before.get(name, b""), after.get(name, b"")
        require(new.startswith(old), f"it rewrote {name}")
        require(new == old or path in grown, f"it did not give {name}")


def _finish(format: Format, place: Place, samples: Sequence[Sample]) -> Any:
    lengths = enumerate(map(sequence_length, samples))
    frames = frames_table([frame_row("data", Pick(0, (n,)), "task", rows) for n, rows in lengths])
    metadata = {"format": format.label, "num_frames": place.count, "provenance": {}}
    return json.loads(json.dumps(format.finish(place, frames, metadata)))


def _files(place: Place, hidden: bool = False) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in place.folder.glob("*" if hidden else "[!.]*")}


def _made_up(content: Content) -> list[Sample]:
    """Samples of unequal lengths, with embeddings in bfloat16."""
    random, samples = np.random.default_rng(0), []
    for index in range(_COUNT):
        ids, actions = random.integers(0, 99, 2 + index), random.random((4, 7), np.float32)
        rows = token_rows(ids, runs((Segment.IMAGE, 4), (Segment.TEXT, len(ids))), "causal")
        embeddings = random.integers(0x3C00, 0x4000, (4 + len(ids), 8), np.uint16).view(BFLOAT16)
        pixels = random.random((6, 4, 4), np.float32)
        video = random.integers(0, 256, (2, 4, 4, 3), np.uint8)
        own: dict[Content, Sample] = {
            "embeddings": rows | {"inputs_embeds": embeddings},
            "targets": rows,
            "inputs": {"input_ids": ids.astype(np.int32), "pixel_values": pixels},
            "observations": {"images.front": video, "state": actions[0]},
            "arrays": {"video": video},
        }
        samples.append(own[content] | {"actions": actions})
    return samples
