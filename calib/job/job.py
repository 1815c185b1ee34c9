"""A job with everything checked and planned that can be before weights are loaded."""

from functools import cached_property
from typing import Any

import numpy as np

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.base.spacing import evenly_spaced
from calib.base.version import __version__
from calib.contracts.format import Format
from calib.contracts.model import Feed, Model
from calib.contracts.sample import COMPUTED, Content, Sample
from calib.contracts.sampler import Sampler
from calib.files.fingerprints import fingerprint
from calib.job.datasets import build_dataset
from calib.job.executor import Executor
from calib.job.planning import Plan, UsableEpisodes
from calib.job.producer import Producer
from calib.job.settings import Settings

_SIZE_PROBES = 8


class Job:
    def __init__(self, settings: Settings) -> None:
        """Options are checked first, since reading a dataset can take a while."""
        self.settings = settings
        self.sampler: Sampler = registry.build("sampler", settings.sampler)
        self.format: Format = registry.build("format", settings.format)
        self.executor: Executor = registry.build("executor", settings.executor)
        model_class, model_options = registry.parse("model", settings.model)
        self.content = _content(model_class.content, self.format, settings.targets_only)
        self.format.require_fit(settings.format["plugin"], self.content)

        datasets = [build_dataset(part.dataset) for part in settings.parts]
        if len({dataset.name for dataset in datasets}) < len(datasets):
            raise CalibError("Two of dataset.parts have the same name. Give each its own `name`.")
        self.model: Model = model_class.for_datasets(model_options, datasets)
        self.feeds = [self.model.feed(dataset) for dataset in datasets]
        _require_one_layout(self.feeds)
        for feed in self.feeds:
            _log_choices(feed)
        quotas = [part.episodes for part in settings.parts]
        self.plan = Plan(self.feeds, self.sampler, settings.seed, quotas)
        self._examples = self._probe()

    @staticmethod
    def check_options(settings: Settings) -> None:
        """Refuse the mistakes that show without opening a file."""
        for group in ("sampler", "format", "executor", "model"):
            if (config := getattr(settings, group))["plugin"] != "auto":
                registry.parse(group, config)

    def producer(self, runtime: Runtime) -> Producer:
        return Producer(self.model, self.plan, self.content, runtime)

    def _probe(self) -> list[Sample]:
        """A few prepared samples. Picks that do not suit the model fail here, before any work."""
        producer, examples = self.producer(Runtime()), []
        for index in evenly_spaced(range(len(self.plan)), _SIZE_PROBES):
            item = self.plan[index]
            if self.content == "inputs":
                return [producer.prepare(range(index, index + 1)).inputs[0].sample]
            examples.append(self.feeds[item.part].prepare(self.plan.moment(item)))
        return examples

    def estimated_size(self, runtime: Runtime) -> float:
        itemsize = 4 if self.format.widens else runtime.itemsize
        embedded = self.content in COMPUTED
        sizes = [
            sum(array.nbytes for array in sample.values())
            + (self.model.embedded_bytes(sample, itemsize) if embedded else 0)
            for sample in self._examples
        ]
        return float(np.mean(sizes)) * len(self.plan)

    @cached_property
    def rows_hash(self) -> str:
        """A hash of what determines the samples, but for how their embeddings are computed."""
        checkpoints = [c.describe() for c in (self.model.checkpoint, self.model.base) if c]
        return fingerprint(
            __version__,
            [self.settings.model["plugin"], self.model.options.identity()],
            [(checkpoint["fingerprint"], checkpoint["commit"]) for checkpoint in checkpoints],
            [self._dataset_identity(usable) for usable in self.plan.usable],
            [self.settings.sampler["plugin"], self.sampler.options.identity()],
            [(item.part, repr(item.pick), item.task) for item in self.plan],
            self.settings.seed,
        )

    def recipe(self, runtime: Runtime) -> str:
        computed = [runtime.device.split(":")[0], runtime.dtype, runtime.batch_size]
        return fingerprint(self.rows_hash, self.content, computed, self.format.options.identity())

    @staticmethod
    def _dataset_identity(usable: UsableEpisodes) -> list[Any]:
        dataset = usable.feed.dataset
        episodes = [episode["fingerprint"] for _, episode in sorted(usable.records.items())]
        identity = [dataset.name, dataset.index.fingerprint, dataset.options.identity()]
        return [*identity, episodes, usable.feed.choices]


def _content(made: Content, format: Format, targets_only: bool) -> Content:
    if targets_only:
        return "targets"
    return "inputs" if made == "embeddings" and format.holds == ("inputs",) else made


def _require_one_layout(feeds: list[Feed]) -> None:
    first = feeds[0]
    for feed in feeds[1:]:
        for key, value in first.layout.items():
            if feed.layout[key] != value:
                raise CalibError(
                    f"The samples of a set need one layout, but {key} is {value} for "
                    f"{first.dataset.name} and {feed.layout[key]} for {feed.dataset.name}. "
                    f"Set model.{key} if there is such a key, or make a set from each."
                )


def _log_choices(feed: Feed) -> None:
    cameras = ", ".join(
        camera if key == camera else f"{key} <- {camera}" for key, camera in feed.cameras.items()
    )
    choices = {"cameras": cameras, **feed.choices}
    if feed.dataset.orientation != "stored":
        choices["orientation"] = feed.dataset.orientation
    shown = (f"{key}: {value}" for key, value in choices.items() if not isinstance(value, dict))
    log.info("%s: %s", feed.dataset.name, "; ".join(shown))
