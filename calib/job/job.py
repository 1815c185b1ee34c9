"""A job, with everything checked and planned that does not need the weights."""

from functools import cached_property
from typing import Any

import numpy as np

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.base.spacing import evenly_spaced
from calib.base.version import __version__
from calib.contracts.checks import require_sound
from calib.contracts.format import Format
from calib.contracts.model import Feed, Model
from calib.contracts.opening import build_dataset, report_faults
from calib.contracts.sample import COMPUTED, Content, Sample
from calib.contracts.sampler import Sampler
from calib.files.cache import Watch
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint
from calib.job.executor import Executor
from calib.job.planning import Plan, UsableEpisodes
from calib.job.producer import Producer
from calib.job.settings import Settings
from calib.policy.feed import open_feed
from calib.policy.model import PolicyModel
from calib.policy.needs import disagreement
from calib.policy.recognition import resolve_model
from calib.policy.robot_feed import RobotFeed
from calib.processing.robot import SIGNALS

_SIZE_EXAMPLES = 8


class Job:
    def __init__(self, settings: Settings) -> None:
        """Options are checked first, since reading a dataset can take a while."""
        self.settings = settings
        self.sampler: Sampler = registry.build("sampler", settings.sampler)
        self.format: Format = registry.build("format", settings.format)
        self.executor: Executor = registry.build("executor", settings.executor)
        model_config = resolve_model(settings.model)
        self.model_plugin: str = model_config["plugin"]
        model_class, model_options = registry.parse("model", model_config)
        self.content = _content(model_class.content, self.format, settings)
        self.format.require_fit(settings.format["plugin"], self.content)

        if self.content == "observations" and not issubclass(model_class, PolicyModel):
            raise CalibError(
                f"model={self.model_plugin} is not a policy, so it takes no observations. "
                "Leave out content=observations."
            )

        datasets = [build_dataset(part.dataset) for part in settings.parts]
        if len({dataset.name for dataset in datasets}) < len(datasets):
            raise CalibError("Two of dataset.parts have the same name. Give each its own `name`.")
        self.model: Model = model_class.for_datasets(model_options, datasets)
        for_acting = self.content == "observations"
        self.feeds = [open_feed(self.model, dataset, for_acting=for_acting) for dataset in datasets]
        _require_one_layout(self.feeds)
        _require_one_order(self.feeds)
        for feed, dataset in zip(self.feeds, datasets, strict=True):
            if feed.dataset is not dataset:  # The model reopened it with other columns.
                report_faults(feed.dataset)
            _log_choices(feed)
        quotas = [part.episodes for part in settings.parts]
        self.plan = Plan(self.feeds, self.sampler, settings.seed, quotas)
        self._examples = self._try_samples()
        own = self.model.checkpoint
        checkpoints = filter(None, (own, own and own.adapted, self.model.base))
        self._checkpoints = [(files.source, files.describe()) for files in checkpoints]
        self._weights = [
            source.path(name)
            for source, seen in self._checkpoints
            if not source.commit
            for name in seen["files"]
        ]
        self._watch = Watch()
        self.stamp = [self._watch.add(self._weights), *(d.cache_stamp for d in datasets)]
        """The inputs' sizes and times. A draft is resumed only if these are unchanged."""

    @staticmethod
    def check_options(settings: Settings) -> None:
        """Refuse the mistakes that show without opening a file."""
        for group in ("sampler", "format", "executor", "model"):
            if (config := getattr(settings, group))["plugin"] != "auto":
                registry.parse(group, config)

    def producer(self, runtime: Runtime) -> Producer:
        return Producer(self.model, self.plan, self.content, runtime)

    def require_unchanged(self, span: range) -> None:
        """Stop if the files of a finished slice have changed since they were hashed."""
        for part, feed in enumerate(self.feeds):
            items = (self.plan[index] for index in span)
            feed.dataset.require_unchanged(i.pick.episode for i in items if i.part == part)
        if changed := self._watch.changed(self._weights):
            raise CalibError(
                f"{changed[0]} has changed since the run began. "
                "Run the command again when nothing writes to the checkpoint."
            )

    def _try_samples(self) -> list[Sample]:
        """Prepare a few samples, so that picks that do not suit the model fail before any work."""
        positions = range(len(self.plan))
        for part in {item.part for item in self.plan}:  # Try the picks with the most tokens.
            own = [index for index in positions if self.plan[index].part == part]
            self._prepared(max(own, key=lambda index: len(self.plan[index].task.encode())))
            self._prepared(max(own, key=lambda index: len(self.plan[index].pick.steps)))
        examples = [self._prepared(index) for index in evenly_spaced(positions, _SIZE_EXAMPLES)]
        if self.content in ("inputs", "observations"):
            return [self.producer(Runtime()).prepare(range(1)).inputs[0].sample]
        return examples

    def _prepared(self, index: int) -> Sample:
        sample = self.feeds[self.plan[index].part].prepare(self.plan.moment(self.plan[index]))
        require_sound(sample, self.plan.origin(index))
        return sample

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
    def samples_hash(self) -> str:
        """A hash of what determines the samples, leaving out the device, dtype and batch size."""
        plugins: list[type] = [type(self.model), type(self.sampler)]
        plugins += [type(feed.dataset) for feed in self.feeds]
        return fingerprint(
            __version__,
            [self.model_plugin, self.model.options.identity()],
            [(seen["fingerprint"], seen["commit"]) for _, seen in self._checkpoints],
            [fingerprint_code(plugin) for plugin in plugins],
            [self._dataset_identity(usable) for usable in self.plan.usable],
            [self.settings.sampler["plugin"], self.sampler.options.identity()],
            [(item.part, repr(item.pick), item.task) for item in self.plan],
            self.settings.seed,
        )

    def content_hash(self, runtime: Runtime) -> str:
        """A hash of all that determines the stored samples. A set records it as `recipe`."""
        computed = [runtime.device.split(":")[0], runtime.dtype, runtime.batch_size]
        stored = [fingerprint_code(type(self.format)), self.format.options.identity()]
        return fingerprint(self.samples_hash, self.content, computed, stored)

    @staticmethod
    def _dataset_identity(usable: UsableEpisodes) -> list[Any]:
        dataset = usable.feed.dataset
        episodes = [episode.fingerprint for _, episode in sorted(usable.records.items())]
        identity = [dataset.name, dataset.index.fingerprint, dataset.options.identity()]
        read = [dataset.checksum_of(usable.records), list(usable.feed.cameras.items())]
        return [*identity, episodes, *read, usable.feed.choices]


def _content(made: Content, format: Format, settings: Settings) -> Content:
    if settings.content == "observations":
        if settings.targets_only:
            raise CalibError("targets_only does not go with content=observations. Leave out one.")
        return "observations"
    if settings.targets_only:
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


def _require_one_order(feeds: list[Feed]) -> None:
    """Refuse datasets that order their joints differently, since one of them must be wrong."""
    judged = [
        feed
        for feed in feeds
        if isinstance(feed, RobotFeed) and feed.dataset.options.column_order != "stored"
    ]
    for signal in SIGNALS:
        if found := disagreement(signal, [(f.dataset.name, f.names(signal)) for f in judged]):
            raise CalibError(
                f"{found}, and the checkpoint does not say which order it takes. List the names in "
                "the policy's order as 'dataset.column_order=[NAME,…]', or keep each dataset's "
                "own with dataset.column_order=stored."
            )


def _log_choices(feed: Feed) -> None:
    cameras = ", ".join(
        camera if key == camera else f"{key} <- {camera}" for key, camera in feed.cameras.items()
    )
    choices = {"cameras": cameras, **feed.choices}
    if feed.dataset.orientation != "stored":
        choices["orientation"] = feed.dataset.orientation
    if swapped := feed.dataset.bgr_cameras:
        choices["red and blue swapped"] = ", ".join(swapped)
    shown = (f"{key}: {value}" for key, value in choices.items() if not isinstance(value, dict))
    log.info("%s: %s", feed.dataset.name, "; ".join(shown))
