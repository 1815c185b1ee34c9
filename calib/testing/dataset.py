"""The promises of a dataset's reader."""

import os
import pickle
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.base.spacing import evenly_spaced
from calib.contracts.dataset import Dataset, Episode
from calib.contracts.episodes import first_instruction
from calib.files.arrays import Array
from calib.files.source import Folder
from calib.testing.promises import PluginUnderTest, require, require_same

_EPISODES, _STEPS = 3, 3


def check_dataset(plugin: type[Dataset] | str, **options: Any) -> None:
    """Give the `path` of a small, sound dataset. Three episodes of it are read."""
    if "path" in options:
        options["path"] = str(options["path"])
    subject = PluginUnderTest("dataset", plugin, options)
    with subject.promises("`scan` lists the episodes, the same ones each time"):
        dataset: Dataset = subject.build()
        index = dataset.scan()
        require(index.episodes, "it found none")
        require(subject.build().scan() == index, "a second scan differs")
    with subject.promises("`files` lists files that exist"):
        for path in dataset.files():
            require(isinstance(path, Path) and path.is_file(), f"it lists {path!r}")
    with subject.promises("the index holds only texts and plain numbers, so that it can be cached"):
        for episode in index.episodes:
            values = (episode.task, episode.length, episode.origin, *episode.address, *episode.idle)
            require(all(isinstance(value, int | str) for value in values), f"it holds {episode}")
        chosen = evenly_spaced(range(len(dataset.episodes)), _EPISODES)
    with subject.promises("`read_signals` gives a row for each stored step, as `scan` counted"):
        for number in chosen:
            _check_signals(dataset, number)
    with subject.promises("`read_images` gives a uint8 frame for each step that is asked for"):
        for number in chosen:
            _check_images(dataset, number)
        contents = _contents(dataset, chosen)
    with subject.promises("reading needs nothing from `scan` but the index, which may be cached"):
        fresh = subject.build()
        fresh.index = dataset.index
        require_same(_contents(fresh, chosen[::-1]), contents, "a second reader")
    with subject.promises("a dataset can be pickled, for executor=ray"):
        require_same(_contents(pickle.loads(pickle.dumps(dataset)), chosen), contents, "its copy")
    # If the split were ignored, a holdout made with dataset.split would be the training data.
    with (
        subject.promises("a split that does not exist is refused, as by `self.choose_split`"),
        suppress(CalibError),
    ):
        require(not subject.build(split="absent").episodes, "dataset.split=absent has episodes")
    if isinstance(dataset.source, Folder) and dataset.options.path:
        with subject.promises("`files` lists every file that is read, so that edits are noticed"):
            _check_files(subject, dataset, dataset.source, chosen, contents)
    if dataset.options.path and subject.plugin.recognises is not Dataset.recognises:
        with subject.promises("`recognises` accepts its own format, and no other"):
            require(dataset.recognises(dataset.source), f"it refuses {dataset.source.label}")
            with TemporaryDirectory() as folder:
                (Path(folder) / "README.md").write_text("No dataset.")
                require(not dataset.recognises(Folder(Path(folder))), "it accepts a lone README.md")


def _check_signals(dataset: Dataset, number: int) -> None:
    episode = dataset.index.episodes[number]
    dataset.trajectory(number)
    signals, where = dataset.read_signals(episode), episode.origin
    require(np.array_equal(signals.step, range(episode.length)), f"{where}: step is not 0, 1, 2, …")
    first = first_instruction(signals.task)
    require(first == episode.task, f"{where}: its task is {first!r}, listed as {episode.task!r}")
    for signal in ("state", "action"):
        values, names = getattr(signals, signal), dataset.column_names(signal)
        width = 0 if values is None else values.shape[1]
        require(len(names) in (0, width), f"{where}: {len(names)} names for {width} {signal}s")


def _check_images(dataset: Dataset, number: int) -> None:
    episode = dataset.episodes[number]
    for camera in dataset.index.cameras:
        together = dataset.images(number, _steps(episode), camera)
        for step, frame in zip(_steps(episode), together, strict=True):
            same = np.array_equal(dataset.images(number, [step], camera)[0], frame)
            require(same, f"step {step} of {episode.origin} differs when it is read alone")


def _check_files(
    subject: PluginUnderTest,
    dataset: Dataset,
    source: Folder,
    chosen: Sequence[int],
    whole: dict[str, Array],
) -> None:
    """Delete the unlisted files from a linked copy of the folder, which must then read the same."""
    with TemporaryDirectory() as folder:
        root = shutil.copytree(
            source.root, Path(folder) / source.root.name, copy_function=os.symlink
        )
        copy = subject.build(path=str(root / Path(source.label).relative_to(source.root)))
        require(copy.cache_stamp, "it has no stamp")
        listed = {
            *dataset.files(),
            *(p for e in dataset.episodes for p in dataset.episode_files(e)),
        }
        for link in list(root.rglob("*")):
            if link.is_symlink() and link.readlink() not in listed:
                link.unlink()
        require(len(copy.episodes) == len(dataset.episodes), "those alone hold other episodes")
        require_same(_contents(copy, chosen), whole, "a folder with those alone")


def _steps(episode: Episode) -> Sequence[int]:
    return evenly_spaced(range(episode.length), _STEPS)


def _contents(dataset: Dataset, chosen: Sequence[int]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for number in chosen:
        signals, steps = dataset.signals(number), _steps(dataset.episodes[number])
        frames = {camera: dataset.images(number, steps, camera) for camera in dataset.index.cameras}
        own = signals.arrays() | frames | {"task": np.array(signals.task)}
        arrays |= {f"episode {number}'s {key}": array for key, array in own.items()}
    return arrays
